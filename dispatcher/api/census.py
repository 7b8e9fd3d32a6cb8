"""Counts of the unfinished containers, kept as they change, so that no scrape walks the queue."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from aiohttp import web

from dispatcher.model.container import Container, Outcome, State
from dispatcher.model.gpu_request import GpuRequest
from dispatcher.model.resources import Resources
from dispatcher.queue.protocol import Queue

_Likeness = tuple[State, Resources, bool, int, GpuRequest | None, tuple[tuple[str, str], ...]]


@dataclass(slots=True)
class Group:
    """Containers in one state that fit the same instance types, whatever those are."""

    likeness: _Likeness
    example: Container
    size: int = 0


class Census:
    def __init__(self, queue: Queue) -> None:
        self._groups: dict[_Likeness, Group] = {}
        self._group_of: dict[str, Group] = {}
        self._waiting_since: dict[str, float] = {}
        self._waiting_by_time: Counter[float] = Counter()
        self._note(queue.unfinished.values())
        queue.subscribe(self._note)

    def groups(self) -> list[tuple[Container, int]]:
        """One container that stands for each group, and the group's size."""
        return [(group.example, group.size) for group in self._groups.values()]

    def oldest_waiting(self) -> float | None:
        """When the oldest container that could start, and has not, was submitted."""
        return min(self._waiting_by_time, default=None)

    def _note(self, containers: Iterable[Container]) -> None:
        for container in containers:
            if container.uuid in self._group_of:
                self._remove(container.uuid)
            if not container.state.final:
                self._add(container)

    def _add(self, container: Container) -> None:
        likeness = likeness_of(container)
        if (group := self._groups.get(likeness)) is None:
            group = self._groups[likeness] = Group(likeness, container)
        group.size += 1
        self._group_of[container.uuid] = group
        if container.runnable or container.state is State.LOCKED:
            self._waiting_since[container.uuid] = container.created_at
            self._waiting_by_time[container.created_at] += 1

    def _remove(self, uuid: str) -> None:
        group = self._group_of.pop(uuid)
        group.size -= 1
        if not group.size:
            del self._groups[group.likeness]
        if (since := self._waiting_since.pop(uuid, None)) is not None:
            self._waiting_by_time[since] -= 1
            if not self._waiting_by_time[since]:
                del self._waiting_by_time[since]


def likeness_of(container: Container) -> _Likeness:
    """Its state, and all that `Menu.shape` reads."""
    spec, preemptions = container.spec, 0
    if spec.preemptible:
        results = (attempt.result for attempt in container.attempts)
        preemptions = sum(result.outcome is Outcome.PREEMPTED for result in results if result)
    return container.state, spec.resources, spec.preemptible, preemptions, spec.gpu, spec.requires


CENSUS = web.AppKey("census", Census)
