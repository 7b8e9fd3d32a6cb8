"""Opens the database that a config names."""

from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

from dispatcher.config.schema import Config
from dispatcher.config.sections.queue import ARVADOS, SQLITE
from dispatcher.queue.sql.database import Database
from dispatcher.service import state_dir

_FILES = {SQLITE: "queue.db", ARVADOS: "instances.db"}


def database_place(config: Config) -> Path | str:
    """A SQLite file, or a PostgreSQL URL, which may hold a password."""
    settings = config.dispatch
    file = _FILES.get(settings.queue)
    return settings.state_dir / file if file else settings.queue


@asynccontextmanager
async def open_database(config: Config) -> AsyncIterator[Database]:
    state_dir.require_whole(config.dispatch.state_dir)
    with ThreadPoolExecutor(1, "sql") as thread:
        database = await Database.open(database_place(config), thread)
        try:
            yield database
        finally:
            await database.close()
