"""The index that reuse reads: the latest success under each term, and the digests of tags."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from functools import partial

import sqlalchemy as sa

from dispatcher.model.container import Container
from dispatcher.queue import reuse
from dispatcher.queue.reuse import Sighting, Success, Traits
from dispatcher.queue.sql.database import Database
from dispatcher.queue.sql.tables import containers, for_each, image_digests, successes

TERMS_PER_STATEMENT = 500

_PUT = (
    "INSERT INTO successes (term, sequence) VALUES (?, ?) "
    "ON CONFLICT (term) DO UPDATE SET sequence = excluded.sequence"
)
_DELETE = "DELETE FROM successes WHERE term = ? AND sequence = ?"
_SEE = (
    "INSERT INTO image_digests (tag, digest, seen_at) VALUES (?, ?, ?) "
    "ON CONFLICT (tag, digest) DO UPDATE SET seen_at = excluded.seen_at "
    "WHERE image_digests.seen_at < excluded.seen_at"
)


class SqlSuccesses:
    """Implements `Successes`, on the containers that the queue still has."""

    def __init__(
        self,
        database: Database,
        stored: Callable[[Sequence[str]], Awaitable[Mapping[str, Container]]],
    ) -> None:
        self._database = database
        self._stored = stored

    async def find(self, terms: Sequence[str]) -> dict[str, Success]:
        found = await self._containers(terms)
        return {term: Success(reuse.original_of(success)) for term, success in found.items()}

    async def traits(self, terms: Sequence[str]) -> dict[str, Traits]:
        found = await self._containers(terms)
        distinct = {success.uuid: success for success in found.values()}
        traits = {uuid: reuse.traits_of(success) for uuid, success in distinct.items()}
        return {term: traits[success.uuid] for term, success in found.items()}

    async def sightings(self, tags: Collection[str]) -> list[Sighting]:
        return await self._database.transact(partial(read_sightings, tags))

    async def _containers(self, terms: Sequence[str]) -> dict[str, Container]:
        found: dict[str, Container] = {}
        for start in range(0, len(terms), TERMS_PER_STATEMENT):
            some = terms[start : start + TERMS_PER_STATEMENT]
            if uuids := await self._database.transact(partial(_uuids, some)):
                stored = await self._stored(sorted(set(uuids.values())))
                found |= {term: stored[uuid] for term, uuid in uuids.items() if uuid in stored}
        return found


def _uuids(terms: Sequence[str], connection: sa.Connection) -> dict[str, str]:
    query = sa.select(successes.c.term, containers.c.uuid).where(
        successes.c.term.in_(terms), containers.c.sequence == successes.c.sequence
    )
    return {row.term: row.uuid for row in connection.execute(query)}


def store(connection: sa.Connection, changed: Sequence[Container]) -> None:
    for_each(connection, _PUT, _entries(changed))
    store_sightings(connection, [seen for c in changed for seen in reuse.sightings(c)])


def delete(connection: sa.Connection, expired: Iterable[Container]) -> None:
    for_each(connection, _DELETE, _entries(expired))


def _entries(some: Iterable[Container]) -> list[tuple[str, int]]:
    return [
        (term, c.sequence) for c in some if reuse.can_be_reused(c) for term in reuse.terms_of(c)
    ]


def store_sightings(connection: sa.Connection, sightings: Sequence[Sighting]) -> None:
    for_each(connection, _SEE, sightings)


def read_sightings(tags: Collection[str], connection: sa.Connection) -> list[Sighting]:
    query = image_digests.select().where(image_digests.c.tag.in_(sorted(tags)))
    return [Sighting(*row) for row in connection.execute(query)]
