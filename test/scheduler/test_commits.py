"""How many commits a container costs, and that none of its record is lost by the saving."""

import pytest

from dispatcher.model.container import State
from dispatcher.queue.sql import rows
from test.support.world import SMALL, sleeper


@pytest.fixture
def commits(monkeypatch):
    seen, store = [], rows.store

    def note(connection, changes, *rest):
        seen.append([after.state for _, after in changes])
        store(connection, changes, *rest)

    monkeypatch.setattr(rows, "store", note)
    return seen


def test_a_short_attempt_stores_its_start_with_its_result(world, commits):
    world.start(types={"small": SMALL}, MaxInstances=1)
    uuid = world.submit(0.01)
    world.finish()
    assert commits == [[State.QUEUED], [State.LOCKED], [State.COMPLETE]]
    [attempt] = world.container(uuid).attempts
    assert attempt.locked_at <= attempt.started_at < attempt.finished_at


def test_a_longer_attempt_is_stored_as_running_since_its_true_start(world, commits):
    world.start()
    uuid = world.submit(1)
    world.finish()
    assert commits == [[State.QUEUED], [State.LOCKED], [State.RUNNING], [State.COMPLETE]]
    [attempt] = world.container(uuid).attempts
    assert attempt.started_at - attempt.locked_at < 0.04


def test_a_result_and_the_next_lock_share_a_commit(world, commits):
    world.start(types={"small": SMALL}, MaxInstances=1)
    world.submit_all([sleeper(0.01)] * 3)
    world.finish()
    assert commits.count([State.COMPLETE, State.LOCKED]) == 2
