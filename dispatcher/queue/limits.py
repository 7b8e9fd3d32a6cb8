"""What memory holds of a submission that has limits. It is rebuilt at each start."""

from collections.abc import Iterator

from sortedcontainers import SortedList

from dispatcher.model.container import Container
from dispatcher.model.submission import SubmissionLimits

_Rank = tuple[int, int, str]


class LimitTracker:
    """Hands out `max_running` turns, by priority and then in order.

    A container keeps its turn through its retries. Each change costs O(log n), however many wait.
    """

    def __init__(self, limits: SubmissionLimits, failed: int = 0) -> None:
        self.limits = limits
        self.failed = failed
        self.unfinished: dict[str, None] = {}
        self._turns: set[str] = set()
        self._line: SortedList[_Rank] = SortedList()
        self._ranks: dict[str, _Rank] = {}

    def note(self, container: Container) -> None:
        uuid = container.uuid
        if container.state.final:
            self.unfinished.pop(uuid, None)
            self.failed += container.failed
        else:
            self.unfinished[uuid] = None
        if self.limits.max_running is None:
            return
        if rank := self._ranks.pop(uuid, None):
            self._line.remove(rank)
        if container.open_attempt:
            self._turns.add(uuid)
        elif not container.ready:
            self._turns.discard(uuid)
        elif uuid not in self._turns:
            self._ranks[uuid] = -container.spec.priority, container.sequence, uuid
            self._line.add(self._ranks[uuid])

    def hand_out_turns(self) -> Iterator[str]:
        while self._line and len(self._turns) < (self.limits.max_running or 0):
            *_, uuid = self._line.pop(0)
            del self._ranks[uuid]
            self._turns.add(uuid)
            yield uuid

    def throttle(self, uuid: str) -> int:
        return 0 if uuid in self._turns else self.limits.max_running or 0
