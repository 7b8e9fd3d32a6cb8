from types import SimpleNamespace

import pytest

from dispatcher.api.native.maintenance import reply
from dispatcher.model.instance import Intent
from dispatcher.model.maintenance import Mode
from test.scheduler.test_warm_pools import pool, refilled, warm_up
from test.support.world import SMALL


def set_mode(world, mode, reason=""):
    world.run(world.scheduling.set_mode(mode, reason))


def state(world):
    return world.do(reply, SimpleNamespace(scheduler=world.scheduler, pool=world.pool))


@pytest.mark.parametrize("mode", [Mode.PAUSED, Mode.DRAINING])
def test_running_work_ends_and_the_rest_waits_through_a_restart(world, mode):
    world.start(types={"small": SMALL}, MaxInstances=1)
    running, _ = world.running(100)
    waiting = world.submit(1)
    set_mode(world, mode, "new disks")
    since = state(world)["since"]
    assert (state(world)["containers"], state(world)["empty"]) == (1, False)
    world.restart(down_s=5)
    later = world.submit(1)
    world.advance(1000)
    assert world.outcomes(running) == ["exited"]
    assert world.bought() == ["small"]
    for uuid in waiting, later:
        assert not world.runs(uuid)
        assert world.status(uuid) == (
            f"the dispatcher is {mode} for maintenance until the admin resumes it: new disks"
        )
    set_mode(world, mode)
    assert state(world).items() >= {"since": since, "reason": "new disks", "empty": True}.items()
    set_mode(world, Mode.RUNNING)
    world.finish()
    world.restart()
    world.running(1)


def test_a_pause_keeps_idle_vms_and_a_drain_only_held_ones(world):
    world.start(types={"small": SMALL}, TimeoutIdle="1h")
    (_, held), (_, busy), idle = world.running(200), world.running(500), world.idle_machine()
    world.set_intent(held, Intent.HOLD)
    set_mode(world, Mode.PAUSED)
    world.advance(10)
    assert world.state(idle) == "idle"
    set_mode(world, Mode.DRAINING)
    world.until(lambda: not world.view(idle), within_s=20)
    world.until(lambda: world.state(busy) == "shutdown", within_s=500)
    assert world.view(busy).history[-1].reason == "the dispatcher is draining"
    assert not state(world)["empty"]
    world.advance(20)
    assert world.cloud.live == [held]
    assert state(world).items() >= {"instances": 1, "held": 1, "empty": True}.items()


def test_a_drain_does_not_wait_for_a_boot(world):
    world.new_machines_have(boot_s=200)
    world.start()
    world.submit(1)
    world.first_machine()
    set_mode(world, Mode.DRAINING)
    world.until(lambda: not world.pool.views(), within_s=60)


def test_warm_pools_stand_down_and_come_back(world):
    warm_up(world, quick={"Image": "tool:1"})
    set_mode(world, Mode.PAUSED)
    world.advance(1000)
    assert (world.cloud.live, len(world.bought()), world.problems()) == ([], 2, "")
    assert "paused for maintenance" in pool(world).shortfall
    set_mode(world, Mode.RUNNING)
    refilled(world)
