"""Whose turn it is within one pass."""

import heapq
from collections.abc import Callable, Mapping

from dispatcher.scheduler.policy.backlog import Lane, Rank
from dispatcher.scheduler.policy.fairness.shares import Standing


class Turns:
    def __init__(self, first: Mapping[str, Lane], standing: Callable[[str], Standing]) -> None:
        """`first` has each waiting user's first lane, whose rank settles a tie."""
        self._line = [_place(standing(user), lane.rank, user) for user, lane in first.items()]
        heapq.heapify(self._line)

    @property
    def user(self) -> str | None:
        return self._line[0][2] if self._line else None

    def took(self, lane: Lane, count: int) -> None:
        _, rank, user, standing = self._line[0]
        heapq.heapreplace(self._line, _place(standing.after(count, lane.shape.need), rank, user))

    def has_no_more(self) -> None:
        heapq.heappop(self._line)


def _place(standing: Standing, rank: Rank, user: str) -> tuple[object, Rank, str, Standing]:
    return standing.order, rank, user, standing
