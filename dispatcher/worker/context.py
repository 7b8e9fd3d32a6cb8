"""What every part of the pool shares."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

import structlog

from dispatcher.model.errors import StorageError
from dispatcher.model.problem import Problem, Trouble
from dispatcher.model.stats import PoolStats
from dispatcher.worker.node import Connect
from dispatcher.worker.records import Records
from dispatcher.worker.supply import trouble_of
from dispatcher.worker.tags import TagScheme
from dispatcher.worker.timing import Tasks, backoff_s

log = structlog.get_logger()
T = TypeVar("T")


@dataclass
class Context:
    records: Records
    connect: Connect
    public_key: str
    rng: random.Random
    clock: Callable[[], float]
    """The time of day, for records only: deadlines never use it."""
    require_lead: Callable[[], None] = field(default=lambda: None)
    """Raises Deposed. It is asked just before each call to a cloud."""
    price_per_hour: Callable[[], float] = field(default=lambda: 0.0)
    """Of all fleets together."""
    tag_scheme: type[TagScheme] = TagScheme
    takes_turns: bool = False
    """Another program may have led since we stored our records, and changed what they intend."""
    tasks: Tasks = field(default_factory=Tasks)
    stats: PoolStats = field(default_factory=PoolStats)
    stalled_writes: dict[object, Problem] = field(default_factory=dict)

    def random_hex(self, digits: int) -> str:
        return f"{self.rng.getrandbits(4 * digits):0{digits}x}"

    async def until_stored(self, write: Callable[[], Awaitable[T]]) -> T:
        """Repeat a write for as long as our storage refuses it."""
        failures = 0
        try:
            while True:
                try:
                    return await write()
                except StorageError as error:
                    if not self.stalled_writes:
                        log.error("cannot store; will keep trying", error=str(error))
                    trouble = trouble_of(error, Trouble.STORAGE_FAILED)
                    self.stalled_writes[write] = Problem(trouble, str(error))
                    failures += 1
                    await asyncio.sleep(backoff_s(failures, 0.1, 5))
        finally:
            self.stalled_writes.pop(write, None)
