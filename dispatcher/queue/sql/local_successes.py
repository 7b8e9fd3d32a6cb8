"""What `run --local` keeps for reuse from one run to the next, in a SQLite file of the user's.

It holds digests, names and paths, and no command, variable's value or log. To lose it costs only
a run, so no failure here fails one, and a damaged file is begun again.
"""

import asyncio
import sqlite3
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from dispatcher.model.container import Container
from dispatcher.model.copies import changed
from dispatcher.model.errors import StorageError
from dispatcher.queue import codec, reuse
from dispatcher.queue.batcher import Batcher
from dispatcher.queue.reuse import Sighting, Success, Traits
from dispatcher.queue.sql import sqlite, successes
from dispatcher.queue.sql.queue import SqlQueue
from dispatcher.queue.sql.tables import for_each

T = TypeVar("T")

FILE_NAME = "successes-1.sqlite"
"""Another format gets another name, so that two releases can share the directory."""
BYTES_MAX = 256 * 2**20
LOCK_WAIT_S = 30.0

_TABLES = (
    "CREATE TABLE IF NOT EXISTS records (term TEXT NOT NULL UNIQUE, record TEXT NOT NULL)",
    "CREATE TABLE IF NOT EXISTS image_digests "
    "(tag TEXT, digest TEXT, seen_at DOUBLE NOT NULL, PRIMARY KEY (tag, digest))",
)
# A replaced row gets a new rowid, so the lowest are those that have gone unused for longest.
_PUT = "INSERT OR REPLACE INTO records (term, record) VALUES (?, ?)"
_DROP_OLDEST = (
    "DELETE FROM records WHERE rowid IN "
    "(SELECT rowid FROM records ORDER BY rowid LIMIT 1 + (SELECT count(*) / 10 FROM records))"
)
_BYTES_USED = (
    "SELECT (page_count - freelist_count) * page_size "
    "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)


class LocalSuccesses:
    """Implements `Successes`. Any number of runs may use the file at once.

    A success is written as soon as it has ended, so a run that is killed keeps what it finished.
    A plain command is not written: without its log there is nothing of it to reuse.
    """

    def __init__(self, folder: Path, queue: SqlQueue, warn: Callable[[str], None]) -> None:
        self._path = folder / FILE_NAME
        self._queue = queue
        self._warn = warn
        self._problem: str | None = None
        self._thread = ThreadPoolExecutor(1, "successes")
        self._batcher = Batcher(self._keep)
        self._wanted = False
        queue.subscribe(self._note)

    async def close(self) -> None:
        """Call it while the queue's database is still open."""
        await self._batcher.close()
        self._thread.shutdown()
        if self._problem and self._wanted:
            self._warn(self._problem)

    async def find(self, terms: Sequence[str]) -> dict[str, Success]:
        self._wanted = True
        return await self._transact(partial(_read, Success, terms)) or {}

    async def traits(self, terms: Sequence[str]) -> dict[str, Traits]:
        return await self._transact(partial(_read, Traits, terms)) or {}

    async def sightings(self, tags: Collection[str]) -> list[Sighting]:
        return await self._transact(partial(successes.read_sightings, tags)) or []

    def _note(self, containers: Sequence[Container]) -> None:
        for container in containers:
            if _is_worth_keeping(container) or any(reuse.sightings(container)):
                with suppress(StorageError):
                    self._batcher.enqueue(container).cancel()

    async def _keep(self, ended: Sequence[Container]) -> list[None]:
        kept = list(filter(_is_worth_keeping, ended))
        digests = {o.version for c in kept for o in c.collected if o.is_directory}
        manifests = await self._queue.manifests.read(digests)

        def write(connection: sa.Connection) -> None:
            for container in kept:
                own = {
                    o.version: manifests[o.version] for o in container.collected if o.is_directory
                }
                original = changed(reuse.original_of(container), attempt=None)
                for_each(connection, _PUT, list(_records(container, Success(original, own))))
            successes.store_sightings(connection, [s for c in ended for s in reuse.sightings(c)])
            while connection.exec_driver_sql(_BYTES_USED).scalar_one() > BYTES_MAX:
                if not connection.exec_driver_sql(_DROP_OLDEST).rowcount:
                    break

        await self._transact(write, create=bool(kept))
        return [None] * len(ended)

    async def _transact(self, work: Callable[[sa.Connection], T], create: bool = False) -> T | None:
        """None if there is no file, or it cannot be used."""
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._thread, self._run, work, create)
        except (sa.exc.DBAPIError, sqlite3.Error, OSError) as error:
            cause = getattr(error, "orig", error)
            if sqlite.means_damaged(cause):
                with suppress(OSError):
                    self._path.unlink()
            self._problem = f"cannot use {self._path}, so some work may not be reused: {cause}"
            return None

    def _run(self, work: Callable[[sa.Connection], T], create: bool) -> T | None:
        if not self._path.exists():
            if not create:
                return None
            self._path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            self._path.touch(mode=0o600)
        # A rollback journal, since a home directory may be on NFS, where a write-ahead log fails.
        with closing(sqlite3.connect(self._path, LOCK_WAIT_S, isolation_level=None)) as raw:
            engine = sa.create_engine("sqlite://", creator=lambda: raw, poolclass=sa.StaticPool)
            with engine.begin() as connection:
                for statement in ("BEGIN IMMEDIATE", *_TABLES):
                    connection.exec_driver_sql(statement)
                return work(connection)


def _is_worth_keeping(container: Container) -> bool:
    return reuse.can_be_reused(container) and bool(container.spec.reuse or container.spec.outputs)


def _records(container: Container, success: Success) -> Iterator[tuple[str, str]]:
    own, *near = reuse.terms_of(container)
    # One huge directory would push out every other record, and then itself.
    if len(text := codec.encode(success)) <= BYTES_MAX // 2:
        yield own, text
    traits = codec.encode(reuse.traits_of(container))
    yield from ((term, traits) for term in near)


def _read(kind: type[T], terms: Sequence[str], connection: sa.Connection) -> dict[str, T]:
    found = {}
    for term in terms:
        rows = connection.exec_driver_sql("SELECT record FROM records WHERE term = ?", (term,))
        for (record,) in rows.all():
            with suppress(ValueError):
                found[term] = codec.decode(kind, record)
    return found
