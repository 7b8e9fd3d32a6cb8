"""Several clouds in one pool, and machines that the user owns."""

import pytest

from dispatcher.model.errors import InvalidInput
from dispatcher.model.instance import Intent
from dispatcher.simulation.cloud import ModelCloud
from dispatcher.simulation.link import NEVER, Trip
from test.support.world import CLOUD_VMS, SMALL, sleeper


class TwoMachines(ModelCloud):
    def stock(self):
        return {"other": 2}


def two_clouds(price, **settings):
    return {
        "types": {
            "small": SMALL | {"Cloud": "default"},
            "other": SMALL | {"Cloud": "other", "Price": price},
        },
        "dispatch": {"Clouds": {"other": CLOUD_VMS | {"Driver": "ec2"} | settings}},
    }


@pytest.fixture
def basement(world):
    cloud = world.add_cloud("other", TwoMachines)
    world.start(**two_clouds(price=9, Driver="static"))
    return cloud


def clouds_of(world, uuids):
    world.until(lambda: all(world.runs(uuid) for uuid in uuids), within_s=20)
    return sorted(world.ran_on(uuid)[0].split("-")[0] for uuid in uuids)


def test_the_cheapest_cloud_fills_first_even_if_it_is_slower_to_list(world):
    world.add_cloud("other").link.plan("instances", Trip(back_s=3))
    world.start(**two_clouds(price=0.01, MaxInstances=2))
    assert clouds_of(world, world.submit_all([sleeper(100)] * 3)) == ["other", "other", "vm"]


@pytest.mark.parametrize("outage", ["errors", "silence", "errors, later"])
def test_one_clouds_outage_does_not_stop_the_other(world, outage):
    cheap = world.add_cloud("other")
    if outage == "silence":
        cheap.link.plan("instances", Trip(there_s=NEVER))
    cheap.failure_rates = {"instances": outage == "errors", "create": 1}
    world.start(**two_clouds(price=0.01))
    world.advance(1)
    cheap.failure_rates["instances"] = 1
    assert clouds_of(world, [world.submit(100)]) == ["vm"]
    world.advance(70)
    assert "cloud other: listing instances failed" in world.problems()


@pytest.mark.parametrize("changed", [{}, two_clouds(price=0.01, Driver="azure")])
def test_a_config_that_drops_a_cloud_with_vms_is_refused(world, changed):
    world.add_cloud("other")
    world.start(**two_clouds(price=0.01))
    world.running(100)
    with pytest.raises(InvalidInput, match="instances in the cloud 'other' with the driver ec2"):
        world.restart(attempts=5, **changed)


def test_own_machines_fill_first_whatever_their_price_and_never_idle_out(world, basement):
    assert clouds_of(world, world.submit_all([sleeper(100)] * 3)) == ["other", "other", "vm"]
    world.advance(1000)
    assert (len(world.cloud.live), len(basement.live), len(basement.machines)) == (0, 2, 2)


def test_containers_wait_for_a_silent_own_machine_until_the_admin_kills_it(world, basement):
    uuid, machine = world.running(10_000)
    machine.silent = True
    world.advance(5000)
    assert len(world.runs(uuid)) == 1
    assert f"waiting for instance {machine.id} to answer" in world.status(uuid)
    assert f"{machine.id} does not answer" in world.problems()
    world.run(world.pool.kill(machine.id, "it burnt down"))
    world.until(lambda: len(world.runs(uuid)) == 2 and len(basement.live) == 2, within_s=5)


def test_an_own_machine_that_is_down_holds_up_no_work(world):
    world.add_cloud("other", TwoMachines).prepare = lambda machine: setattr(machine, "silent", True)
    world.start(**two_clouds(price=0, Driver="static"))
    assert clouds_of(world, [world.submit(5)]) == ["vm"]


def test_a_drained_own_machine_stays_out_of_work_across_a_restart(world, basement):
    machine = world.idle_machine()
    world.set_intent(machine, Intent.DRAIN)
    world.restart()
    assert clouds_of(world, world.submit_all([sleeper(100)] * 2)) == ["other", "vm"]
    world.advance(1)
    assert (world.state(machine), machine.running) == ("idle", [])


def test_idle_own_machines_may_leave_the_config(world, basement):
    world.idle_machine()
    world.restart(attempts=5)
    assert clouds_of(world, [world.submit(5)]) == ["vm"]
