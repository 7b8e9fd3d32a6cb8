"""The table of claims: holds that outlast changes, and a kind of claim that the core lacks."""

import math

import pytest

from dispatcher.model.maintenance import Mode
from dispatcher.model.resources import Resources
from dispatcher.scheduler.claims import Claim, Purpose, Rank
from dispatcher.scheduler.protocols import Feature
from test.support.world import LARGE, sleeper

ONE_VM = {"types": {"large": LARGE}, "MaxInstances": 1}


def reload(world, minute):
    world.reconfigure(**ONE_VM)


def pause_and_resume(world, minute):
    for mode in (Mode.PAUSED, Mode.RUNNING):
        world.run(world.scheduling.set_mode(mode))


def change_types(world, minute):
    world.reconfigure(MaxInstances=1, types={"large": LARGE | {"Price": 0.5 + minute / 100}})


@pytest.mark.parametrize("disturb", [reload, pause_and_resume, change_types])
def test_a_large_container_gets_its_held_room_after_five_disturbed_minutes(world, disturb):
    """Small ones end one at a time and are replaced, so the VM never empties by itself."""
    world.start(**ONE_VM)
    for seconds in (25, 50, 75, 100):
        world.running(seconds)
    large, submitted_at = world.submit(10, vcpus=4), world.now
    world.submit_all([sleeper(100)] * 100)
    for minute in range(1, 8):
        world.advance(60)
        disturb(world, minute)
    [run] = world.runs(large)
    assert 300 < run.started_at - submitted_at < 300 + 101


class Reservation(Feature):
    """Keeps half of each worker free until a deadline."""

    PURPOSE = Purpose("it is reserved", Rank.STANDBY)

    def __init__(self, world, until):
        self._world, self._until = world, until
        self._claims = world.scheduling.scheduler.claims

    def before_passes(self):
        left_s = self._until - self._world.now
        workers = self._world.pool.workers() if left_s > 0 else ()
        half = Resources(200, 0, 0, 0)
        claims = (Claim(w.token, half, slots=2) for w in workers)
        self._claims.replace(self.PURPOSE, claims)
        return left_s if left_s > 0 else math.inf


def test_a_new_kind_of_claim_binds_the_passes_with_no_edit_to_them(world):
    world.start(**ONE_VM)
    machine = world.idle_machine()
    until = world.now + 1000
    world.scheduling.scheduler.features.append(Reservation(world, until))
    world.do(world.scheduling.scheduler.wake)
    world.advance(500)
    assert world.state(machine) == "idle", "a claim keeps its worker past TimeoutIdle"

    uuids = world.submit_all([sleeper(2000)] * 4)
    world.advance(100)
    assert [bool(world.runs(uuid)) for uuid in uuids] == [True, True, False, False]

    world.until(lambda: all(map(world.runs, uuids)))
    assert world.now == pytest.approx(until, abs=1), "the room is offered again when the claim goes"
    world.finish()
