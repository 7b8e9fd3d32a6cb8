"""When to try a transfer again, and what its failure means for the attempt."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from typing import Any

from dispatcher.model.container import Container, Outcome, Result
from dispatcher.scheduler.staging.inputs import Delivery
from dispatcher.scheduler.staging.means import Means
from dispatcher.scheduler.staging.outputs import Harvest
from dispatcher.scheduler.staging.talk import NodeUnfit, NoRoom, Talk
from dispatcher.storage.errors import TransferFailed
from dispatcher.worker.node import NodeError
from dispatcher.worker.run import Run
from dispatcher.worker.states import SHUTDOWN
from dispatcher.worker.timing import backoff_s

TRIES_MAX = 4
OUTAGE_S = 900.0
"""An output that is given up is lost with its node, so a store that is down is waited for."""
PROBLEMS_SHOWN = 10
RAN_TO_AN_END = (Outcome.EXITED, Outcome.TIMEOUT, Outcome.OOM)


class Stager:
    def __init__(self, means: Means) -> None:
        self.means = means

    async def start_with_inputs(
        self, run: Run, container: Container, start: Callable[[], Awaitable[None]]
    ) -> None:
        """Until `start`, the node has no attempt: whatever ends the run now costs it nothing."""
        talks: list[Talk] = []
        try:
            if await _unless(run.wait(), self._deliver(run, container, talks)):
                run.activity = ""
                await start()
        finally:
            run.activity = ""
            for talk in talks:
                talk.close()

    async def with_outputs(self, run: Run, container: Container, result: Result) -> Result:
        """Publish the outputs of a final attempt, and say how that leaves its result."""
        if not (result.outcome in RAN_TO_AN_END or result.inactive) or result.node_fault:
            return result
        harvest = Harvest(self.means, run.attempt_id, container.spec, container.owner)
        try:
            if not await _unless(run.unwanted.wait(), self._fetch(run, harvest)):
                return _noting(result, Outcome.CANCELLED, ["its outputs were not collected"])
            collected = await harvest.publish()
        except NodeError as error:
            note = f"its outputs could not be fetched: {error}"
            if run.worker.state is SHUTDOWN and run.worker.was_preempted:
                return _noting(result, Outcome.PREEMPTED, [note])
            run.worker.fault(note)
            return replace(_noting(result, Outcome.LOST, [note]), node_fault=True)
        finally:
            run.activity = ""
            await harvest.discard_drafts()
        succeeded = result.outcome is Outcome.EXITED and result.exit_code == 0
        outcome = Outcome.STAGING_FAILED if succeeded and harvest.problems else result.outcome
        result = _noting(result, outcome, harvest.problems + harvest.notes)
        return replace(result, collected=collected)

    async def discard_drafts(self, run: Run, container: Container) -> None:
        harvest = Harvest(self.means, run.attempt_id, container.spec, container.owner)
        await harvest.discard_older_drafts()

    async def _open(self, run: Run, role: str) -> Talk:
        return Talk(await run.worker.node.open_stream(role), self.means.patience_s)

    async def _deliver(self, run: Run, container: Container, talks: list[Talk]) -> None:
        """Ends the run if it fails. The stream must outlast the start, so it is left in `talks`."""
        worker = run.worker

        def tell(step: str) -> None:
            run.activity = f"{step} on instance {worker.record.instance_id}"

        for tries in range(1, TRIES_MAX + 1):
            tell("waiting for its turn to stage inputs")
            try:
                talks.append(await self._open(run, "stage"))
                await Delivery(self.means, talks[0], container).deliver(run.attempt_id, tell)
                return
            except TransferFailed as error:
                if not error.transient or tries == TRIES_MAX:
                    unfit = isinstance(error, NodeUnfit)
                    if unfit:
                        worker.suspect(error.message)
                    return run.end(Result(Outcome.STAGING_FAILED, None, error.message, unfit))
            except NodeError as error:
                message = f"its inputs could not be sent: {error}"
                if worker.prober.failures:
                    return run.end(None)
                if tries == TRIES_MAX:
                    worker.fault(message)
                    return run.end(Result(Outcome.LOST, message=message, node_fault=True))
                worker.probe_soon()
            if talks:
                talks.pop().close()
            await asyncio.sleep(backoff_s(tries, 0.5, 5))

    async def _fetch(self, run: Run, harvest: Harvest) -> None:
        """A silent node is waited for until it is given up, and a full disk until it has room."""
        worker, total = run.worker, len(harvest.pending)
        instance = f"instance {worker.record.instance_id}"
        clock = asyncio.get_running_loop().time
        tries = waits = 0
        down_since: float | None = None
        while harvest.pending:
            talk = None
            try:
                talk = await self._open(run, "collect")
                while harvest.pending:
                    number = total - len(harvest.pending) + 1
                    if not waits:
                        run.activity = f"staging output {number} of {total} from {instance}"
                    await harvest.fetch_next(talk)
                    tries, waits, down_since = 0, 0, None
            except NoRoom as error:
                waits += 1
                run.activity = f"waiting for room to store {error.message}"
            except (NodeError, NodeUnfit) as error:
                tries += worker.answers
                if worker.state is SHUTDOWN or tries >= TRIES_MAX:
                    raise NodeError(str(error)) from None
                worker.probe_soon()
            except TransferFailed as error:
                if error.transient and down_since is None:
                    down_since = clock()
                if not error.transient or clock() - (down_since or 0) >= OUTAGE_S:
                    harvest.give_up_next(error)
                    tries = waits = 0
                    continue
                waits += 1
                run.activity = f"waiting to try again to store {error.message}"
            finally:
                if talk:
                    talk.close()
            if harvest.pending:
                await asyncio.sleep(backoff_s(tries + waits, 0.5, 30))


async def _unless(interruption: Coroutine[Any, Any, object], work: Awaitable[None]) -> bool:
    """Whether the work came to its end."""
    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(interruption)
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.wait([working, watching])
    if working.cancelled():
        return False
    working.result()
    return True


def _noting(result: Result, outcome: Outcome, notes: list[str]) -> Result:
    if len(notes) > PROBLEMS_SHOWN:
        notes = [*notes[:PROBLEMS_SHOWN], f"and {len(notes) - PROBLEMS_SHOWN:,} more outputs"]
    message = "; ".join(filter(None, [result.message, *notes]))
    return replace(result, outcome=outcome, message=message)
