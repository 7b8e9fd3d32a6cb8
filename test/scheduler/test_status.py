"""What users and admins see of nodes that misbehave."""

import pytest

from dispatcher.model.instance import Intent
from test.support.world import SMALL


def test_a_silent_nodes_container_is_unknown_not_stopped(world):
    world.start()
    uuid, machine = world.running(10_000)
    room = world.view(machine).used
    machine.silent = True
    world.advance(90)
    container, view = world.container(uuid), world.view(machine)
    assert (container.state, container.outcome, len(container.attempts)) == ("Running", None, 1)
    assert f"waiting for instance {machine.id} to answer" in world.status(uuid)
    assert view.problem and (view.used, view.containers) == (room, (uuid,))
    machine.silent = False
    world.advance(30)
    assert (world.status(uuid), world.view(machine).problem) == ("", None)


def test_one_hung_node_blocks_neither_a_bulk_cancel_nor_a_listing(world):
    world.start(types={"small": SMALL})
    (stuck, hung), *others = [world.running(10_000) for _ in range(4)]
    hung.silent = True
    began = world.now
    for uuid in [stuck, *(uuid for uuid, _ in others)]:
        world.run(world.queue.cancel(uuid, "enough"))
    world.until(lambda: list(world.queue.unfinished) == [stuck])
    listed = world.run(world.queue.reader.search(limit=10)).items
    assert [container.state for container in listed] == ["Running", *["Cancelled"] * 3]
    assert len(world.do(world.pool.views)) == 4
    assert world.now - began < 1
    world.finish()
    assert world.container(stuck).outcome == "cancelled"


@pytest.mark.parametrize("intent", [Intent.HOLD, Intent.DRAIN])
def test_changing_one_field_of_a_worker_leaves_the_others(world, intent):
    world.start()
    _, machine = world.running(10_000)
    world.advance(60)
    before, tags = world.view(machine), dict(machine.tags)
    world.set_intent(machine, intent)
    world.advance(60)
    after = world.view(machine)
    moving = {"intent", "probe_age_s", "last_busy_at", "history"}
    for field in set(before.__slots__) - moving:
        assert getattr(after, field) == getattr(before, field), field
    assert after.intent is intent
    assert machine.tags == tags | {"IdleBehavior": intent.value}
