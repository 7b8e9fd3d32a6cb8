import asyncio
import random
from dataclasses import replace

import pytest

from dispatcher.model.container import Outcome, Result
from dispatcher.model.errors import Conflict, InvalidInput, NotFound
from dispatcher.model.submission import SubmissionLimits
from dispatcher.queue.rerun import Amendment
from test.queue.support import LOST, SUCCESS, next_attempt, run, spec, start

FAILURE = Result(Outcome.EXITED, 1)
AS_IT_WAS = Amendment()


def runnable(queue):
    return [c.spec.name for c in queue.unfinished.values() if c.runnable]


async def counts(queue, container):
    s = await queue.reader.submission(container.submission)
    return s.queued, s.running, s.succeeded, s.failed, s.cancelled


async def test_after_any_waits_for_every_end_and_needs_no_success(store, queue):
    a, _, c, report, both = await queue.submit(
        [
            spec("a"),
            spec("b", "a"),
            spec("c"),
            spec("report", after_any=("a", "b", "c")),
            spec("both", "a", after_any=("a",)),
        ]
    )
    await run(queue, a, FAILURE)
    assert queue.unfinished[report.uuid].unmet_dependencies == 1
    queue = await store.restart()
    assert runnable(queue) == ["c"]
    await queue.cancel(c.uuid, "stop")
    await queue.submit([spec("late", after_any=(a.uuid,))])
    assert runnable(queue) == ["report", "late"]
    assert (await queue.reader.get(both.uuid)).outcome == "dependency_failed"


async def test_between_copies_a_name_means_the_same_row(queue):
    once, one, two, after_one, after_three, merge = await queue.submit(
        [
            spec("a"),
            spec("a", row="1"),
            spec("a", row="2"),
            spec("b", "a", row="1"),
            spec("b", "a", row="3"),
            spec("merge", "a"),
        ]
    )
    assert after_one.spec.after == (one.uuid, once.uuid)
    assert after_three.spec.after == merge.spec.after == (once.uuid, one.uuid, two.uuid)


async def test_a_cycle_is_one_of_containers_and_not_of_names(queue):
    crossed = [spec("a", "b", row="1"), spec("b", row="1")]
    await queue.submit([*crossed, spec("a", row="2"), spec("b", "a", row="2")])
    with pytest.raises(InvalidInput, match=r"\[0\].after_any: a cycle: 'a' after 'b' after 'a'"):
        await queue.submit([spec("a", after_any=("b",), row="1"), spec("b", "a", row="1")])


async def test_max_running_gives_turns_by_priority_and_survives_a_restart(store, queue):
    specs = [spec("merge", "a"), spec("a"), spec("b"), spec("c"), spec("urgent", priority=9)]
    _, a, b, c, urgent = await queue.submit(specs, limits=SubmissionLimits(max_running=2))
    assert runnable(queue) == ["a", "urgent"]
    assert not await queue.lock(b, next_attempt(b))
    await start(queue, urgent)
    queue = await store.restart()
    await run(queue, a, LOST)
    assert runnable(queue) == ["a"]
    await queue.update(c.uuid, priority=5)
    await run(queue, a)
    assert runnable(queue) == ["c"]
    await queue.update(c.uuid, priority=0)
    assert runnable(queue) == ["merge"]


async def test_an_exit_touches_one_waiting_container(store, queue):
    first, second, *_ = await queue.submit([spec()] * 500, limits=SubmissionLimits(max_running=1))
    await run(queue, first)
    assert [(c.uuid, c.runnable) for c in store.commits[-1]] == [
        (first.uuid, False),
        (second.uuid, True),
    ]


@pytest.mark.parametrize("seed", range(3))
async def test_max_running_is_reached_and_never_passed(store, queue, seed):
    rng = random.Random(seed)
    specs = [spec(str(i), *[str(i // 2)] * (i % 3 == 1), retries=1) for i in range(30)]
    await queue.submit(specs, limits=SubmissionLimits(max_running=3))

    def step(queue, c):
        if attempt := c.open_attempt:
            result = rng.choice([SUCCESS, SUCCESS, FAILURE, LOST])
            return queue.finish(c.uuid, replace(attempt, result=result))
        return queue.cancel(c.uuid, "x") if rng.random() < 0.02 else queue.lock(c, next_attempt(c))

    while live := list(queue.unfinished.values()):
        able = sum(bool(c.open_attempt or c.ready) for c in live)
        assert sum(bool(c.open_attempt or c.runnable) for c in live) == min(3, able)
        await asyncio.gather(*(step(queue, c) for c in live if rng.random() < 0.7))
        if rng.random() < 0.1:
            queue = await store.restart()


async def test_max_failures_counts_across_a_restart_and_spares_what_has_started(store, queue):
    specs = [spec("a"), spec("", "a"), spec(), spec(retries=1), spec(), spec(), spec()]
    a, _, dropped, b, busy, waiting, _ = await queue.submit(
        specs, limits=SubmissionLimits(max_failures=2)
    )
    [other] = await queue.submit([spec()])
    await run(queue, a, FAILURE)
    await queue.cancel(dropped.uuid, "not a failure")
    await start(queue, busy)
    queue = await store.restart()
    await run(queue, b, FAILURE)
    assert await counts(queue, a) == (3, 1, 0, 1, 2)
    await run(queue, b, FAILURE)
    assert list(queue.unfinished) == [busy.uuid, other.uuid]
    assert queue.unfinished[busy.uuid].cancel_reason is None
    assert "max_failures of 2" in (await queue.reader.get(waiting.uuid)).message


async def test_a_submission_is_cancelled_in_one_commit(store, queue):
    busy, *rest = await queue.submit([spec(), spec("a"), spec("", "a"), spec(after_any=("a",))])
    outsider, follower = await queue.submit([spec(), spec("", rest[0].uuid)])
    await start(queue, busy)
    store.commits.clear()
    await queue.cancel_submission(busy.submission, "stop")
    [commit] = store.commits
    assert {c.uuid: c.outcome or c.cancel_reason for c in commit} == {
        busy.uuid: "stop",
        **{c.uuid: "cancelled" for c in rest},
        follower.uuid: "dependency_failed",
    }
    assert queue.unfinished[outsider.uuid].runnable
    with pytest.raises(NotFound):
        await queue.cancel_submission("nothing", "stop")


async def test_submissions_are_listed_newest_first(queue):
    for names in "a", "bbc", "wxyz":
        await queue.submit([spec(name) for name in names])
    page = await queue.reader.submissions(2)
    rest = await queue.reader.submissions(2, page.next)
    listed = [(s.submission.name, s.queued) for s in page.items + rest.items]
    assert (listed, rest.next) == ([("w, x, y, ...", 4), ("b, c", 3), ("a", 1)], None)


async def test_a_rerun_copies_the_failed_and_those_they_took_down(store, queue):
    specs = [spec("index"), spec("p", "index"), spec("p", "index"), spec("merge", "p")]
    index, good, bad, merge = await queue.submit(specs, limits=SubmissionLimits(max_running=2))
    await run(queue, index)
    await run(queue, bad, FAILURE)
    with pytest.raises(Conflict, match="has not ended"):
        await queue.rerun(bad.submission, amendment=AS_IT_WAS)
    await run(queue, good)

    asked = {"amendment": Amendment({"ram_bytes": 5}), "idempotency_key": "k"}
    new_bad, new_merge = await queue.rerun(bad.submission, **asked)
    assert (new_bad.rerun_of, new_merge.rerun_of) == (bad.uuid, merge.uuid)
    assert (new_bad.spec.after, new_merge.spec.after) == ((index.uuid,), (good.uuid, new_bad.uuid))
    assert (new_bad.spec.resources.ram_bytes, new_merge.spec.resources.ram_bytes) == (5, 2**20)
    queue = await store.restart()
    assert [c.uuid for c in await queue.rerun(bad.submission, **asked)] == list(queue.unfinished)
    await run(queue, new_bad)
    await run(queue, new_merge)
    assert (await queue.reader.submission(bad.submission)).rerun_as == new_bad.submission
    assert (await queue.reader.submission(new_bad.submission)).submission.limits.max_running == 2
    assert await queue.rerun(new_bad.submission, amendment=AS_IT_WAS) == []


async def test_two_reruns_at_once_make_one_copy(queue):
    [bad] = await queue.submit([spec()])
    await run(queue, bad, FAILURE)
    twice = (queue.rerun(bad.submission, amendment=AS_IT_WAS) for _ in range(2))
    [copy], refusal = await asyncio.gather(*twice, return_exceptions=True)
    assert f"already run again, as {copy.submission}" in str(refusal)
    assert list(queue.unfinished) == [copy.uuid]


async def test_a_rerun_follows_a_parent_in_another_submission_to_its_own_rerun(queue):
    [parent] = await queue.submit([spec()])
    [child] = await queue.submit([spec("", parent.uuid)])
    for _ in range(2):
        await run(queue, parent, FAILURE)
        with pytest.raises(Conflict, match=f"first rerun its submission, {parent.submission}"):
            await queue.rerun(child.submission, amendment=AS_IT_WAS)
        [parent] = await queue.rerun(parent.submission, amendment=AS_IT_WAS)
    [copy] = await queue.rerun(child.submission, amendment=AS_IT_WAS)
    assert (copy.spec.after, copy.unmet_dependencies) == ((parent.uuid,), 1)
