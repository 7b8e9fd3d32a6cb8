"""The queue is put back to an earlier moment, while the cloud and its nodes have moved on."""

import pytest

from dispatcher.model.container import Stream
from dispatcher.queue.sql import offline
from dispatcher.simulation.machine import Behaviour
from test.scheduler.test_reconciliation import TWO_CLOUDS, check
from test.support.world import LARGE, sleeper


def back_up(world):
    def read(connection):
        return {
            table: list(offline.read_table(connection, table))
            for table in offline.tables(connection)
        }

    return world.run(world._database.transact(read))


def restore(world, backup, down_s=0):
    world.crash()
    world.advance(down_s)
    world.run(world._database.transact(lambda connection: offline.fill(connection, backup.items())))
    world.run(world._database.transact(offline.mark_restored))
    world.start()


@pytest.mark.parametrize("down_s", [1, 500])
def test_what_was_queued_and_has_since_started_is_adopted_with_its_result(world, down_s):
    world.new_machines_have(program=lambda job: Behaviour(100, exit_code=7, stdout=b"out"))
    world.start(types={"large": LARGE})
    uuids = world.submit_all([sleeper(100)] * 6)
    backup = back_up(world)
    world.advance(20)
    restore(world, backup, down_s)
    world.finish()
    for uuid in uuids:
        [run], container = world.runs(uuid), world.container(uuid)
        assert (container.exit_code, [a.id for a in container.attempts]) == (
            7,
            [run.job.attempt_id],
        )
        assert world.run(world.logs.read(run.job.attempt_id, Stream.STDOUT, 0)) == b"out"


def test_an_adopted_container_takes_only_its_own_room_and_can_be_cancelled(world):
    world.start(types={"large": LARGE}, MaxInstances=1)
    uuid = world.submit(10_000)
    backup = back_up(world)
    world.advance(20)
    restore(world, backup)
    world.running(10)
    assert world.container(uuid).state == "Running"
    world.run(world.queue.cancel(uuid, "test"))
    world.finish()
    assert world.outcomes(uuid) == ["cancelled"]


@pytest.mark.parametrize("slow_s", [0, 50])
def test_a_later_attempt_supersedes_the_stored_one_whatever_the_limits(world, slow_s):
    world.start(attempts=1)
    uuid, first = world.running(1000, retries=1)
    first.program = lambda job: Behaviour(1000)
    backup = back_up(world)
    world.do(first.preempt, 0)
    world.until(lambda: len(world.runs(uuid)) == 2)
    second = world.cloud.machines[world.ran_on(uuid)[1]]
    second.silent = True
    restore(world, backup)
    world.advance(slow_s)
    second.silent = False
    world.finish()
    assert (world.outcomes(uuid), len(world.runs(uuid))) == (["lost", "exited"], 2)


def test_nothing_starts_until_every_vm_is_probed_even_across_a_restart(world):
    world.start()
    idle = world.idle_machine()
    uuid = world.submit(1000, vcpus=2)
    backup = back_up(world)
    world.until(lambda: world.runs(uuid))
    busy = world.cloud.machines[world.ran_on(uuid)[0]]
    busy.silent = True
    restore(world, backup)
    new = world.submit(1)
    world.advance(20)
    world.restart()
    world.advance(20)
    assert (world.state(idle), world.runs(new)) == ("idle", [])
    assert world.status(new).endswith(f"probed or gone: waiting for instance {busy.id}")
    busy.silent = False
    world.finish()
    assert (len(world.runs(uuid)), world.outcomes(new)) == (1, ["exited"])
    assert world.queue.restoration == "surveyed"


def test_a_vm_that_never_answers_holds_starts_back_until_it_is_gone(world):
    world.start()
    uuid = world.submit(1000)
    backup = back_up(world)
    world.until(lambda: world.runs(uuid))
    machine = world.first_machine()
    machine.silent = True
    restore(world, backup)
    world.finish()
    assert world.runs(uuid)[1].started_at >= machine.terminated_at


def test_a_cloud_that_cannot_be_listed_holds_back_the_others_too(world):
    far = world.add_cloud("far")
    world.start(**TWO_CLOUDS)
    far.failure_rates["instances"] = 1
    restore(world, back_up(world))
    uuid = world.submit(1)
    world.advance(100)
    assert world.status(uuid).endswith("a listing of cloud far")
    assert not world.cloud.machines
    far.failure_rates.clear()
    world.finish()


def test_a_container_that_the_backup_lacks_is_left_to_finish_and_reported(world):
    world.new_machines_have(program=lambda job: Behaviour(500, stdout=b"out"))
    world.start()
    backup = back_up(world)
    uuid, machine = world.running(500)
    restore(world, backup)
    world.advance(10)
    world.restart()
    world.advance(10)
    assert check(world, fix=True) == [("attempt_unknown", machine.id)]
    world.finish()
    [run] = world.runs(uuid)
    assert run.outcome == "exited"
    assert world.run(world.logs.read(run.job.attempt_id, Stream.STDOUT, 0)) == b"out"


@pytest.mark.parametrize("steps", range(0, 45, 3))
def test_a_crash_at_any_step_of_the_recovery_repeats_nothing(world, steps):
    world.start()
    uuid = world.submit(100)
    backup = back_up(world)
    world.advance(20)
    restore(world, backup)
    countdown = iter(range(steps, -1, -1))
    world.until(lambda: not next(countdown))
    world.restart()
    world.finish()
    assert (world.outcomes(uuid), len(world.runs(uuid))) == (["exited"], 1)


def test_a_vm_that_the_first_listing_omits_is_waited_for(world):
    world.new_machines_have(listing_lag_s=55)
    world.start(Driver="ec2")
    uuid = world.submit(1000)
    backup = back_up(world)
    world.until(lambda: world.runs(uuid))
    restore(world, backup)
    world.advance(1)
    assert "a later listing of cloud" in world.status(uuid)
    world.finish()
    assert (world.outcomes(uuid), len(world.runs(uuid))) == (["exited"], 1)
