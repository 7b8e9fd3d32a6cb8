"""The notices that are due: a row for each submission and target, until that has been told."""

from collections.abc import Sequence

import sqlalchemy as sa

from dispatcher.model.submission import Submission
from dispatcher.queue.sql.tables import notices


def load(connection: sa.Connection) -> dict[str, list[str]]:
    due: dict[str, list[str]] = {}
    for row in connection.execute(notices.select()):
        due.setdefault(row.submission, []).append(row.target)
    return due


def store(connection: sa.Connection, submissions: Sequence[Submission]) -> None:
    if due := [{"submission": s.id, "target": target} for s in submissions for target in s.notify]:
        connection.execute(notices.insert(), due)


def delete(connection: sa.Connection, submission: str, target: str) -> None:
    connection.execute(notices.delete().filter_by(submission=submission, target=target))
