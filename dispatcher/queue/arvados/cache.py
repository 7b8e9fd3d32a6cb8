"""Our copy of the containers that wait or that we have locked."""

import itertools
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from dispatcher.model.container import Container, State
from dispatcher.queue.arvados.containers import Record, Standing
from dispatcher.queue.arvados.entry import Entry
from dispatcher.queue.protocol import Listener


class Cache:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.token_uuid = ""
        self.entries: dict[str, Entry] = {}
        self.unfinished: dict[str, Container] = {}
        self.listeners: list[Listener] = []
        self._clock = clock
        self._sequence = itertools.count(1)
        self._newer_than_poll: set[str] = set()

    @asynccontextmanager
    async def working_on(self, uuid: str) -> AsyncIterator[Entry | None]:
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

    def learn(self, entry: Entry, news: Standing | None) -> None:
        """None means that it is deleted."""
        entry.lost = news is None or self._is_anothers(news)
        if news:
            entry.record = entry.record.model_copy(update=dict(news))
        entry.lost |= entry.spec_is_a_guess and entry.record.state is State.QUEUED
        entry.unused_lock &= entry.record.state is State.LOCKED and entry.record.priority > 0

    def begin_poll(self) -> None:
        self._newer_than_poll.clear()

    def end_poll(self, found: dict[str, Record], deleted: Iterable[str]) -> None:
        changed = []
        for uuid in itertools.chain(sorted(found, key=lambda u: found[u].created_at), deleted):
            entry, record = self.entries.get(uuid), found.get(uuid)
            if uuid in self._newer_than_poll or (entry and entry.turn.locked()):
                continue
            if record and not entry:
                entry = self.entries[uuid] = Entry(record, next(self._sequence), self._clock())
            elif not entry or (entry.record == record and not entry.lost):
                continue
            self.learn(entry, record)
            changed.append(entry)
        self.publish(changed)

    def publish(self, entries: Iterable[Entry]) -> None:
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

    def _is_anothers(self, news: Standing) -> bool:
        taken = news.state in (State.LOCKED, State.RUNNING)
        return taken and news.locked_by_uuid != self.token_uuid
