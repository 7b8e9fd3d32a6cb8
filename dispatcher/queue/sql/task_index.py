"""The index of TES tasks, with a row for each term that a task can be found by, and its search.

Terms are sorted within blocks of sequences. So the newest tasks whose names have some prefix are
found without sorting all that have it, and each block takes one short transaction.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from dispatcher.model.container import ADMIN, Container
from dispatcher.model.task_state import TaskState, task_state
from dispatcher.queue.sql.database import Database
from dispatcher.queue.sql.tables import containers, escaped, task_terms

BLOCK = 2**15
NAME_LENGTH_KEPT = 200

_INSERT = task_terms.insert()
_DELETE = task_terms.delete().where(*(c == sa.bindparam(c.name) for c in task_terms.c))


def of_name(name: str) -> str:
    """That of a prefix of the name is a prefix of this."""
    return f"name {escaped(name)[:NAME_LENGTH_KEPT]}"


def of_state(state: str) -> str:
    return f"state {state}"


def of_owner(owner: str) -> str:
    return f"owner {escaped(owner)}"


def of_tag(key: str, value: str) -> str:
    """With an empty value, it stands for any."""
    return f"tag {hashlib.sha256(json.dumps([key, value]).encode()).hexdigest()[:24]}"


def store(connection: sa.Connection, changes: Sequence[tuple[Container | None, Container]]) -> None:
    stale, fresh = [], []
    for before, after in changes:
        if after.spec.tes is None:
            continue
        if before is None:
            fresh += _rows(after, _terms(after))
        elif task_state(before) is not task_state(after):
            stale += _rows(before, [of_state(task_state(before))])
            fresh += _rows(after, [of_state(task_state(after))])
    if stale:
        connection.execute(_DELETE, stale)
    if fresh:
        connection.execute(_INSERT, fresh)


def delete(connection: sa.Connection, deleted: Sequence[Container]) -> None:
    if stale := [row for c in deleted if c.spec.tes for row in _rows(c, _terms(c))]:
        connection.execute(_DELETE, stale)


def _terms(task: Container) -> set[str]:
    tags = task.spec.labels
    return {
        of_name(task.spec.name),
        of_state(task_state(task)),
        *([] if task.owner == ADMIN else [of_owner(task.owner)]),
        *(of_tag(key, value) for key in tags for value in (tags[key], "")),
    }


def _rows(task: Container, terms: Iterable[str]) -> list[dict[str, object]]:
    return [{"block": task.sequence // BLOCK, "term": t, "sequence": task.sequence} for t in terms]


_COUNTED_MAX = 1000
_PAST_ANY_ESCAPED = "\x7f"
_STATES = {of_state(state): state for state in TaskState}
_IN_BLOCK = task_terms.c.block == sa.bindparam("block")

Condition = sa.ColumnElement[bool]


@dataclass(frozen=True, slots=True)
class TaskFilter:
    name_prefix: str = ""
    state: str | None = None
    tags: Sequence[tuple[str, str]] = ()
    """An empty value matches any."""
    user: str | None = None
    """Not the admin, whose tasks have no such term."""


class FoundTask(NamedTuple):
    sequence: int
    uuid: str
    state: TaskState


class TaskSearch:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def find(self, wanted: TaskFilter, limit: int, before: int | None) -> list[FoundTask]:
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


@dataclass(frozen=True, slots=True)
class _Criterion:
    lead: Condition
    """A range of the index that holds all the tasks that meet it."""
    check: Condition
    """Whether the task of some other row meets it."""
    lead_suffices: bool = True


class _Search:
    """In each block the rarest term leads, and the others are looked up for its tasks."""

    def __init__(self, wanted: TaskFilter, limit: int, before: int) -> None:
        self.block = (before - 1) // BLOCK
        self.found: list[FoundTask] = []
        self._limit = limit
        criteria = [_with_term(of_tag(key, value)) for key, value in wanted.tags]
        if wanted.state:
            criteria.append(_with_term(of_state(wanted.state)))
        if wanted.user:
            criteria.append(_with_term(of_owner(wanted.user)))
        if wanted.name_prefix or not criteria:
            criteria.append(_with_name_prefix(wanted.name_prefix))
        self._counts = sa.select(*(_count(criterion.lead) for criterion in criteria))
        self._candidates = [_newest(leader, criteria, before) for leader in criteria]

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


def _newest(leader: _Criterion, criteria: Sequence[_Criterion], before: int) -> sa.Executable:
    checks = [c.check for c in criteria if c is not leader or not c.lead_suffices]
    sequence = task_terms.c.sequence
    query = sa.select(sequence).where(_IN_BLOCK, leader.lead, sequence < before, *checks)
    return query.order_by(sequence.desc()).limit(sa.bindparam("most"))


def _with_term(term: str) -> _Criterion:
    other = task_terms.alias()
    same_task = other.c.block == task_terms.c.block, other.c.sequence == task_terms.c.sequence
    return _Criterion(
        task_terms.c.term == term, sa.exists().where(*same_task, other.c.term == term)
    )


def _with_name_prefix(prefix: str) -> _Criterion:
    term, stored = of_name(prefix), escaped(prefix)
    start = sa.func.substr(containers.c.name, 1, len(stored), type_=sa.Text)
    return _Criterion(
        lead=(task_terms.c.term >= term) & (task_terms.c.term < term + _PAST_ANY_ESCAPED),
        check=sa.exists().where(containers.c.sequence == task_terms.c.sequence, start == stored),
        lead_suffices=len(stored) <= NAME_LENGTH_KEPT,
    )


def _described(connection: sa.Connection, block: int, sequences: Sequence[int]) -> list[FoundTask]:
    """From the index, since decoding a page of containers would take far longer."""
    query = sa.select(task_terms.c.sequence, task_terms.c.term).filter_by(block=block)
    query = query.where(task_terms.c.term.in_(_STATES), task_terms.c.sequence.in_(sequences))
    states = {sequence: _STATES[term] for sequence, term in connection.execute(query)}
    query = sa.select(containers.c.sequence, containers.c.uuid)
    query = query.where(containers.c.sequence.in_(sequences))
    uuids = {row.sequence: row.uuid for row in connection.execute(query)}
    return [FoundTask(sequence, uuids[sequence], states[sequence]) for sequence in sequences]
