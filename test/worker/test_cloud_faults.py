"""Creates and listings that fail, lag or mislead."""

from dataclasses import replace

import pytest

from dispatcher.simulation.link import NEVER, Trip
from test.support.world import SMALL, sleeper


def test_vm_that_listings_omit_is_alive_while_it_answers(world):
    world.new_machines_have(listing_lag_s=NEVER)
    world.start()
    uuid = world.submit(2000)
    world.finish()
    assert world.outcomes(uuid) == ["exited"]


def test_unlisted_silent_vm_is_destroyed_by_id_before_the_retry(world):
    world.start()
    uuid, machine = world.running(1000)
    machine.listing_lag_s, machine.silent = NEVER, True
    world.finish()
    assert world.outcomes(uuid) == ["lost", "exited"]


@pytest.mark.parametrize("end", ["stop", "terminate"])
def test_vm_that_the_cloud_ends_is_noticed_at_the_next_listing(world, end):
    world.start()
    uuid, machine = world.running(1000)
    world.do(getattr(machine, end))
    world.until(lambda: len(world.runs(uuid)) == 2, within_s=70)
    assert machine.terminated_at
    world.finish()


def test_failing_listings_harm_no_container(world):
    world.start()
    uuid, _ = world.running(1000)
    world.cloud.failure_rates["instances"] = 1
    world.advance(500)
    assert world.do(world.scheduler.problems)
    world.cloud.failure_rates.clear()
    world.finish()
    assert world.outcomes(uuid) == ["exited"]


def test_instance_of_another_set_is_never_touched(world):
    world.start()
    order = world.idle_machine().order
    foreign = world.do(world.cloud.launch, replace(order, tags={"InstanceSetID": "theirs"}))
    world.advance(3600)
    assert world.cloud.live == [foreign]
    assert not foreign.link.calls


def test_unanswered_create_stays_counted_until_it_is_seen(world):
    world.new_machines_have(listing_lag_s=200)
    world.cloud.link.plan("create", Trip(back_s=NEVER))
    world.start(MaxInstances=1)
    uuid = world.submit(1)
    world.finish()
    assert world.ran_on(uuid) == list(world.cloud.machines) == ["vm-1"]


def test_create_that_never_arrived_stays_counted_for_the_boot_time(world):
    world.cloud.link.plan("create", Trip(there_s=NEVER))
    world.start(MaxInstances=1)
    world.submit(1)
    assert 300 <= world.until(lambda: world.cloud.machines) < 400
    world.finish()


def test_vm_that_appears_after_its_create_was_given_up_is_not_leaked(world):
    world.cloud.link.plan("create", Trip(there_s=1000))
    world.start()
    world.submit(1)
    world.advance(1001)
    assert len(world.cloud.machines) == 2
    world.finish()


def test_at_quota_the_work_goes_through_the_vms_that_exist(world):
    world.cloud.quota = 2
    world.start(types={"small": SMALL})
    uuids = world.submit_all([sleeper(100)] * 10)
    world.advance(30)
    assert world.do(lambda: world.pool.at_quota)
    assert "quota" in world.status(uuids[-1])
    world.finish(within_s=700)
    assert len(world.cloud.machines) == 2
    assert len(world.cloud.link.calls["create"]) < 40


def test_sold_out_type_falls_through_to_the_next(world):
    world.cloud.sold_out = {"small"}
    world.start()
    _, machine = world.running(1)
    assert machine.order.instance_type.name == "large"
    assert world.now < 10


def test_rate_limit_is_obeyed(world):
    world.cloud.create_gap_s = 50
    world.start(types={"small": SMALL})
    world.submit_all([sleeper(1000)] * 2)
    world.until(lambda: len(world.cloud.machines) == 2, within_s=60)
    assert len(world.cloud.link.calls["create"]) == 3


def test_a_clouds_outage_at_a_restart_does_not_condemn_a_busy_vm(world):
    world.start()
    uuid, machine = world.running(1000)
    world.cloud.failure_rates = {"instances": 1, "lookup": 1}
    world.restart()
    world.advance(600)
    assert world.state(machine) == "unknown"
    world.cloud.failure_rates = {}
    world.finish()
    assert world.outcomes(uuid) == ["exited"]


def test_a_container_is_not_unkillable_for_the_time_that_its_node_had_no_address(world):
    world.start()
    uuid, machine = world.running(1000)
    world.cloud.failure_rates = {"instances": 1, "lookup": 1}
    world.restart()
    world.run(world.queue.cancel(uuid, "no longer needed"))
    world.advance(100)
    world.cloud.failure_rates = {}
    world.until(lambda: not world.queue.unfinished)
    assert (world.outcomes(uuid), world.view(machine).intent) == (["cancelled"], "run")
