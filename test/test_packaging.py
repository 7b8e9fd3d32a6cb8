"""Installs as a user would, so these need a package index."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from test.support import tutorial

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]

# The tutorial names a fixed port, so it gets a network of its own. Its processes end with it.
APART = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
FETCH_THE_DASHBOARD = """python - <<'END'
import re, urllib.request
def get(path): return urllib.request.urlopen("http://127.0.0.1:9006/" + path.lstrip("/")).read()
files = re.findall(r'(?:src|href)="([^"#]+)"', get("/").decode())
assert files and all(map(get, files))
END
"""
STOP = """kill $server; wait $server
timeout 10 sh -c 'while pgrep -af "[c]runch"; do sleep 0.1; done'
"""


def run(*command, env=(), **options):
    # PYTHONPATH names the checkout, and the guard that would keep pip from its index.
    unwanted = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "XDG_STATE_HOME")
    environment = {k: v for k, v in os.environ.items() if k not in unwanted} | dict(env)
    done = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_tutorial_works_from_a_wheel_in_a_clean_home(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
    [wheel] = (tmp_path / "dist").glob("*.whl")
    home, printed = tmp_path / "home", tmp_path / "printed"
    home.mkdir()
    printed.mkdir()
    (install, _), *steps = tutorial.steps()
    cache = run(sys.executable, "-m", "pip", "cache", "dir").stdout.strip()
    env = {"HOME": str(home), "WHEEL": str(wheel), "PIP_CACHE_DIR": cache, "PIP_COMPILE": "0"}
    installed = run("bash", "-ec", f"{install}\necho $PATH", cwd=home, env=env)
    env["PATH"] = installed.stdout.splitlines()[-1]
    made_by_the_install = set(home.iterdir())

    assert sum(bool(expected) for _, expected in steps) >= 4
    steps += [(FETCH_THE_DASHBOARD, ""), (STOP, "")]
    (script := tmp_path / "steps").write_text(
        f"ip link set lo up\n{tutorial.script(steps, printed)}"
    )
    try:
        run(*APART, "bash", script, cwd=home, env=env, timeout=180)
    finally:
        outputs = {int(path.name): path.read_text() for path in printed.iterdir()}
        print(*(steps[n][0] + outputs[n] for n in sorted(outputs)), sep="\n")

    for position, (command, expected) in enumerate(steps):
        assert outputs[position].endswith(expected), command
    shutil.rmtree(home / ".local/state/crunch-dispatch")
    os.removedirs(home / ".local/state")
    assert set(home.iterdir()) == made_by_the_install


def test_an_install_from_git_runs_outside_the_checkout_and_leaves_nothing(tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    pip = sys.executable, "-m", "pip", "--python", tmp_path / "venv"
    run(*pip, "install", "-q", "--no-compile", f"git+{ROOT.as_uri()}")
    (scratch := tmp_path / "scratch").mkdir()

    command = tmp_path / "venv/bin/crunch-dispatch"
    done = run(
        command, "run", "--local", "--", "echo", "hi", cwd=scratch, env={"TMPDIR": str(scratch)}
    )

    assert (done.stdout, done.stderr) == ("hi\n", "")
    run(tmp_path / "venv/bin/python", "-c", "from crunch_dispatch import Client", cwd=scratch)
    assert list(tmp_path.glob("venv/lib/*/site-packages/crunch_dispatch/py.typed"))
    assert list(tmp_path.glob("venv/lib/*/site-packages/dispatcher/api/dashboard/static/*.html"))
    assert list(scratch.iterdir()) == []
    lines = [" ".join(p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"])]
    assert [line for line in lines if str(tmp_path) in line] == []
