"""Leadership of an Arvados cluster: the advisory lock that each of its dispatchers takes.

The lock lasts as long as its session, so a renewal only asks whether we still have it.
"""

from collections.abc import Mapping
from typing import Self
from urllib.parse import quote

import psycopg
from psycopg.conninfo import make_conninfo

from dispatcher.model.errors import InvalidInput, Occupied
from dispatcher.queue.sql.postgres.lease import ACT_FOR, Lease, LeaseRow
from dispatcher.queue.sql.term import Term, uptime_s

KEY = 10005

_HOLDERS = f"""
    SELECT 1 FROM pg_locks
    WHERE locktype = 'advisory' AND granted AND (classid, objid, objsubid) = (0, {KEY}, 1)
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""
# So that a holder that hangs, or is cut off, is replaced. PostgreSQL has this from version 14.
_END_WHEN_SILENT = """
    SELECT set_config(name, %(ms)s, false) FROM pg_settings WHERE name = 'idle_session_timeout'
"""


class LockRow(LeaseRow):
    held = _HOLDERS
    what = f"advisory lock {KEY} of"


class AdvisoryLock(Lease):
    renew = f"{_HOLDERS} AND pid = pg_backend_pid()"
    release = f"SELECT pg_advisory_unlock({KEY})"
    loss = f"the session that held advisory lock {KEY} has ended"

    @classmethod
    async def acquire(cls, url: str, lease_s: float) -> Self:
        """Raises Occupied while another has it."""
        row = LockRow(url, lease_s)
        try:
            await row.ask(_END_WHEN_SILENT, ms=str(round(lease_s * 1000)))
            asked_at = uptime_s()
            if not await row.ask(f"SELECT pg_try_advisory_lock({KEY})"):
                raise Occupied(row.occupied)
        except BaseException:
            row.close()
            raise
        return cls(row, Term(0, asked_at + lease_s * ACT_FOR))


def url_of(connection: Mapping[str, str]) -> str:
    """From libpq's keys and values. Arvados leaves out those that are empty."""
    given = {key.lower(): value for key, value in connection.items() if value}
    for key in given:
        try:
            make_conninfo(**{key: ""})
        except psycopg.ProgrammingError:
            raise InvalidInput(f"PostgreSQL.Connection.{key}: libpq has no such key") from None
    database = quote(given.pop("dbname", ""), safe="")
    query = "&".join(f"{key}={quote(value, safe='')}" for key, value in given.items())
    return f"postgresql:///{database}{'?' if query else ''}{query}"
