"""Keeps the index of TES tasks: a row for each term that a task can be found by.

Terms are sorted within blocks of sequences. So the newest tasks whose names have some prefix are
found without sorting all that have it, and no step of a search takes long.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence

import sqlalchemy as sa

from dispatcher.model.container import ADMIN, Container
from dispatcher.model.task_state import task_state
from dispatcher.queue.sql.tables import escaped, task_terms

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


def delete(connection: sa.Connection, doomed: Sequence[Container]) -> None:
    if stale := [row for c in doomed if c.spec.tes for row in _rows(c, _terms(c))]:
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
