"""examples/train, run as docs/training.md says."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
TRAIN = [sys.executable, ROOT / "examples/train/train.py"]


def test_it_prints_what_the_page_shows_and_ends_as_an_unbroken_run_does(tmp_path):
    page = (ROOT / "docs/training.md").read_text()
    command, printed = re.search(
        r"```console\n\$ crunch-dispatch (.*?)\n(.*?)```", page, re.S
    ).groups()
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=lambda *_: ["results"])
    argv = [Path(sys.executable).with_name("crunch-dispatch"), *shlex.split(command)]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, printed), done.stderr
    subprocess.run(TRAIN, cwd=tmp_path, env=os.environ | {"STEP_S": "0"}, check=True)
    model = tmp_path / "examples/train/results/model.json"
    assert model.read_text() == (tmp_path / "model.json").read_text()


def test_at_term_it_saves_the_step_that_it_has_reached(tmp_path):
    env = os.environ | {"STEPS": "1000000"}
    with subprocess.Popen(TRAIN, cwd=tmp_path, env=env, stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        trainer.send_signal(signal.SIGTERM)
        step = int(trainer.stdout.read().split()[-1])
    assert trainer.returncode == 143
    assert json.loads((tmp_path / "state.json").read_text())["step"] == step > 0
