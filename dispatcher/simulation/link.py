"""The way to a modelled cloud or machine, on which requests and replies are late or lost."""

import asyncio
import math
import random
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from dispatcher.model.errors import DispatchError

T = TypeVar("T")
U = TypeVar("U")

NEVER = math.inf


@dataclass(frozen=True, slots=True)
class Trip:
    """The fate of one call."""

    there_s: float = 0.0
    back_s: float = 0.0
    refusal: DispatchError | None = None
    """Is the reply, and the request is not carried out."""


class Link:
    """Carries each call there and back, with a delay each way that is random unless it is planned.

    Requests may overtake each other, and a lost message is one whose delay never ends.
    """

    def __init__(self, rng: random.Random) -> None:
        self.latency_s = (0.001, 0.005)
        """The range for each direction."""
        self.fault_rate = 0.0
        """The share of requests and of replies that are lost, or up to `late_s` late."""
        self.late_s = 60.0
        self.on_fault: Callable[[str], None] = lambda kind: None
        self.calls: defaultdict[str, list[float]] = defaultdict(list)
        """When each operation was sent."""
        self._rng = rng
        self._planned: defaultdict[str, deque[Trip]] = defaultdict(deque)

    def plan(self, operation: str, *trips: Trip) -> None:
        """Fix the fate of the next calls of this operation."""
        self._planned[operation].extend(trips)

    def send(self, operation: str, action: Callable[[], T]) -> asyncio.Future[T]:
        """The reply, if one comes. The request arrives even if its sender has given up or died."""
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[T] = loop.create_future()
        self.calls[operation].append(loop.time())
        planned = self._planned[operation]
        trip = planned.popleft() if planned else Trip(self.delay_s("request"), self.delay_s())

        def deliver(settle: Callable[[U], None], value: U) -> None:
            if not reply.done():
                settle(value)

        def arrive() -> None:
            try:
                if trip.refusal:
                    raise trip.refusal
                after(trip.back_s, partial(deliver, reply.set_result, action()))
            except DispatchError as error:
                after(trip.back_s, partial(deliver, reply.set_exception, error))

        after(trip.there_s, arrive)
        return reply

    def delay_s(self, message: str = "reply") -> float:
        if self._rng.random() < self.fault_rate:
            delay_s = self._rng.choice([NEVER, self._rng.uniform(0, self.late_s)])
            self.on_fault(f"{message} {'lost' if delay_s == NEVER else 'late'}")
            return delay_s
        return self._rng.uniform(*self.latency_s)


def after(delay_s: float, action: Callable[[], object]) -> None:
    if delay_s != NEVER:
        asyncio.get_running_loop().call_later(delay_s, action)


def now() -> float:
    return asyncio.get_running_loop().time()
