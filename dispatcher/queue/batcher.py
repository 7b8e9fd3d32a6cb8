"""Gathers the writes that arrive during one commit into the next."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, TypeVar

from dispatcher.model.errors import StorageError

Write = TypeVar("Write")


class Batcher(Generic[Write]):
    """Group commit: one commit runs at a time, and the writes that arrive meanwhile form the next.

    `commit` returns one answer for each write; an exception among them refuses only that one. It
    runs in a task of its own, so a caller that is cancelled loses the answer but not the write.
    """

    def __init__(self, commit: Callable[[Sequence[Write]], Awaitable[Sequence[object]]]) -> None:
        self._commit = commit
        self._waiting: list[tuple[Write, asyncio.Future[Any]]] = []
        self._task: asyncio.Task[None] | None = None
        self._closed = False

    def enqueue(self, write: Write) -> asyncio.Future[Any]:
        if self._closed:
            raise StorageError("the queue is closed")
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._waiting.append((write, future))
        if self._task is None or self._task.done():
            self._task = loop.create_task(self._drain(), name="queue writes")
        return future

    async def close(self) -> None:
        """Refuse new writes, and wait for those that were accepted."""
        self._closed = True
        if self._task:
            await asyncio.wait([self._task])

    async def _drain(self) -> None:
        while self._waiting:
            # An exit leads to its result, and a turn later to the next lock: one commit for both.
            await asyncio.sleep(0)
            batch, self._waiting = self._waiting, []
            try:
                answers = await self._commit([write for write, _ in batch])
            except Exception as error:
                answers = [error] * len(batch)
            for (_, future), answer in zip(batch, answers, strict=True):
                if future.cancelled():
                    continue
                if isinstance(answer, Exception):
                    future.set_exception(answer)
                else:
                    future.set_result(answer)
