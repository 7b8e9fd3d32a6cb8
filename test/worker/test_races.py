"""Answers from the cloud and the nodes come late, out of order, or never."""

from itertools import pairwise

import pytest

from dispatcher.model.instance import Intent
from dispatcher.simulation.link import NEVER, Trip


def test_vm_listed_before_its_create_returns_is_one_worker(world):
    world.cloud.link.plan("create", Trip(back_s=50))
    world.start()
    uuid = world.submit(100)
    machine = world.first_machine()
    world.until(lambda: world.view(machine), within_s=45)
    assert world.view(machine).history[0].state == "booting"
    world.advance(50)
    assert len(world.do(world.pool.views)) == 1
    world.finish()
    assert world.ran_on(uuid) == list(world.cloud.machines) == ["vm-1"]


def test_vm_created_during_a_slow_listing_survives_it(world):
    world.start()
    world.new_machines_have(boot_s=40)
    world.advance(1)
    world.cloud.link.plan("instances", Trip(back_s=15))
    listings = len(world.cloud.link.calls["instances"])
    world.until(lambda: len(world.cloud.link.calls["instances"]) > listings)
    uuid = world.submit(100)
    world.finish()
    assert world.ran_on(uuid) == list(world.cloud.machines) == ["vm-1"]


def test_old_listing_does_not_bring_back_a_vm_that_is_gone(world):
    world.start()
    machine = world.idle_machine()
    world.cloud.link.plan("instances", Trip(back_s=20))
    listings = len(world.cloud.link.calls["instances"])
    world.until(lambda: len(world.cloud.link.calls["instances"]) > listings)
    world.advance(0.1)
    world.run(world.pool.kill(machine.id, "test"))
    states = set()
    world.pool.watch(lambda view, gone: states.add(view.state))
    world.advance(120)
    assert states <= {"shutdown"}
    assert world.view(machine) is None


def test_probe_that_left_before_a_start_does_not_end_that_container(world):
    world.start()
    machine = world.idle_machine()
    world.await_call(machine, "report", Trip(back_s=5))
    uuid = world.submit(100)
    world.finish()
    assert world.outcomes(uuid) == ["exited"]
    assert len(world.runs(uuid)) == 1


def test_probe_that_left_before_an_exit_does_not_bring_the_container_back(world):
    world.start()
    uuid, machine = world.running(1000)
    world.await_call(machine, "report", Trip(back_s=5))
    world.run(world.queue.cancel(uuid, "test"))
    world.until(lambda: world.state(machine) == "idle", within_s=2)
    moves = world.view(machine).history
    world.advance(20)
    assert world.view(machine).history == moves


def test_start_whose_reply_is_lost_is_found_running(world):
    world.start(ProbeInterval="60s")
    machine = world.idle_machine()
    machine.link.plan("start", Trip(back_s=NEVER))
    uuid = world.submit(100)
    world.finish()
    assert world.ran_on(uuid) == [machine.id]
    assert world.outcomes(uuid) == ["exited"]


def test_probe_cannot_remove_a_container_that_is_still_starting(world):
    world.start(ProbeInterval="1s")
    machine = world.idle_machine()
    machine.link.plan("start", Trip(there_s=8))
    uuid = world.submit(100)
    world.advance(7)
    assert world.view(machine).containers == (uuid,)
    world.finish()
    assert len(machine.link.calls["start"]) == 2
    assert world.outcomes(uuid) == ["exited"]


def test_late_start_reply_does_not_revive_a_finished_container(world):
    world.start()
    machine = world.idle_machine()
    machine.link.plan("start", Trip(back_s=8))
    uuid = world.submit(1)
    world.until(lambda: not world.queue.unfinished, within_s=2)
    world.advance(10)
    assert world.view(machine).containers == ()
    assert world.state(machine) == "idle"
    assert world.outcomes(uuid) == ["exited"]


def test_one_probe_begins_after_the_boot_deadline(world):
    # Each probe takes 9 s to fail, so the deadline passes during one. The next would pass.
    def prepare(machine):
        machine.boot_s = 5
        machine.link.plan("boot_probe", Trip(back_s=9))

    world.cloud.prepare = prepare
    world.start(TimeoutBooting="4s")
    uuid = world.submit(1)
    world.finish()
    assert world.ran_on(uuid) == ["vm-1"]


def test_one_probe_begins_after_the_probe_deadline(world):
    world.start(ProbeInterval="1s", TimeoutProbe="5s")
    uuid, machine = world.running(100)
    machine.link.plan("report", Trip(back_s=NEVER))
    world.finish()
    assert world.outcomes(uuid) == ["exited"]


def test_a_vm_has_one_probe_at_a_time(world):
    world.start(ProbeInterval="1s")
    _, machine = world.running(1000)
    earlier = len(machine.link.calls["report"])
    machine.link.plan("report", *[Trip(back_s=8)] * 5)
    world.advance(40)
    gaps = [b - a for a, b in pairwise(machine.link.calls["report"][earlier:])]
    assert len(gaps) >= 3
    assert min(gaps) >= 8 - 1e-6


def test_probes_are_jittered(world):
    world.start()
    _, machine = world.running(1000)
    machine.link.latency_s = (0, 0)
    world.advance(200)
    gaps = [b - a for a, b in pairwise(machine.link.calls["report"][2:])]
    assert {round(gap, 3) for gap in gaps} == {9.5, 9.75, 10}
    assert all(gap == pytest.approx(10, rel=0.11) for gap in gaps)


def test_connection_that_completes_after_its_worker_is_gone_is_dropped(world):
    world.cloud.prepare = lambda machine: machine.link.plan("connect", Trip(back_s=9))
    world.start(SyncInterval="1s")
    uuid = world.submit(1)
    machine = world.first_machine()
    world.until(lambda: machine.link.calls["connect"])
    world.advance(0.1)
    world.run(world.pool.kill(machine.id, "test"))
    world.until(lambda: world.view(machine) is None, within_s=8)
    world.finish()
    assert world.ran_on(uuid) == ["vm-2"]
    assert not machine.exit_listeners
    assert world.run(world.records.live()) == []


def test_outdated_tag_does_not_undo_a_hold(world):
    world.start(SyncInterval="5s")
    machine = world.idle_machine()
    world.cloud.link.plan("set_tags", Trip(there_s=40))
    world.set_intent(machine, Intent.HOLD)
    world.advance(30)
    assert machine.tags["IdleBehavior"] == "run"
    assert world.view(machine).intent is Intent.HOLD
    world.advance(300)
    assert (world.state(machine), machine.tags["IdleBehavior"]) == ("hold", "hold")
