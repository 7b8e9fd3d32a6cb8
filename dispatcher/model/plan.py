"""A request to place copies of one container all at once, or not at all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

CONTAINERS_MAX = 100_000
"""In one submission."""


class Strategy(StrEnum):
    AUTO = "auto"
    GLOBAL = "global"
    DRAINED = "drained"
    EACH = "each"
    FILL = "fill"

    @property
    def per_worker(self) -> bool:
        """Its number is for each worker, so it takes the fleet as it is and buys nothing."""
        return self in (Strategy.EACH, Strategy.FILL)


@dataclass(frozen=True, slots=True)
class Ask:
    strategy: Strategy
    copies: int
    node_limit: int = 0
    """For `auto`, the most on a worker. For `each` and `fill`, how many workers. 0 is no limit."""


class Planned(NamedTuple):
    ask: Ask
    make: Callable[[], Sequence[str]]
    """Gives a worker's token for each copy, or raises. A repeated request never calls it."""
