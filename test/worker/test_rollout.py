import pytest

from dispatcher.model.instance import Intent
from dispatcher.model.maintenance import Mode
from dispatcher.model.problem import Trouble
from dispatcher.simulation.link import after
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
    return [p.cause for p in world.do(world.pool.warnings) if p.kind is Trouble.ROLLOUT_STOPPED]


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


def test_spot_trials_that_vanish_while_they_boot_are_not_bought_for_ever(world):
    spot = {"Preemptible": True}
    world.start(**settings(spot))
    old = world.running(9000, preemptible=True)[1]

    def vanish_while_booting(machine):
        machine.boot_s = 60
        after(30, machine.terminate)

    world.cloud.prepare = vanish_while_booting
    world.reconfigure(**settings(spot | CHANGES[0]))
    world.advance(6000)
    assert len(world.bought()) == 1 + world.config.dispatch.max_boot_failures
    assert intents(world, [old]) == [Intent.RUN]
    assert "a new one did not boot" in stopped(world)[0]


@pytest.mark.parametrize("flaw", ["broken", "low_disk"])
def test_a_trial_that_answers_but_can_take_no_work_proves_nothing(world, flaw):
    old = busy_fleet(world)
    world.new_machines_have(**{flaw: "no room"})
    world.reconfigure(**settings(CHANGES[0]))
    world.advance(2500)
    assert intents(world, old) == [Intent.RUN] * 3
    assert len(world.bought()) == 3 + world.config.dispatch.max_boot_failures
    assert "no room" in stopped(world)[0]


def test_a_trial_that_the_cap_can_never_allow_says_so(world):
    cap = {"dispatch": {"MaxPricePerHour": 1}}
    busy_fleet(world, **cap)
    world.reconfigure(**settings(CHANGES[1] | {"Price": 2}, **cap))
    world.advance(100)
    assert len(world.bought()) == 3
    assert "MaxPricePerHour (1)" in stopped(world)[0]


def test_a_paused_dispatcher_buys_no_trial(world):
    busy_fleet(world)
    world.run(world.scheduling.set_mode(Mode.PAUSED))
    world.reconfigure(**settings(CHANGES[0]))
    world.advance(100)
    assert len(world.bought()) == 3


@pytest.mark.parametrize("change", [{"Preemptible": True}, {"ProviderType": "x", "Arch": "arm64"}])
def test_a_vm_that_no_longer_suits_its_types_work_drains_at_once(world, change):
    old = busy_fleet(world)
    world.new_machines_have(has_runner=False)
    world.restart(**settings(change))
    world.until(lambda: intents(world, old) == [Intent.DRAIN] * 3, within_s=30)


def test_loopback_has_no_image_to_roll_out(world):
    given = {"types": {"small": SMALL}, "Driver": "loopback"}
    world.start(**given, ImageID="old")
    _, machine = world.running(9000)
    world.reconfigure(**given, ImageID="new")
    world.advance(600)
    assert intents(world, [machine]) == [Intent.RUN]
