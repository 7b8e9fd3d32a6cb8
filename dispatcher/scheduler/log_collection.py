"""Bringing an attempt's logs from its node to the store, within `Dispatch.MaxLogSize`."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from crunch_run import log_cap
from dispatcher.model.container import Result, Stream
from dispatcher.storage.logs import Logs
from dispatcher.worker.context import Context
from dispatcher.worker.node import NodeError
from dispatcher.worker.run import Run
from dispatcher.worker.states import SHUTDOWN
from dispatcher.worker.timing import backoff_s, now


async def collect_logs(run: Run, result: Result, logs: Logs, context: Context) -> Result:
    """Store the logs. The result that comes back gives their sizes as stored."""
    if not result.stdout_bytes and not result.stderr_bytes:
        return result
    sizes = dict.fromkeys(Stream, 0)
    notes = dict.fromkeys([result.message] if result.message else [])
    for stream in Stream:
        if size := result.log_bytes(stream):
            fetch = _Fetch(run, stream, size, run.worker.max_log_bytes)
            sizes[stream] = await context.until_stored(partial(fetch.store, logs))
            if fetch.problem:
                notes[fetch.problem] = None
    return replace(
        result,
        stdout_bytes=sizes[Stream.STDOUT],
        stderr_bytes=sizes[Stream.STDERR],
        message="; ".join(notes),
    )


async def read_live(run: Run, stream: Stream, offset: int, cap: int) -> bytes:
    """Only the head, so a follower sees no byte that a cut could take back."""
    room = log_cap.head_bytes(cap) - offset
    return (await run.read_log(stream, offset))[:room] if room > 0 else b""


class _Fetch:
    def __init__(self, run: Run, stream: Stream, size: int, cap: int) -> None:
        self._run = run
        self._stream = stream
        self._size = size
        self._cap = cap
        self.problem: str | None = None

    async def store(self, logs: Logs) -> int:
        self.problem = None
        # A node that is gone has nothing left to send, so there is no room to wait for.
        expected = 0 if self._run.worker.state is SHUTDOWN else min(self._size, self._cap)
        return await logs.store(self._run.attempt_id, self._stream, self._chunks(), expected)

    async def _chunks(self) -> AsyncIterator[bytes]:
        """A node cuts its own logs, unless it lies or the cap has been lowered since its start."""
        head = self._size if self._size <= self._cap else log_cap.head_bytes(self._cap)
        async for chunk in self._range(0, head):
            yield chunk
        if head < self._size and not self.problem:
            tail_at = self._size - log_cap.end_bytes(self._cap) + log_cap.MARK_BYTES_MAX
            yield log_cap.mark(tail_at - head)
            async for chunk in self._range(tail_at, self._size):
                yield chunk

    async def _range(self, offset: int, end: int) -> AsyncIterator[bytes]:
        """As much as can be had. A silent node is waited for until it is given up."""
        worker, stream = self._run.worker, self._stream
        failures, progress_at = 0, now()
        while offset < end:
            try:
                chunk = await self._run.read_log(stream, offset)
            except NodeError as error:
                failures += 1
                settings = worker.settings
                await asyncio.sleep(backoff_s(failures, 0.05, min(5, settings.probe_interval_s)))
                overdue = worker.answers and now() - progress_at >= settings.timeout_probe_s
                if worker.state is SHUTDOWN or overdue:
                    self.problem = f"its {stream} could not be fetched past byte {offset}: {error}"
                    return
                if not worker.answers:
                    progress_at = now()
                continue
            if not chunk:
                return
            yield chunk[: end - offset]
            offset += len(chunk)
            failures, progress_at = 0, now()
