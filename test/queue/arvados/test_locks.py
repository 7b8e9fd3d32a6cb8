from dataclasses import replace

import pytest

from dispatcher.model.container import Outcome, State
from dispatcher.model.errors import Deposed, StorageError
from test.queue.arvados.conftest import ATTEMPT
from test.support.arvados_api import OTHER_TOKEN, ROOT_TOKEN, Refusal


def failing(status, suffix):
    async def hook(method, path, params):
        if path.endswith(suffix):
            raise Refusal(status, "no")

    return hook


@pytest.mark.parametrize(
    ("moves", "end"),
    [([], "Queued"), (["Running"], "Cancelled"), (["Running", "Complete"], "Complete")],
)
def test_an_exit_is_judged_by_a_read_begun_after_it(rig, moves, end):
    uuid = rig.locked()
    for state in moves:
        rig.advance()
        rig.api.update(uuid, state=state)
    rig.run(rig.queue.finish(uuid, ATTEMPT))
    assert rig.state(uuid) == rig.heard[uuid].state == end
    assert not rig.heard[uuid].attempts


def test_a_write_about_another_attempt_does_nothing(rig):
    uuid = rig.locked()
    rig.run(rig.queue.finish(uuid, replace(ATTEMPT, id="other")))
    rig.run(rig.queue.unlock(uuid, "other"))
    rig.run(rig.queue.release(uuid, proven=True))
    assert (rig.state(uuid), rig.heard[uuid].open_attempt) == ("Locked", ATTEMPT)


def test_arvados_ends_the_retries_and_starts_that_never_ran_cost_none(rig):
    uuid = rig.locked()
    for _ in range(5):
        rig.run(rig.queue.unlock(uuid, ATTEMPT.id))
        rig.advance()
        assert rig.heard[uuid].runnable
        assert rig.lock(uuid)
    assert rig.api.containers[uuid]["lock_count"] == 1
    for may_retry in (True, True, False):
        rig.run(rig.queue.finish(uuid, ATTEMPT))
        assert rig.lock(uuid) is may_retry
    assert rig.heard[uuid].state is State.CANCELLED


@pytest.mark.parametrize("polled_between", [False, True])
def test_a_lock_whose_reply_was_lost_is_found_by_its_repeat(rig, polled_between):
    uuid = rig.api.add()
    rig.start()
    rig.api.after = failing(502, "/lock")
    with pytest.raises(StorageError):
        rig.lock(uuid)
    rig.advance(10 * polled_between)
    assert rig.lock(uuid)
    assert rig.api.containers[uuid]["lock_count"] == 1


@pytest.mark.parametrize("token", [ROOT_TOKEN, OTHER_TOKEN])
def test_a_lock_that_someone_else_took_first_is_not_ours(rig, token):
    uuid = rig.api.add()
    rig.start()
    rig.api.lock(uuid, token)
    assert not rig.lock(uuid)
    assert not rig.heard[uuid].runnable


def test_a_refused_lock_is_not_tried_again_before_the_next_poll(rig):
    uuid = rig.api.add()
    rig.start()
    rig.api.before = failing(422, "/lock")
    assert not rig.lock(uuid)
    assert not rig.heard[uuid].runnable
    rig.advance()
    assert rig.heard[uuid].runnable


@pytest.mark.parametrize("change", [{"priority": 0}, {"state": "Queued"}, {"state": "Cancelled"}])
def test_a_change_on_the_server_ends_the_open_attempt(rig, change):
    uuid = rig.locked()
    rig.api.update(uuid, **change)
    rig.advance()
    container = rig.heard[uuid]
    assert container.cancel_reason or container.state.final
    assert not container.runnable
    rig.run(rig.queue.finish(uuid, ATTEMPT))
    assert rig.state(uuid) == change.get("state", "Queued")


def test_an_inherited_container_is_cancelled_only_on_proof(rig):
    locked, running, adopted = uuids = [rig.api.add() for _ in range(3)]
    for uuid in uuids:
        rig.api.lock(uuid)
    rig.start()
    rig.api.update(running, state="Running")
    assert rig.run(rig.queue.adopt(adopted, ATTEMPT))
    assert not rig.run(rig.queue.adopt(adopted, ATTEMPT))
    for proven, end in ((False, "Running"), (True, "Cancelled")):
        for uuid in uuids:
            rig.run(rig.queue.release(uuid, proven=proven))
        assert [rig.state(uuid) for uuid in uuids] == ["Queued", end, "Locked"]
    assert not rig.run(rig.queue.adopt(locked, ATTEMPT))


def test_a_rejection_explains_and_cancels_even_if_cut_short(rig):
    uuid = rig.api.add()
    rig.start()
    arguments = rig.heard[uuid], Outcome.UNSATISFIABLE, "too large"
    rig.api.before = failing(503, uuid)
    with pytest.raises(StorageError):
        rig.run(rig.queue.reject(*arguments))
    rig.api.before = None
    rig.run(rig.queue.reject(*arguments))
    assert rig.state(uuid) == "Cancelled"
    assert rig.api.containers[uuid]["runtime_status"] == {"error": "too large"}


def test_a_deposed_dispatcher_writes_nothing(rig):
    uuid = rig.locked()

    def deposed():
        raise Deposed("another leads")

    rig.require_lead = deposed
    with pytest.raises(Deposed):
        rig.run(rig.queue.finish(uuid, ATTEMPT))
    assert rig.state(uuid) == "Locked"
