import pytest

from dispatcher.model.instance import Intent
from dispatcher.model.maintenance import Mode
from test.support.world import SMALL, sleeper

CHANGES = [
    {"ImageID": "new"},
    {"ProviderType": "new", "VCPUs": 2},
    {"AddedScratch": "10GiB"},
]


def settings(change=None, **cloud):
    types = {"small": SMALL | {"ImageID": "old"} | (change or {})}
    return {"types": types, "Driver": "ec2", **cloud}


def busy_fleet(world, **given):
    world.start(**settings(**given))
    return [world.running(9000)[1] for _ in range(3)]


def intents(world, machines):
    return [view.intent for machine in machines if (view := world.view(machine))]


def stopped(world):
    return [problem.cause for problem in world.do(world.pool.fleets["default"].rollout.stopped)]


@pytest.mark.parametrize("apply", ["reconfigure", "restart"])
@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_a_change_waits_for_a_boot_and_then_drains_a_fleet_that_needs_no_more(world, change, apply):
    old = busy_fleet(world)
    world.new_machines_have(has_runner=False)
    getattr(world, apply)(**settings(change))
    world.advance(2500)
    assert intents(world, old) == [Intent.RUN] * 3
    assert {world.view(machine).instance_type.vcpus for machine in old} == {1}
    assert len(world.bought()) == 3 + world.config.dispatch.max_boot_failures
    [cause] = stopped(world)
    assert "the rollout of small has stopped with 3 outdated left" in cause
    world.new_machines_have()
    world.reconfigure(**settings(change))
    world.until(lambda: intents(world, old) == [Intent.DRAIN] * 3, within_s=400)
    assert not stopped(world)


@pytest.mark.parametrize("limit", [{"MaxInstances": 3}, {"dispatch": {"MaxPricePerHour": 0.3}}])
@pytest.mark.parametrize(("boots", "left"), [(True, 0), (False, 2)])
def test_at_a_limit_one_vm_makes_room_for_the_trial(world, limit, boots, left):
    world.start(**settings(**limit))
    uuids = world.submit_all([sleeper(200)] * 21)
    world.advance(150)
    old = list(world.cloud.live)
    world.new_machines_have(has_runner=boots)
    world.reconfigure(**settings(CHANGES[0], **limit))
    world.until(lambda: len(world.cloud.live) > 3 or len(world.runs(uuids[12])))
    assert len(world.cloud.live) <= 3
    assert intents(world, old) == [Intent.RUN] * left


def test_a_paused_dispatcher_buys_no_trial(world):
    busy_fleet(world)
    world.run(world.scheduler.set_mode(Mode.PAUSED))
    world.reconfigure(**settings(CHANGES[0]))
    world.advance(100)
    assert len(world.bought()) == 3


@pytest.mark.parametrize("change", [{"Preemptible": True}, {"ProviderType": "x", "Arch": "arm64"}])
def test_a_vm_that_no_longer_suits_its_types_work_drains_at_once(world, change):
    old = busy_fleet(world)
    world.new_machines_have(has_runner=False)
    world.restart(**settings(change))
    world.until(lambda: intents(world, old) == [Intent.DRAIN] * 3, within_s=30)
