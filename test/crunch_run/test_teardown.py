import signal
import subprocess

from crunch_run import processes, teardown
from crunch_run.teardown import end_everything


def test_a_runner_that_unregisters_as_it_is_stopped_is_not_left_stopped(tmp_path, monkeypatch):
    (tmp_path / "runners").mkdir()
    with subprocess.Popen(["sleep", "600"]) as leaving:
        try:
            listings = iter([[processes.identify(leaving.pid)]])
            monkeypatch.setattr(teardown, "live_runners", lambda directory: next(listings, []))
            end_everything(tmp_path)
            assert leaving.wait(10) == -signal.SIGKILL
        finally:
            leaving.kill()
