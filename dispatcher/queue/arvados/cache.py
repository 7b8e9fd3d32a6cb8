"""Our copy of the containers that wait or that we have locked."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from dispatcher.model.container import Attempt, Container, Spec, State
from dispatcher.model.copies import changed
from dispatcher.queue.arvados.containers import ContainerRecord, ContainerStatus
from dispatcher.queue.protocol import Listener


@dataclass(eq=False, slots=True)
class CachedContainer:
    """What we know of one Arvados container, and how the scheduler sees it."""

    record: ContainerRecord
    sequence: int
    first_seen_at: float
    spec: Spec | None = None
    """None until its mounts are known. The scheduler does not hear of it before."""
    failed_sizings: int = 0
    spec_is_a_guess: bool = False
    """Good enough to adopt its runner by, but not to choose an instance by."""
    attempt: Attempt | None = None
    unused_lock: bool = False
    """We may hold its lock, and have started nothing under it."""
    lost: bool = False
    """Deleted, locked by another token, or to be found afresh by the next poll."""
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held for each exchange with the server about it."""

    @property
    def taken(self) -> bool:
        return not self.lost and self.record.state in (State.LOCKED, State.RUNNING)

    @property
    def waiting(self) -> bool:
        if self.lost or self.attempt or self.record.priority <= 0:
            return False
        state = self.record.state
        return state is State.QUEUED or (state is State.LOCKED and self.unused_lock)

    @property
    def of_interest(self) -> bool:
        return self.taken or self.waiting or self.attempt is not None

    def as_container(self, spec: Spec) -> Container:
        record, state, cancel_reason = self.record, self.record.state, None
        if self.waiting:
            state = State.QUEUED
        elif self.lost or not (self.of_interest or state.final):
            state = State.CANCELLED  # For us it is over, whatever becomes of it.
        elif self.attempt and record.priority <= 0:
            cancel_reason = "its priority is 0"
        elif self.attempt and state is State.QUEUED:
            state, cancel_reason = State.LOCKED, "it was unlocked"
        return Container(
            uuid=record.uuid,
            sequence=self.sequence,
            spec=changed(spec, priority=record.priority),
            created_at=record.created_at.timestamp(),
            submission=record.uuid,
            state=state,
            attempts=(self.attempt,) if self.attempt else (),
            cancel_reason=cancel_reason,
        )


class Cache:
    """The containers that we know of, and the listeners to their changes.

    A poll may be stale by the time that it ends, so it never overwrites what a request about one
    container has learnt since the poll began.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.token_uuid = ""
        self.entries: dict[str, CachedContainer] = {}
        self.unfinished: dict[str, Container] = {}
        self.listeners: list[Listener] = []
        self._clock = clock
        self._sequence = itertools.count(1)
        self._newer_than_poll: set[str] = set()

    @asynccontextmanager
    async def working_on(self, uuid: str) -> AsyncIterator[CachedContainer | None]:
        """One at a time for each container. What is learnt here overrides a poll under way."""
        while entry := self.entries.get(uuid):
            async with entry.turn:
                if self.entries.get(uuid) is entry:
                    try:
                        yield entry
                    finally:
                        self._newer_than_poll.add(uuid)
                        self.publish([entry])
                    return
        yield None

    def learn(self, entry: CachedContainer, news: ContainerStatus | None) -> None:
        """None means that it is deleted."""
        entry.lost = news is None or self._is_anothers(news)
        if news:
            entry.record = entry.record.model_copy(update=dict(news))
        entry.lost |= entry.spec_is_a_guess and entry.record.state is State.QUEUED
        entry.unused_lock &= entry.record.state is State.LOCKED and entry.record.priority > 0

    def begin_poll(self) -> None:
        self._newer_than_poll.clear()

    def end_poll(self, found: dict[str, ContainerRecord], deleted: Iterable[str]) -> None:
        changed = []
        for uuid in itertools.chain(sorted(found, key=lambda u: found[u].created_at), deleted):
            entry, record = self.entries.get(uuid), found.get(uuid)
            if uuid in self._newer_than_poll or (entry and entry.turn.locked()):
                continue
            if record and not entry:
                entry = self.entries[uuid] = CachedContainer(
                    record, next(self._sequence), self._clock()
                )
            elif not entry or (entry.record == record and not entry.lost):
                continue
            self.learn(entry, record)
            changed.append(entry)
        self.publish(changed)

    def publish(self, entries: Iterable[CachedContainer]) -> None:
        news = []
        for entry in entries:
            uuid = entry.record.uuid
            if not entry.of_interest:
                del self.entries[uuid]
            if entry.spec is None:
                continue
            container = entry.as_container(entry.spec)
            if container.state.final:
                news += [container] if self.unfinished.pop(uuid, None) else []
            elif container != self.unfinished.get(uuid):
                self.unfinished[uuid] = container
                news.append(container)
        for listener in list(self.listeners) if news else ():
            listener(news)

    def _is_anothers(self, news: ContainerStatus) -> bool:
        taken = news.state in (State.LOCKED, State.RUNNING)
        return taken and news.locked_by_uuid != self.token_uuid
