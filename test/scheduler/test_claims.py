"""The table of claims: holds that outlast changes, and a kind of claim that the core lacks."""

import math

import pytest

from dispatcher.model.errors import Conflict
from dispatcher.model.maintenance import Mode
from dispatcher.model.resources import Resources
from dispatcher.scheduler.claims import Claim, Purpose, Rank
from dispatcher.scheduler.protocols import Feature
from test.scheduler.test_resizes import resize
from test.support.world import LARGE, sleeper

ONE_VM = {"types": {"large": LARGE}, "MaxInstances": 1}
RARE_PROBES = {"ProbeInterval": "1h", "SyncInterval": "1h", "TimeoutProbe": "3h"}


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

    PURPOSE = Purpose("it is reserved", Rank.SET_ASIDE)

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


@pytest.mark.parametrize("rank", [Rank.SET_ASIDE, Rank.PROMISED])
@pytest.mark.parametrize("limit", [{"MaxInstances": 1}, {"dispatch": {"MaxPricePerHour": 0.6}}])
def test_a_claimed_worker_neither_makes_way_nor_idles_out(world, rank, limit):
    world.start(types={"large": LARGE}, **RARE_PROBES, **limit)
    machine, claims = world.idle_machine(), world.scheduling.scheduler.claims
    purpose, [worker] = Purpose("it is reserved", rank), world.pool.workers()
    world.do(claims.replace, purpose, [Claim(worker.token, Resources(200), slots=2)])
    large = world.submit(10, vcpus=4)
    world.advance(2 * 86400)
    assert world.state(machine) == "idle" and not world.runs(large)
    world.do(claims.replace, purpose, [])
    world.finish()


def test_no_worker_of_another_type_is_emptied_while_one_that_suits_ends_first(world):
    middle = {"VCPUs": 3, "RAM": "12GiB", "Price": 0.3}
    world.start(types={"middle": middle, "large": LARGE}, MaxInstances=2, **RARE_PROBES)
    world.running(3000, vcpus=4)
    world.running(9000)
    world.submit(900, vcpus=4)
    small = world.submit_all([sleeper(100)] * 50)
    world.until(lambda: all(map(world.runs, small)), within_s=2600)


def test_room_that_is_held_does_not_stop_a_resize_during_a_pause(world):
    world.start(**ONE_VM)
    growing, _ = world.running(9000)
    world.running(9000, vcpus=2)
    world.submit(10, vcpus=3)
    world.advance(400)
    with pytest.raises(Conflict, match="kept for a container that has waited"):
        resize(world, growing, vcpus=2)
    world.run(world.scheduling.set_mode(Mode.PAUSED))
    resize(world, growing, vcpus=2)
    assert world.container(growing).spec.resources.centi_cpus == 200
