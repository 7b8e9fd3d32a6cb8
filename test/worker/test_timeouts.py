import pytest

from dispatcher.model.instance import Intent
from dispatcher.simulation.link import NEVER, Trip
from dispatcher.simulation.machine import Behaviour
from dispatcher.worker.node import NodeError, Phase
from test.support.world import SMALL, sleeper


@pytest.mark.parametrize("fault", [{"boot_s": NEVER}, {"silent": True}, {"has_runner": False}])
def test_vm_that_never_gets_ready_is_replaced(world, fault):
    world.new_machines_have(**fault)
    world.start()
    uuid = world.submit(1)
    machine = world.first_machine()
    world.new_machines_have()
    world.advance(299)
    assert world.state(machine) == "booting"
    assert world.view(machine).problem
    world.finish()
    assert 300 <= machine.terminated_at < 345
    assert world.ran_on(uuid) == ["vm-2"]
    assert world.outcomes(uuid) == ["exited"]


def test_idle_vm_is_destroyed_at_its_idle_time(world):
    world.start()
    machine = world.idle_machine()
    assert world.until(lambda: machine.terminated_at) == pytest.approx(60, abs=0.5)


def test_work_restarts_the_idle_time(world):
    world.start()
    machine = world.idle_machine()
    world.advance(50)
    world.submit(100)
    assert world.until(lambda: machine.terminated_at) == pytest.approx(160, abs=0.5)


@pytest.mark.parametrize("offset_s", [-0.02, -0.001, 0, 0.001, 0.02])
def test_container_arriving_at_idle_expiry_keeps_the_vm_or_goes_elsewhere(world, offset_s):
    world.cloud.terminate_s = 5
    world.start()
    world.idle_machine()
    world.advance(60 + offset_s)
    uuid = world.submit(30)
    world.finish()
    assert world.outcomes(uuid) == ["exited"]


def test_silent_vm_is_destroyed_and_its_container_retried_only_once_it_is_gone(world):
    world.cloud.terminate_s = 200
    world.start()
    uuid, machine = world.running(1000)
    machine.silent = True
    assert 110 <= world.until(lambda: world.state(machine) == "shutdown") < 160
    world.finish()
    assert world.outcomes(uuid) == ["lost", "exited"]
    assert world.runs(uuid)[1].started_at > machine.terminated_at


def test_short_silence_costs_nothing(world):
    world.start()
    uuid, machine = world.running(30)
    machine.silent = True
    world.advance(80)
    machine.silent = False
    world.finish()
    assert world.outcomes(uuid) == ["exited"]


def test_silent_vm_on_hold_is_kept(world):
    world.start()
    uuid, machine = world.running(10_000)
    world.set_intent(machine, Intent.HOLD)
    machine.silent = True
    world.advance(2000)
    assert machine.running == [uuid]


def test_when_most_vms_fall_silent_busy_ones_go_one_for_each_probe_timeout(world):
    world.start(types={"small": SMALL})
    world.submit_all([sleeper(10_000)] * 6)
    world.advance(60)
    machines = world.cloud.live
    for machine in machines:
        machine.silent = True
    world.advance(170)
    assert world.do(world.scheduler.problems)
    world.advance(150)
    ends = sorted(machine.terminated_at for machine in machines if machine.terminated_at)
    assert len(ends) == 2
    assert ends[1] - ends[0] > 119
    for machine in machines:
        machine.silent = False
    world.advance(300)
    assert sum(bool(machine.running) for machine in machines) == 4
    assert not world.do(world.scheduler.problems)


def test_destroy_is_repeated_until_the_vm_is_gone(world):
    world.start()
    machine = world.idle_machine()
    world.cloud.failure_rates["destroy"] = 1
    world.advance(200)
    assert world.state(machine) == "shutdown"
    assert 4 <= len(world.cloud.link.calls["destroy"]) <= 20
    world.cloud.failure_rates.clear()
    world.finish()


def test_destroy_that_returns_proves_nothing(world):
    world.cloud.terminate_s = NEVER
    world.start()
    machine = world.idle_machine()
    world.advance(200)
    assert world.state(machine) == "shutdown"
    world.cloud.terminate_s = 0
    world.finish(within_s=60)


def test_broken_node_finishes_its_work_and_takes_no_more(world):
    world.start()
    first, machine = world.running(100, vcpus=2)
    machine.broken = "the engine is down"
    world.until(lambda: world.view(machine).intent is Intent.DRAIN, within_s=12)
    second = world.submit(1)
    world.finish()
    assert (world.outcomes(first), world.ran_on(second)) == (["exited"], ["vm-2"])
    assert machine.terminated_at < world.runs(first)[0].ended_at + 1


def test_broken_node_on_hold_stays_held(world):
    world.start()
    machine = world.idle_machine()
    world.set_intent(machine, Intent.HOLD)
    machine.broken = "the engine is down"
    world.advance(600)
    assert world.state(machine) == "hold"


def test_stale_lock_drains_the_vm_and_spares_its_neighbour(world):
    world.start(MaxInstances=1)
    neighbour, machine = world.running(300, vcpus=2)
    machine.program = lambda job: Behaviour(1, ending=Phase.STALE)
    stale = world.submit(1)
    assert 20 <= world.until(lambda: world.view(machine).intent is Intent.DRAIN) < 45
    world.finish()
    assert world.outcomes(neighbour) == ["exited"]
    assert world.outcomes(stale) == ["lost", "exited"]
    assert world.runs(stale)[1].started_at > machine.terminated_at


def test_unkillable_process_drains_the_vm_and_is_cancelled_once_that_is_gone(world):
    world.new_machines_have(program=lambda job: Behaviour(NEVER, kill_s=NEVER))
    world.start()
    uuid, machine = world.running(1)
    world.run(world.queue.cancel(uuid, "test"))
    assert 60 <= world.until(lambda: not world.queue.unfinished) < 120
    assert machine.terminated_at
    assert len(machine.link.calls["kill"]) > 5
    assert world.container(uuid).outcome == "cancelled"


def test_first_answers_after_our_own_outage_do_not_condemn_the_other_vms(world):
    world.start(types={"small": SMALL}, MaxInstances=6)
    world.submit_all([sleeper(10_000)] * 6)
    world.advance(60)
    machines = world.cloud.live
    for machine in machines:
        machine.silent = True
    world.until(lambda: len(world.cloud.machines) == 7)
    for machine in machines:
        world.advance(12)
        machine.silent = False
    world.advance(300)
    assert sum(bool(machine.running) for machine in machines) == 5


def test_a_busy_vm_that_misses_one_boot_probe_after_a_restart_is_not_drained(world):
    world.start()
    _, machine = world.running(999)
    machine.link.plan("boot_probe", Trip(refusal=NodeError("no answer")))
    world.restart()
    world.until(lambda: world.state(machine) == "running")
    assert world.view(machine).intent == "run"
