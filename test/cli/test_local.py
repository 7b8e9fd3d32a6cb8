"""`run --local`, and that it leaves nothing behind."""

import json
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from test.support.daemon import cli, start
from test.support.polling import until

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def leftovers(tmp_path, monkeypatch):
    """Lists the files and processes that a run has left."""
    folder = tmp_path / "tmp"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))

    def find():
        processes = psutil.process_iter(["cmdline", "cwd", "environ"])
        ours = [p.info for p in processes if str(folder) in str(p.info) and p.pid != os.getpid()]
        state_home = Path(os.environ["XDG_STATE_HOME"])
        return [*(info["cmdline"] for info in ours), *folder.iterdir(), *state_home.iterdir()]

    return find


def test_only_the_commands_output_is_printed(leftovers):
    result = cli("run", "--local", "--", "echo", "hi")
    assert (result.returncode, result.stdout, result.stderr) == (0, b"hi\n", b"")
    assert leftovers() == []


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE, signal.SIGKILL]
)
def test_nothing_is_left_however_it_ends(leftovers, number):
    script = "while :; do echo up; sleep 0.05; done"
    run = start("run", "--local", "--", "sh", "-c", script, start_new_session=True)
    assert run.stdout.readline() == b"up\n"
    assert leftovers()
    if number == signal.SIGPIPE:
        run.stdout.close()
    else:
        os.killpg(run.pid, number)
    code = run.wait(60)
    if number == signal.SIGKILL:
        until(lambda: not leftovers())
    else:
        assert (code, leftovers()) == (128 + number, [])
    assert b"Traceback" not in run.stderr.read()


def test_a_bad_config_is_reported(leftovers, tmp_path):
    result = cli("run", "--local", "--config", tmp_path / "missing.yaml", "--", "true")
    assert (result.returncode, leftovers()) == (2, [])
    assert b"missing.yaml: cannot read" in result.stderr


def test_the_example_finds_the_known_answer_on_several_vms(tmp_path):
    jobs = shutil.copy(EXAMPLES / "primes.yaml", tmp_path)
    result = cli("run", "--local", "--json", "--config", EXAMPLES / "loopback.yaml", jobs)
    containers = json.loads(result.stdout)["items"]
    assert [container["exit_code"] for container in containers] == [0] * 8
    assert len({container["instance"] for container in containers}) > 1
    assert (tmp_path / "results/total").read_text() == "664579 primes below 10000000\n"
