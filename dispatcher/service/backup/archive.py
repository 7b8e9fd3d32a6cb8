"""The layout of a backup: a stored format. docs/upgrading.md describes it."""

import re
from dataclasses import dataclass

from pydantic import BaseModel

FORMAT = 1
MANIFEST = "manifest.json"
FILES = "state/"
KEY = "ssh_key"
LEASES = "static"
LOGS = "logs"

_NAME = r"(?!\.\.?(?:/|$))[^/\0]+"
_STATE_FILE = re.compile(
    rf"{KEY}|{LEASES}/{_NAME}/{_NAME}\.json|{LOGS}/[\w-]{{1,2}}/[\w-]+\.std(?:out|err)", re.ASCII
)


class Version(BaseModel):
    format: int


class Manifest(Version):
    revision: str
    """The database's format."""
    created_at: str
    rows: dict[str, int]
    """By table."""
    files: int
    logs: int


@dataclass(frozen=True, slots=True)
class Contents:
    created_at: str
    containers: int
    logs: int


def contents_of(manifest: Manifest) -> Contents:
    return Contents(manifest.created_at, manifest.rows.get("containers", 0), manifest.logs)


def table_member(table: str) -> str:
    return f"tables/{table}.jsonl"


def belongs(name: str) -> bool:
    """Whether a backup holds this file of the state directory. No such name leads outside it."""
    return _STATE_FILE.fullmatch(name) is not None
