"""The ids that mark instances as ours: the dispatcher's, and the one that `cloudtest` derives."""

import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager

from dispatcher.config.schema import Config
from dispatcher.config.sections.queue import ARVADOS
from dispatcher.model.errors import Conflict
from dispatcher.queue.sql.database import Database
from dispatcher.queue.sql.instances import SqlRecords
from dispatcher.service import state_dir
from dispatcher.service.queue_database import database_place, open_database
from dispatcher.worker.tags import arvados_set_id


def has_database(config: Config) -> bool:
    place = database_place(config)
    return config.dispatch.queue == ARVADOS or isinstance(place, str) or place.exists()


@asynccontextmanager
async def open_records(config: Config) -> AsyncIterator[SqlRecords]:
    async with open_database(config) as database:
        yield await records_in(database, config)


async def records_in(database: Database, config: Config) -> SqlRecords:
    """Chooses the set's id, if the database has none yet. Arvados's follows from its token."""
    if config.dispatch.queue == ARVADOS:
        return await SqlRecords.of_set(database, arvados_set_id(config.system_root_token))
    return await SqlRecords.open(database, secrets.token_hex(16))


def trial_id(set_id: str) -> str:
    """A dispatcher does not take this for its own, yet `purge` can work it out."""
    return f"{set_id}-test"


@contextmanager
def trial_config(config: Config) -> Iterator[Config]:
    """Gives `cloudtest`'s drivers a directory apart from the dispatcher's, for one user at once."""
    directory = config.dispatch.state_dir / "cloudtest"
    with ExitStack() as stack:
        try:
            stack.enter_context(state_dir.lead(directory))
        except Conflict:
            raise Conflict(f"a cloudtest or a purge is using {directory}: wait for it") from None
        dispatch = config.dispatch.model_copy(update={"state_dir": directory})
        yield config.model_copy(update={"dispatch": dispatch})
