"""When an attempt's checkpoint is saved, and what the queue is told of that."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import structlog

from dispatcher.config.schema import Config
from dispatcher.model.container import Attempt, Container, Outcome, Result
from dispatcher.model.files import Checkpoint, Saves
from dispatcher.scheduler.staging.saver import Saver
from dispatcher.scheduler.staging.stream import TRIES_MAX, TransferStream, unless
from dispatcher.scheduler.staging.versions import FileRecords
from dispatcher.storage.protocol import Storage, TransferFailed
from dispatcher.worker.context import Context
from dispatcher.worker.node import NodeError
from dispatcher.worker.run import Run, Stage
from dispatcher.worker.states import SHUTDOWN
from dispatcher.worker.timing import backoff_s, now

log = structlog.get_logger()

FIRST_RETRY_S = 5.0
_ENDED_IN_ORDER = (Outcome.EXITED, Outcome.TIMEOUT, Outcome.CANCELLED, Outcome.PREEMPTED)


class Checkpointing:
    """Saves at each interval while one attempt runs, and once more at its end.

    It returns before the attempt's result is stored, so no save overlaps the next attempt.
    """

    def __init__(
        self,
        storage: Storage,
        records: FileRecords,
        context: Context,
        config: Callable[[], Config],
        open_stream: Callable[[], Awaitable[TransferStream]],
        run: Run,
        container: Container,
        attempt: Attempt,
    ) -> None:
        assert container.spec.checkpoint is not None
        self._checkpoint: Checkpoint = container.spec.checkpoint
        self._records = records
        self._context = context
        self._config = config
        self._open_stream = open_stream
        self._run = run
        self._attempt = attempt
        self._saver = Saver(storage, context, container, attempt)

    async def follow(self, inherited: bool) -> Result | None:
        """The run's result, which then says whether the attempt advanced."""
        if inherited:
            # The last dispatcher may have died between a save and its note in the queue.
            with suppress(TransferFailed):
                await self._saver.look()
                await self._note(self._state.error)
        await self._save_at_intervals()
        result = await self._run.wait()
        if result is None:
            return None
        if self._is_worth_saving(result):
            await self._save_at_the_end()
        return replace(result, advanced=self._state.advanced)

    @property
    def _state(self) -> Saves:
        container = self._records.unfinished.get(self._run.container_uuid)
        attempt = container.open_attempt if container else None
        return (attempt.saves if attempt and attempt.id == self._attempt.id else None) or Saves()

    async def _save_at_intervals(self) -> None:
        run, every_s, saved = self._run, self._checkpoint.every_s, self._state.saved
        since = saved.saved_at if saved else self._attempt.started_at or self._attempt.locked_at
        due, failures = now() + min(since + every_s - self._context.clock(), every_s), 0
        while await unless(run.wait(), asyncio.sleep(max(0.0, due - now()))):
            if run.stage is Stage.OVER:
                return
            began = now()
            # After a restart, a save can be due before the node has been reached.
            if run.stage is not Stage.RUNNING or run.pulling or run.worker.answered_at is None:
                due = began + min(every_s, FIRST_RETRY_S)
            elif await self._save(interrupted_by=run.wait):
                failures += 1
                due = now() + min(every_s, backoff_s(failures, FIRST_RETRY_S, every_s))
            else:
                due, failures = began + every_s, 0

    def _is_worth_saving(self, result: Result) -> bool:
        """A result with no runtime is our own guess: the node is gone, or never ran the command."""
        if result.outcome not in _ENDED_IN_ORDER or result.node_fault or result.runtime_s is None:
            return False
        succeeded = result.outcome is Outcome.EXITED and result.exit_code == 0
        return self._checkpoint.url is not None or not succeeded

    async def _save_at_the_end(self) -> None:
        """As with outputs, a silent node is waited for until it is given up."""
        worker, tries = self._run.worker, 0
        self._run.set_activity(f"saving its checkpoint from instance {worker.record.instance_id}")
        while worker.state is not SHUTDOWN and (error := await self._save()):
            tries += worker.answers
            if tries >= TRIES_MAX or (isinstance(error, TransferFailed) and not error.transient):
                break
            worker.probe_soon()
            await asyncio.sleep(backoff_s(max(tries, 1), 0.5, 5))
        self._run.set_activity("")

    async def _save(
        self, interrupted_by: Callable[[], Awaitable[object]] | None = None
    ) -> TransferFailed | NodeError | None:
        """Returns what went wrong."""
        try:
            if interrupted_by is None:
                await self._fetch()
            elif not await unless(interrupted_by(), self._fetch()):
                return None
            await self._saver.commit()
        except (TransferFailed, NodeError) as error:
            if str(error) != self._state.error:
                log.warning("a save failed", container=self._run.container_uuid, error=str(error))
            await self._note(str(error))
            return error
        if await self._note(""):
            try:
                await self._saver.prune()
            except TransferFailed as error:
                log.warning(
                    "an older save stays", container=self._run.container_uuid, error=str(error)
                )
        return None

    async def _fetch(self) -> None:
        limit = None if self._checkpoint.url else self._config().dispatch.max_checkpoint_bytes
        stream = await self._open_stream()
        try:
            await self._saver.fetch(stream, self._state, limit)
        finally:
            stream.close()

    async def _note(self, error: str) -> bool:
        """Returns whether there was news, and the queue took it: the attempt is still open."""
        before = self._state
        state = replace(before, saved=self._saver.own_save or before.saved, error=error)
        if state == before:
            return False
        note = partial(self._records.note_saves, self._run.container_uuid, self._attempt.id, state)
        await self._context.until_stored(note)
        return self._state == state
