"""Reuse in the scheduler, on the virtual clock."""

import asyncio
from dataclasses import fields, replace

import pytest

from dispatcher.model.container import Hook, Hooks, Spec, Step
from dispatcher.model.maintenance import Mode
from dispatcher.model.submission import SubmissionLimits
from dispatcher.queue import reuse
from dispatcher.scheduler.forecast import Forecast
from dispatcher.scheduler.reuse.feature import BATCH
from dispatcher.simulation.machine import Behaviour
from dispatcher.worker.node import NodeError
from test.support.world import GIB, LARGE, World, sleeper

SPEC = sleeper(5, reuse=True)


@pytest.fixture
def world():
    with World() as world:
        world.start(
            types={"large": LARGE, "gpu": LARGE | {"GPU": {"Stack": "cuda", "DeviceCount": 1}}}
        )
        yield world


def run(world, *specs):
    uuids = world.submit_all(specs)
    world.finish()
    return list(map(world.container, uuids))


def test_it_ends_as_a_success_with_no_attempt_and_no_vm(world):
    [first] = run(world, sleeper(5))
    world.restart()
    [second], [third] = run(world, SPEC), run(world, SPEC)
    assert second.succeeded and not second.attempts and len(world.bought()) == 1
    assert second.original.uuid == third.original.uuid == first.uuid


def test_without_reuse_it_runs_again(world):
    run(world, SPEC)
    assert run(world, sleeper(5))[0].attempts


@pytest.mark.parametrize(
    "change",
    [
        {"vcpus": 2, "ram": 2 * GIB, "priority": 7, "name": "other", "row": "n=2"},
        {"timeout_s": 60.0, "retries": 2, "labels": {"a": "b"}, "max_attempts": 3},
    ],
)
def test_what_does_not_count(world, change):
    run(world, SPEC)
    assert run(world, sleeper(5, reuse=True, **change))[0].original


@pytest.mark.parametrize(
    "change, words",
    [
        ({"gpus": 1}, "gpus"),
        ({"hooks": Hooks(after_start=(Hook(("true",)),))}, "hooks"),
        ({"network": "none"}, "network"),
        ({"ulimits": {"nofile": (9, 9)}}, "ulimits"),
    ],
)
def test_what_counts(world, change, words):
    [first] = run(world, SPEC)
    [second] = run(world, sleeper(5, reuse=True, **change))
    assert second.attempts and second.not_reused == f"it differs from {first.uuid} in {words}"


def test_secrets_count_by_their_names_in_any_order(world):
    [container] = run(world, SPEC)

    def term(*names):
        return reuse.term(replace(container, spec=replace(SPEC, secrets=names)), ())

    assert term("A", "B") == term("B", "A") != term("A")


def test_each_ignored_field_exists():
    assert {field.name for field in fields(Spec)} >= reuse.IGNORED


@pytest.mark.parametrize("kind", [{"stdin": True}, {"inactivity_s": 0.0}])
def test_stdin_and_sandboxes_are_never_reused(world, kind):
    for _ in range(2):
        [container] = run(world, replace(SPEC, **kind))
    assert container.succeeded and container.attempts and "never reused" in container.not_reused


def test_a_failure_is_not_reused(world):
    world.new_machines_have(program=lambda job: Behaviour(5, exit_code=1))
    assert run(world, SPEC)[0].exit_code == 1
    uuid, _ = world.running(5, reuse=True)
    world.run(world.queue.cancel(uuid, "no"))
    world.finish()
    assert run(world, SPEC)[0].attempts


@pytest.mark.parametrize("field", ["after", "after_any"])
def test_a_parent_that_ran_again_makes_its_child_run(world, field):
    child = replace(SPEC, **{field: ("parent",)})

    def parent(seconds):
        return sleeper(seconds, name="parent", reuse=True)

    run(world, parent(1), child)
    assert all(container.original for container in run(world, parent(1), child))
    assert "ran again" in run(world, parent(2), child)[1].not_reused
    # Here the parent is reused, but from a run that the child has not followed.
    run(world, parent(3))
    reused, again = run(world, parent(3), child)
    assert reused.original and "ran again" in again.not_reused


def test_an_earlier_submissions_parent_has_not_run_again(world):
    [parent] = run(world, sleeper(1))
    child = replace(SPEC, after=(parent.uuid,))
    run(world, child)
    assert run(world, child)[0].original


def test_reused_containers_hand_their_turns_on(world):
    run(world, SPEC)
    specs = [SPEC, sleeper(6, reuse=True), SPEC, SPEC, sleeper(7, reuse=True)]
    made = world.run(world.queue.submit(specs, limits=SubmissionLimits(max_running=1)))
    world.finish()
    ended = [world.container(container.uuid) for container in made]
    assert [bool(container.original) for container in ended] == [True, False, True, True, False]
    assert ended[1].finished_at <= ended[4].attempts[0].locked_at


def test_nothing_is_decided_during_a_pause(world):
    run(world, SPEC)
    world.run(world.scheduling.set_mode(Mode.PAUSED))
    [uuid] = world.submit_all([SPEC])
    world.advance(60)
    assert world.container(uuid).awaits_reuse
    world.run(world.scheduling.set_mode(Mode.RUNNING))
    world.finish()
    assert world.container(uuid).original


@pytest.fixture
def slow(world):
    """One success, and each check takes ten seconds."""
    run(world, SPEC)
    find = world.queue.successes.find

    async def slowly(terms):
        await asyncio.sleep(10)
        return await find(terms)

    world.queue.successes.find = slowly
    return world


def test_a_restart_in_the_middle_of_a_check_buys_nothing(slow):
    slow.thorough = False
    uuids = slow.submit_all([SPEC] * (BATCH + 1))
    slow.advance(15)
    assert list(slow.queue.unfinished) == uuids[-1:] and "reused" in slow.status(uuids[-1])
    slow.restart()
    slow.finish()
    assert slow.container(uuids[-1]).original and len(slow.bought()) == 1


def test_a_change_during_the_check_is_not_overlooked(slow):
    cancelled, changed, held = slow.submit_all([SPEC] * 3)
    slow.advance(5)
    slow.run(slow.queue.cancel(cancelled, "no"))
    slow.run(slow.queue.update(changed, gpus=1))
    slow.run(slow.queue.update(held, priority=0))
    slow.until(lambda: list(slow.queue.unfinished) == [held])
    assert slow.container(cancelled).outcome == "cancelled"
    assert "gpus" in slow.container(changed).not_reused
    slow.run(slow.queue.update(held, priority=1))
    slow.finish()
    assert slow.container(held).original


def test_a_reused_container_teaches_its_originals_runtime_once(world, monkeypatch):
    history = [run(world, SPEC)[0] for _ in range(3)]
    for known in history, history[1:]:
        forecast, learnt = Forecast(), []
        monkeypatch.setattr(forecast._runtimes, "learn", lambda _, s, to=learnt: to.append(s))
        forecast.recall(known)
        assert learnt == [pytest.approx(5, abs=1)]


class TestTags:
    TAG = "images.example.org/tool:1"
    SPEC = replace(SPEC, steps=(Step(("sleep", "5"), image=TAG),))

    @pytest.fixture
    def machine(self, world):
        """A ready node that has another image under the tag, as no attempt has seen."""
        run(world, self.SPEC)
        _, machine = world.running(600)
        machine.images[self.TAG] = "sha256:" + "b" * 64
        return machine

    def verdict(self, world):
        [uuid] = world.submit_all([self.SPEC])
        world.until(lambda: uuid not in world.queue.unfinished)
        return world.container(uuid)

    def test_a_ready_node_with_another_image_makes_it_run(self, world, machine):
        assert f"instance {machine.id} has another image" in self.verdict(world).not_reused

    def test_an_answer_is_not_kept_for_a_later_submission(self, world, machine):
        other = machine.images.pop(self.TAG)
        assert self.verdict(world).original.on_trust == (f"the tag {self.TAG}",)
        machine.images[self.TAG] = other
        assert self.verdict(world).attempts

    def test_a_node_that_cannot_say_makes_it_run(self, world, machine):
        async def fail(image):
            raise NodeError("podman does not work")

        [worker] = world.pool.workers()
        worker.node.find_image = fail
        assert "could not say" in self.verdict(world).not_reused
