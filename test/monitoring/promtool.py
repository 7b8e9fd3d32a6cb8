import json
import subprocess
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "etc/monitoring"


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr


def assert_firing(folder, *cases, minutes=20):
    """Each case is a scrape that lasts so long, and the names of the alerts that it must fire."""
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": series, "values": f"{value}x{minutes}"}
                for series, value in _samples(scrape)
                if value != "NaN"
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": f"{minutes}m",
                    "exp_samples": [
                        {"labels": f'{{alertname="CrunchDispatch{name}"}}', "value": 1}
                        for name in names
                    ],
                }
            ],
        }
        for scrape, names in cases
    ]
    path = folder / "scrapes.json"
    path.write_text(json.dumps({"rule_files": [str(FOLDER / "alerts.yml")], "tests": tests}))
    promtool("test", "rules", path)


def _samples(scrape):
    lines = (line.rsplit(" ", 1) for line in scrape.splitlines() if not line.startswith("#"))
    return [(series, value if value == "NaN" else f"{float(value):f}") for series, value in lines]
