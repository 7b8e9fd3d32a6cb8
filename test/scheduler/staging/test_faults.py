"""Transfers that are cut short, each under a dispatcher of its own."""

import fcntl
import os
import signal
from contextlib import suppress

import psutil
import pytest

from test.scheduler.staging.conftest import files, fill
from test.support.polling import until

pytestmark = pytest.mark.real
HUGE = "mkdir d; echo -n $CRUNCH_ATTEMPT > d/a; truncate -s $((CRUNCH_ATTEMPT > 1 ? 0 : 200))M d/b"


def transfers(site, role):
    found = []
    for process in psutil.Process(site.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if role in process.cmdline():
                found.append(process)
    return found


def stall_an_output(site):
    outputs = [{"path": "d/a", "url": f"{site.data}/a"}, {"path": "d", "url": f"{site.data}/d"}]
    uuid = site.submit(HUGE, outputs=outputs)
    until(lambda: list(site.data.glob(".crunch-draft-*/b")))
    [collector] = transfers(site, "--collect")
    collector.suspend()
    assert all(name.startswith(".crunch-draft-") for name in os.listdir(site.data))
    assert "staging output 2 of 2" in site.client.get(uuid)["scheduling_status"]
    return uuid, collector


def test_the_next_dispatcher_fetches_an_output_again_and_leaves_no_draft(own):
    uuid, collector = stall_an_output(own)
    own.stop(signal.SIGKILL)
    collector.kill()
    own.start()
    assert [attempt["outcome"] for attempt in own.finished(uuid)["attempts"]] == ["exited"]
    assert sorted(os.listdir(own.data)) == ["a", "d"]
    assert (own.data / "d/b").stat().st_size == 200 * 2**20


def test_a_node_that_dies_with_its_outputs_loses_the_attempt(own):
    uuid, _ = stall_an_output(own)
    own.client.steer_instance(own.client.get(uuid)["instance"], "kill")
    assert [attempt["outcome"] for attempt in own.finished(uuid)["attempts"]] == ["lost", "exited"]
    assert files(own.data) == {"a": b"2", "d/a": b"2", "d/b": b""}


def test_a_cancel_ends_a_collection_and_publishes_nothing(own):
    uuid, _ = stall_an_output(own)
    own.client.cancel(uuid)
    assert own.finished(uuid)["outcome"] == "cancelled"
    assert not os.listdir(own.data)


def test_staging_says_so_is_tried_again_and_can_be_cancelled(own):
    inputs = [{"path": "f", "url": str(fill(own.data, {"f": b"text"}) / "f")}]
    own.run("true", inputs=inputs)
    [cached] = own.runner_directories()[0].glob("inputs/*/cache/*")
    lock = os.open(cached, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    kept, dropped = (own.submit("cat f", inputs=inputs) for _ in range(2))
    for uuid in (kept, dropped):
        until(lambda u=uuid: "staging input 1 of 1" in own.client.get(u)["scheduling_status"])
    own.client.cancel(dropped)
    assert own.finished(dropped)["attempts"] == []
    for stager in transfers(own, "--stage"):
        with suppress(psutil.NoSuchProcess):
            stager.kill()
    os.close(lock)
    done = own.finished(kept)
    assert (len(done["attempts"]), own.stdout(done)) == (1, b"text")
