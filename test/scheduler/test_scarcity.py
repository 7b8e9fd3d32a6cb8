"""The default policy when what it would like to buy cannot be had."""

import pytest

from dispatcher.scheduler.passes import Passes
from test.scheduler.test_thrifty import bought, run, tasks
from test.support.world import GIB, LARGE, SMALL, sleeper

ROOMY = {"VCPUs": 1, "RAM": "64GiB", "Price": 0.9}


def test_an_idle_vm_is_not_passed_over_for_a_cheaper_type_that_is_sold_out(world):
    world.cloud.sold_out = {"small"}
    world.start(TimeoutIdle="10m")
    machine = world.idle_machine()
    _, second = world.running(100)
    assert (second.id, world.bought()) == (machine.id, ["large"])


def test_a_sold_out_type_does_not_hold_up_the_rest_of_a_family(world):
    world.cloud.sold_out = {"roomy"}
    world.start(types={"small": SMALL, "roomy": ROOMY})
    work = [*[sleeper(10, name="job", ram=32 * GIB)] * 70, sleeper(10, name="job")]
    *_, small = world.submit_all(work)
    world.until(lambda: world.runs(small), within_s=100)


def test_a_family_that_waits_at_the_limit_is_not_polled_for(world, monkeypatch):
    world.start(types={"small": SMALL}, MaxInstances=1)
    world.running(10_000, name="hog")
    work = [*[sleeper(10, name="job")] * 70, sleeper(10, name="job", ram=2 * GIB)]
    *_, last = world.submit_all(work)
    world.advance(1)
    passes, real = [], Passes.place
    monkeypatch.setattr(Passes, "place", lambda self: passes.append(world.now) or real(self))
    world.advance(60)
    assert len(passes) < 10
    assert "MaxInstances (1) is reached" in world.status(last)


def test_at_the_limit_a_booting_vm_goes_to_the_more_urgent(world):
    world.start(types={"small": SMALL, "roomy": ROOMY}, MaxInstances=1)
    world.new_machines_have(boot_s=30)
    usual = world.submit(10_000, name="usual", ram=32 * GIB)
    world.first_machine()
    urgent = world.submit(10, name="urgent", priority=900)
    world.until(lambda: world.runs(usual) or world.runs(urgent))
    assert not world.runs(usual)


def test_the_last_instances_below_the_limit_are_large_enough_for_all():
    schedule = run(tasks("burst", 20, 500), cloud={"MaxInstances": 2})
    assert bought(schedule) == ["twelve"] * 2


@pytest.mark.parametrize("patience", [0, 1e-200, 100])
@pytest.mark.parametrize("price", [0, 0.1])
def test_odd_settings_and_runtimes_leave_nothing_unrun(patience, price):
    work = [*tasks("blink", 6, 0.001, every=50), *tasks("age", 3, 1e7, every=70, vcpus=4)]
    cloud = {"MaxInstances": 3, "MaxRunningContainersPerInstance": 1}
    schedule = run(work, {"only": LARGE | {"Price": price}}, cloud, Patience=patience)
    assert (len(schedule.executions), schedule.not_run) == (9, {})
