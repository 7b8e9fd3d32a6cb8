"""Installs as a user would, so these need a package index."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]


def run(*command, **options):
    # PYTHONPATH names the checkout, and the guard that would keep pip from its index.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | options.pop(
        "env", {}
    )
    done = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_outside_the_checkout_and_leaves_nothing(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
        [requirement] = (tmp_path / "dist").glob("*.whl")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", "-q", requirement)
    (scratch := tmp_path / "scratch").mkdir()

    command = tmp_path / "venv/bin/crunch-dispatch"
    done = run(
        command, "run", "--local", "--", "echo", "hi", cwd=scratch, env={"TMPDIR": str(scratch)}
    )

    assert (done.stdout, done.stderr) == ("hi\n", "")
    run(tmp_path / "venv/bin/python", "-c", "from crunch_dispatch import Client", cwd=scratch)
    assert list(tmp_path.glob("venv/lib/*/site-packages/crunch_dispatch/py.typed"))
    assert list(scratch.iterdir()) == []
    lines = [" ".join(p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"])]
    assert [line for line in lines if str(tmp_path) in line] == []
