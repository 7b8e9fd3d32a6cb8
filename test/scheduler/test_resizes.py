import asyncio

import pytest

from dispatcher.api.replies import container_reply
from dispatcher.cost.billing import NANO
from dispatcher.cost.tally import Tally
from dispatcher.model.errors import Conflict, DispatchError
from dispatcher.simulation.link import Trip
from test.cost.test_report import report
from test.support.world import EPOCH, GIB, LARGE, sleeper

ONE_VM = {"types": {"large": LARGE}, "MaxInstances": 1}


def resizing(world, uuid, vcpus=None, ram=None, bind=None):
    container = world.queue.unfinished[uuid]
    had = container.spec.resources
    wanted = had._replace(
        centi_cpus=round(vcpus * 100) if vcpus else had.centi_cpus, ram_bytes=ram or had.ram_bytes
    )
    bind = container.spec.cpu_bind if bind is None else bind
    return world.scheduling.resizes.resize(container, wanted, bind)


def resize(world, uuid, **changes):
    world.run(resizing(world, uuid, **changes))


def cores(world, uuid):
    return world.container(uuid).attempts[-1].cores


def state(world, uuid):
    return world.container(uuid).state


def test_a_binding_waits_for_a_core_with_room_and_survives_a_restart(world):
    world.start(**ONE_VM)
    first, *others = [world.running(s, vcpus=0.6, cpu_bind=True)[0] for s in (100, 999, 999, 999)]
    assert [cores(world, uuid) for uuid in (first, *others)] == [((n, 60),) for n in range(4)]
    world.restart()
    late = world.submit(10, vcpus=0.5, cpu_bind=True)
    world.running(10, vcpus=1.5)
    world.advance(30)
    assert state(world, late) == "Queued"
    world.until(lambda: world.runs(late))
    assert state(world, first) == "Complete"
    assert world.runs(late)[0].job.cores == ((0, 50),)


def test_enough_is_bought_for_parts_that_cannot_share_a_core(world):
    world.start(types={"large": LARGE}, dispatch={"Policy": "plain"})
    world.new_machines_have(boot_s=20)
    for _ in range(6):
        world.submit(100, vcpus=0.6, cpu_bind=True)
    world.advance(10)
    assert world.bought() == ["large", "large"]
    world.finish()


def test_the_room_follows_a_resize(world):
    world.start(**ONE_VM)
    uuid, machine = world.running(999)
    resize(world, uuid, vcpus=4, ram=2 * GIB)
    assert world.runs(uuid)[0].job.spec.resources[:2] == (400, 2 * GIB)
    assert world.view(machine).used == world.scheduler.need(world.container(uuid))
    waiting = world.submit(999, vcpus=2)
    world.advance(30)
    assert state(world, waiting) == "Queued"
    resize(world, uuid, vcpus=2)
    world.advance(1)
    assert state(world, waiting) == "Running"
    world.finish()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vcpus": 3}, "room for it to have 2.2 vCPUs"),
        ({"ram": 14 * GIB}, "more RAM"),
        ({"vcpus": 2, "bind": True}, "others have bound"),
        ({"vcpus": 0.5, "ram": 2 * GIB, "bind": True}, "the engine says no"),
    ],
)
def test_a_refusal_leaves_record_and_usage_unchanged(world, changes, cause):
    world.start(**ONE_VM)
    uuid, machine = world.running(999)
    for _ in range(3):
        world.running(999, vcpus=0.6, cpu_bind=True)
    machine.resize_refusal = "the engine says no"
    worker = world.scheduler.run_of(uuid).worker
    before = world.container(uuid), worker.used, sorted(worker.bound)
    with pytest.raises(Conflict, match=cause):
        resize(world, uuid, **changes)
    assert (world.container(uuid), worker.used, sorted(worker.bound)) == before


def test_a_change_of_ram_keeps_the_cores_and_an_unbind_frees_them(world):
    world.start(**ONE_VM)
    world.running(5, cpu_bind=True)
    uuid, _ = world.running(999, vcpus=1.2, cpu_bind=True)
    world.advance(10)
    resize(world, uuid, ram=2 * GIB)
    assert cores(world, uuid) == ((1, 100), (2, 20))
    resize(world, uuid, bind=False)
    assert cores(world, uuid) == world.scheduler.run_of(uuid).worker.bound == ()
    assert not world.container(uuid).spec.cpu_bind


@pytest.mark.parametrize("trip", [Trip(there_s=40), Trip(back_s=40)])
@pytest.mark.parametrize(("old", "new"), [(1, 3), (3, 1)])
@pytest.mark.parametrize("refusal", [None, "no"])
def test_a_crash_in_the_middle_overcommits_nothing(world, trip, old, new, refusal):
    """The truth fails the test if the node is ever given more than it has."""
    world.start(**ONE_VM)
    uuid, machine = world.running(999, vcpus=old)
    machine.resize_refusal = refusal
    request = world.do(asyncio.ensure_future, resizing(world, uuid, vcpus=new))
    world.await_call(machine, "resize", trip)
    request.cancel()
    machine.link.plan("resize", Trip(there_s=5))
    other = world.submit(999, vcpus=3)
    world.restart()
    world.advance(60)
    final, attempt = old if refusal else new, world.container(uuid).attempts[0]
    assert world.container(uuid).spec.resources.centi_cpus == final * 100
    assert world.runs(uuid)[0].job.spec.resources.centi_cpus == final * 100
    assert attempt.resizing is None
    assert state(world, other) == ("Running" if final == 1 else "Queued")


def test_a_silent_node_holds_both_sizes_until_it_answers(world):
    world.start(**ONE_VM)
    uuid, machine = world.running(999)
    machine.silent = True
    with pytest.raises(DispatchError, match="not confirmed yet"):
        resize(world, uuid, vcpus=3)
    with pytest.raises(Conflict, match="an earlier request"):
        resize(world, uuid, vcpus=2)
    assert world.container(uuid).spec.resources.centi_cpus == 100
    fits_beside_the_old_size = world.submit(1, vcpus=2)
    machine.silent = False
    world.until(lambda: world.queue.unfinished[uuid].spec.resources.centi_cpus == 300)
    world.advance(60)
    assert not world.runs(fits_beside_the_old_size)
    assert world.view(machine).used.centi_cpus == 300


def test_an_exit_in_the_middle_frees_both_sizes(world):
    world.start(**ONE_VM)
    uuid, machine = world.running(3)
    machine.link.plan("resize", Trip(there_s=5))
    with pytest.raises(Conflict, match="it has ended"):
        resize(world, uuid, vcpus=3, bind=True)
    assert not any(world.view(machine).used)
    assert world.container(uuid).attempts[0].resizing is None
    world.finish()


def test_each_size_is_charged_for_its_own_time(world):
    world.start(**ONE_VM)
    uuid, _ = world.running(7200)
    worker = world.scheduler.run_of(uuid).worker
    tally = Tally(world.queue.unfinished.values(), lambda _: worker, EPOCH + world.now)
    world.queue.subscribe(lambda changed: [tally.note(container) for container in changed])
    world.advance(3600)
    resize(world, uuid, vcpus=3)
    world.finish(within_s=9000)
    expected = pytest.approx(LARGE["Price"] * (1 / 4 + 3 / 4), rel=1e-3)
    item = report(world, "container")[1][uuid]
    assert (item.amount / NANO, item.attempts) == (expected, 1)
    assert container_reply(world.container(uuid), world.scheduler)["cost"] == expected
    tally.count(EPOCH + world.now)
    assert tally.spent["admin"] / NANO == expected


def test_a_users_limit_on_vcpus_follows_a_resize(world):
    world.start(**ONE_VM, dispatch={"Users": {"lab": {"Token": "t" * 32, "MaxVCPUs": 2}}})

    def submit():
        return world.run(world.queue.submit([sleeper(999)], owner="lab"))[0].uuid

    uuid = submit()
    world.until(lambda: world.queue.unfinished[uuid].state == "Running")
    with pytest.raises(Conflict, match="MaxVCPUs"):
        resize(world, uuid, vcpus=3)
    resize(world, uuid, vcpus=2)
    second = submit()
    world.advance(30)
    assert "MaxVCPUs" in world.status(second)
    resize(world, uuid, vcpus=1)
    world.advance(1)
    assert state(world, second) == "Running"
