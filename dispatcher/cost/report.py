"""Makes a report from the stored history, a page at a time and off the event loop."""

import asyncio
import itertools
import sqlite3
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

from dispatcher.config.schema import Config
from dispatcher.cost.billing import Overhead, Window
from dispatcher.cost.sizing import Advice
from dispatcher.cost.worksheet import Item, Worksheet
from dispatcher.model.errors import StorageError
from dispatcher.queue.sql.history import History

T = TypeVar("T")
_STEPS_AT_ONCE = 200


@dataclass(frozen=True, slots=True)
class Report:
    """`bill` is `containers`, which is the sum of the items, plus all the overheads."""

    window: Window
    bill: int
    containers: int
    overheads_by_date: Mapping[str, Counter[Overhead]]
    advice: list[Advice]
    pages: AsyncIterator[list[Item]]

    @property
    def overheads(self) -> Counter[Overhead]:
        return sum(self.overheads_by_date.values(), Counter())


@asynccontextmanager
async def open_report(
    history: History,
    config: Config,
    by: str,
    window: Window,
    thread: Executor,
    owner: str | None = None,
) -> AsyncIterator[Report]:
    """`thread` must have only one."""

    async def call(work: Callable[..., T], *arguments: object) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(thread, work, *arguments)
        except sqlite3.OperationalError as error:
            raise StorageError(f"cannot use the report's temporary file: {error}") from error

    async def in_pages(steps: Iterator[T]) -> AsyncIterator[list[T]]:
        while page := await call(lambda: list(itertools.islice(steps, _STEPS_AT_ONCE))):
            yield page

    sheet = await call(Worksheet, by, owner)
    try:
        span = window.since, window.until
        found = history.containers(*span) if owner is None else history.around(owner, *span)
        async for containers in found:
            await call(sheet.add_containers, containers, window)
        # Asked last, so that it covers what was deleted while we read.
        window = window._replace(deleted_until=await history.deleted_until())
        async for vms in history.instances(window.since):
            async for _ in in_pages(sheet.work_through(vms, window)):
                pass
        advice = await call(sheet.advice, config)
        pages = in_pages(sheet.items())
        yield Report(window, sheet.bill, sheet.containers, sheet.overheads, advice, pages)
    finally:
        thread.submit(sheet.close)
