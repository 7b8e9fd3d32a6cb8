"""What the runner and the dispatcher say to each other. docs/runner.md has the whole protocol."""

from __future__ import annotations

import json
import re
from typing import Any

VERSION = 1
READ_LIMIT = 256 * 1024
REQUEST_LIMIT = 64 * 1024 * 1024
GROWTH_GAP_S = 10.0
"""Between two announcements of logs that have grown."""
OPEN_PHASES = ("running", "stale")
STREAMS = ("stdout", "stderr")

Json = dict[str, Any]

_ID = re.compile(r"[A-Za-z0-9-]{1,64}")
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


class Refused(Exception):
    """A request cannot be carried out; the text says why."""


def encode(message: Json) -> bytes:
    return _ENCODER.encode(message).encode("ascii") + b"\n"


def decode(line: bytes) -> Json:
    try:
        message = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise Refused(f"not JSON: {error}") from None
    if not isinstance(message, dict):
        raise Refused("not a JSON object")
    return message


def is_id(value: object) -> bool:
    return isinstance(value, str) and _ID.fullmatch(value) is not None


def id_field(message: Json, name: str) -> str:
    if not is_id(message.get(name)):
        raise Refused(f"{name}: must be 1 to 64 letters, digits or dashes")
    return str(message[name])


def status(attempt: str, container: str, phase: str, result: Json | None = None) -> Json:
    return {"attempt": attempt, "container": container, "phase": phase, "result": result}
