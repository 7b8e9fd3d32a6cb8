"""Finds TES tasks, newest first. Each block of the index takes one short transaction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from dispatcher.model.task_state import TaskState
from dispatcher.queue.sql.database import Database
from dispatcher.queue.sql.tables import containers, escaped, task_terms
from dispatcher.queue.sql.task_terms import BLOCK, of_name, of_state, of_tag

_COUNTED_MAX = 1000
_PAST_ANY_ESCAPED = "\x7f"
_STATES = {of_state(state): state for state in TaskState}
_IN_BLOCK = task_terms.c.block == sa.bindparam("block")

Condition = sa.ColumnElement[bool]


@dataclass(frozen=True, slots=True)
class Wanted:
    name_prefix: str = ""
    state: str | None = None
    tags: Sequence[tuple[str, str]] = ()
    """An empty value matches any."""


class Found(NamedTuple):
    sequence: int
    uuid: str
    state: TaskState


class TaskSearch:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def find(self, wanted: Wanted, limit: int, before: int | None) -> list[Found]:
        """The first `limit` whose sequence is below `before`."""
        first, last = await self._database.transact(_span)
        before = last + 1 if before is None else min(before, last + 1)
        search = _Search(wanted, limit, before)
        while search.block >= first // BLOCK and len(search.found) < limit:
            await self._database.transact(search.step)
        return search.found


def _span(connection: sa.Connection) -> tuple[int, int]:
    first = connection.scalar(sa.select(sa.func.min(containers.c.sequence)))
    last = connection.scalar(sa.select(sa.func.max(containers.c.sequence)))
    return first or 0, last or 0


class _Search:
    """In each block the rarest term leads, and the others are looked up for its tasks."""

    def __init__(self, wanted: Wanted, limit: int, before: int) -> None:
        self.block = (before - 1) // BLOCK
        self.found: list[Found] = []
        self._limit = limit
        terms = [of_tag(key, value) for key, value in wanted.tags]
        terms += [of_state(wanted.state)] if wanted.state else []
        leads = [task_terms.c.term == term for term in terms]
        checks: list[Condition] = [task_terms.c.sequence < before, *map(_has_term, terms)]
        if wanted.name_prefix or not terms:
            start = of_name(wanted.name_prefix)
            leads.append(task_terms.c.term.between(start, start + _PAST_ANY_ESCAPED))
        self._counts = sa.select(*map(_count, leads))
        self._candidates = [_newest(lead, checks, wanted.name_prefix) for lead in leads]

    def step(self, connection: sa.Connection) -> None:
        here = {"block": self.block, "most": self._limit - len(self.found)}
        counts = list(connection.execute(self._counts, here).one())
        if min(counts):
            sequences = connection.scalars(self._candidates[counts.index(min(counts))], here).all()
            self.found += _described(connection, self.block, sequences)
        self.block -= 1


def _count(lead: Condition) -> sa.ScalarSelect[int]:
    some = sa.select(task_terms.c.sequence).where(_IN_BLOCK, lead).limit(_COUNTED_MAX)
    return sa.select(sa.func.count()).select_from(some.subquery()).scalar_subquery()


def _newest(lead: Condition, checks: Sequence[Condition], name_prefix: str) -> sa.Executable:
    query = sa.select(task_terms.c.sequence).where(_IN_BLOCK, lead, *checks)
    if name_prefix:
        query = query.where(_has_name_prefix(name_prefix))
    return query.order_by(task_terms.c.sequence.desc()).limit(sa.bindparam("most"))


def _has_term(term: str) -> Condition:
    other = task_terms.alias()
    same_task = other.c.block == task_terms.c.block, other.c.sequence == task_terms.c.sequence
    return sa.exists().where(*same_task, other.c.term == term)


def _has_name_prefix(prefix: str) -> Condition:
    start = sa.func.substr(containers.c.name, 1, len(escaped(prefix)), type_=sa.Text)
    same_task = containers.c.sequence == task_terms.c.sequence
    return sa.exists().where(same_task, start == escaped(prefix))


def _described(connection: sa.Connection, block: int, sequences: Sequence[int]) -> list[Found]:
    """From the index, since decoding a page of containers would take far longer."""
    query = sa.select(task_terms.c.sequence, task_terms.c.term).filter_by(block=block)
    query = query.where(task_terms.c.term.in_(_STATES), task_terms.c.sequence.in_(sequences))
    states = {sequence: _STATES[term] for sequence, term in connection.execute(query)}
    query = sa.select(containers.c.sequence, containers.c.uuid)
    query = query.where(containers.c.sequence.in_(sequences))
    uuids = {row.sequence: row.uuid for row in connection.execute(query)}
    return [Found(sequence, uuids[sequence], states[sequence]) for sequence in sequences]
