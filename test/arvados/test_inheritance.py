"""What becomes of the VMs and locks that an earlier dispatcher left."""

import pytest

from dispatcher.drivers.protocol import Endpoint
from dispatcher.model.instance import Intent
from test.support.arvados_api import OTHER_TOKEN, Refusal


def test_runners_are_adopted_with_their_size_and_the_rest_of_the_vm_is_used(world):
    machine = world.foreign_machine()
    running = world.foreign_run(machine, 900)
    locked = world.foreign_run(machine, 900, setup_s=300)
    world.advance(5)
    world.start(MaxInstances=1)
    new = world.add(10)
    world.until(lambda: world.state_of(new) == "Complete", within_s=60)
    world.finish()
    for uuid in running, locked, new:
        assert (world.state_of(uuid), world.locks(uuid)) == ("Complete", 1)
        assert world.ran_on(uuid) == [machine.id]


@pytest.mark.parametrize("fault", [{"listing_lag_s": 25}, {"boot_s": 10_000}])
def test_a_vm_that_is_listed_late_or_degraded_keeps_its_container(world, fault):
    uuid = world.foreign_run(world.foreign_machine(**fault), 900)
    world.advance(2)
    world.start()
    world.finish()
    assert (world.state_of(uuid), world.ends(uuid)) == ("Complete", ["exited"])


def test_a_silent_vm_keeps_its_running_container_and_holds_up_no_other(world):
    machine = world.foreign_machine(silent=True)
    running = world.foreign_run(machine, 900)
    world.advance(2)
    world.start(TimeoutBooting="60s", TimeoutProbe="600s")
    new = world.add(10)
    world.advance(400)
    assert world.state_of(new) == "Complete"
    assert world.status(running).endswith(f"waiting for instance {machine.id}")
    machine.silent = False
    world.finish()
    assert (world.state_of(running), world.ends(running)) == ("Complete", ["exited"])


def test_a_running_container_is_cancelled_once_its_silent_vm_is_gone(world):
    machine = world.foreign_machine(silent=True)
    uuid = world.foreign_run(machine, 9000)
    world.advance(2)
    world.start()
    world.until(lambda: world.state_of(uuid) == "Cancelled")
    assert machine.terminated_at is not None


def dead_container(world, **fields):
    uuid = world.add(10, **fields)
    world.api.lock(uuid)
    world.api.update(uuid, state="Running")
    return uuid


def test_a_silent_vm_holds_up_only_the_dead_containers_that_may_be_its_own(world):
    silent = world.foreign_machine(silent=True)
    world.foreign_machine()
    world.cloud.endpoint = lambda machine: Endpoint(
        "10.0.0.1" if machine is silent else "10.0.0.2", 22, "crunch", "crunch-run"
    )
    elsewhere = ["10.0.0.2:4000", "10.0.0.3:4000"]
    doubtful = ["10.0.0.1:4000", "1.2.3.4:4000", "[fd00::1]:4000", "127.0.0.1:4000", "tunnel x", ""]
    uuids = {at: dead_container(world, gateway_address=at) for at in elsewhere + doubtful}
    world.start(TimeoutProbe="600s")
    world.advance(200)
    assert [at for at, uuid in uuids.items() if world.state_of(uuid) == "Cancelled"] == elsewhere
    world.finish()


def test_an_orphan_that_cannot_be_cancelled_holds_up_no_other(world):
    stuck, other = dead_container(world), dead_container(world)

    async def refuse(method, path, params):
        if method == "PUT" and stuck in path:
            raise Refusal(422, "not this one")

    world.api.before = refuse
    world.start()
    world.until(lambda: world.state_of(other) == "Cancelled", within_s=200)
    world.api.before = None
    world.finish()


def test_containers_whose_mounts_cannot_be_had_are_adopted_but_never_placed_by_a_guess(world):
    running = world.foreign_run(world.foreign_machine(), 900)
    locked = world.add(10, mounts={"/tmp": {"kind": "tmp", "capacity": 2**60}})
    world.api.lock(locked)

    async def fail(method, path, params):
        if "mounts" in params.get("select", ""):
            raise Refusal(500, "out of memory")

    world.advance(2)
    world.api.before = fail
    world.start()
    world.advance(300)
    assert (world.state_of(running), world.state_of(locked)) == ("Running", "Queued")
    world.api.before = None
    world.finish()
    assert world.ends(running) == ["exited"]
    assert (world.state_of(locked), world.ends(locked)) == ("Cancelled", [])


def test_with_no_runner_anywhere_locked_is_run_and_running_is_cancelled(world):
    world.foreign_machine()
    locked, running = world.add(10), world.add(10)
    for uuid in locked, running:
        world.api.lock(uuid)
    world.api.update(running, state="Running")
    world.start()
    world.finish()
    assert (world.state_of(locked), world.ends(locked)) == ("Complete", ["exited"])
    assert (world.state_of(running), world.ends(running)) == ("Cancelled", [])


def test_stale_lock_timeout_frees_a_lock_that_a_silent_vm_might_explain(world):
    world.foreign_machine(silent=True)
    uuid = world.add(10)
    world.api.lock(uuid)
    world.start()
    assert 60 <= world.until(lambda: world.state_of(uuid) == "Queued") < 62
    world.until(lambda: world.state_of(uuid) == "Complete")


def test_stale_lock_timeout_spares_one_that_has_begun_to_run_since_the_last_poll(world):
    machine = world.foreign_machine(silent=True)
    uuid = world.foreign_run(machine, 900, setup_s=10_000)
    world.start()

    async def begin_just_in_time(method, path, params):
        if uuid in params.get("filters", ""):
            world.api.update(uuid, state="Running")

    world.advance(59)
    world.api.before = begin_just_in_time
    world.advance(30)
    assert world.state_of(uuid) == "Running"


def test_a_runner_is_killed_if_its_container_is_not_wanted(world):
    machine = world.foreign_machine()
    unlocked = world.foreign_run(machine, 200, setup_s=100)
    cancelled, held = world.foreign_run(machine, 9000), world.foreign_run(machine, 9000)
    world.advance(2)
    world.api.unlock(unlocked)
    world.api.update(cancelled, state="Cancelled")
    world.api.update(held, priority=0)
    world.start()
    world.finish()
    assert world.ends(unlocked) == ["cancelled", "exited"]
    assert world.ends(cancelled) == world.ends(held) == ["cancelled"]


def test_a_runner_under_another_tokens_lock_is_left_to_finish(world):
    uuid = world.foreign_run(world.foreign_machine(), 900, token=OTHER_TOKEN)
    world.start()
    world.finish()
    assert (world.state_of(uuid), world.ends(uuid)) == ("Complete", ["exited"])


def test_what_was_done_in_our_absence_counts_for_more_than_our_records(world):
    world.start()
    first = world.add(10, vcpus=4)
    world.until(lambda: world.state_of(first) == "Complete")
    machine = world.first_machine()
    world.cloud.failure_rates["destroy"] = 1
    world.until(lambda: world.state(machine) == "shutdown")
    world.advance(1)
    world.crash()
    world.cloud.failure_rates.clear()
    second = world.foreign_run(machine, 100)
    machine.tags["IdleBehavior"] = "hold"
    world.start()
    world.advance(600)
    assert world.ends(second) == ["exited"]
    assert world.view(machine).intent is Intent.HOLD
