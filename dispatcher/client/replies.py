"""Replies, as the JSON that the server sent."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from dispatcher.model.errors import DispatchError

Json = dict[str, Any]


def is_final(container: Mapping[str, Any]) -> bool:
    return container["state"] in ("Complete", "Cancelled")


def logged_runs(container: Json) -> list[Json]:
    """Its attempts, or the run that it reuses. Their logs are numbered from 1."""
    return [container["original"]] if container.get("original") else list(container["attempts"])


def succeeded(container: Mapping[str, Any]) -> bool:
    return bool(container["state"] == "Complete" and container["exit_code"] == 0)


def parse(raw: bytes) -> Json:
    try:
        value = json.loads(raw)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise DispatchError("the answer is not from crunch-dispatch. Check CRUNCH_DISPATCH_URL.")
    return value


def parse_container_events(chunks: Iterator[bytes]) -> Iterator[Json]:
    kind = rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            name, _, value = line.partition(b":")
            if name == b"event":
                kind = value.strip()
            elif name == b"data" and kind == b"container":
                yield parse(value)
