"""Requests to resize an attempt. A server leaves each in a file, and the supervisor its verdict.

Both stay until the attempt is forgotten, so a request that comes again, however late, does nothing.
"""

from __future__ import annotations

import os
from contextlib import suppress

from crunch_run import processes, schema
from crunch_run.job import Size
from crunch_run.protocol import Json, decode, encode, id_field
from crunch_run.signals import WAKE
from crunch_run.state.bindings import OLD_RUNNER
from crunch_run.state.directory import Directory, read_file
from crunch_run.state.pidfile import read_facts, supervisor_in


def ask(directory: Directory, request: Json) -> Json:
    path = directory.attempt(id_field(request, "attempt"))
    stem = f"{path}/resizes/{id_field(request, 'resize')}"
    size = schema.read(Size, request.get("size"), "size")
    with directory.locked():
        facts = read_facts(path)
        if verdict := read_file(f"{stem}.verdict"):
            return decode(verdict)
        supervisor = supervisor_in(facts)
        if supervisor is None or "result" in facts:
            return _verdict("it has ended")
        if "sizable" not in facts:
            return _verdict(f"{OLD_RUNNER} started it, and cannot resize it")
        if not os.path.exists(f"{stem}.size"):
            os.makedirs(f"{path}/resizes", exist_ok=True)
            _write(f"{stem}.size", size._asdict())
    processes.send(supervisor, WAKE)
    return {"settled": False}


def waiting(attempt_path: str) -> dict[str, Size]:
    """The sizes that have no verdict, by the stem of their files."""
    folder, names = f"{attempt_path}/resizes", set()
    with suppress(FileNotFoundError):
        names = set(os.listdir(folder))
    ids = (name.removesuffix(".size") for name in names if name.endswith(".size"))
    stems = (f"{folder}/{one}" for one in ids if f"{one}.verdict" not in names)
    return {stem: Size(**decode(read_file(f"{stem}.size") or b"")) for stem in stems}


def settle(stem: str, refusal: str | None) -> None:
    _write(f"{stem}.verdict", _verdict(refusal))


def _verdict(refusal: str | None) -> Json:
    return {"settled": True, "refusal": refusal}


def _write(path: str, content: Json) -> None:
    with open(f"{path}.new", "wb") as file:
        file.write(encode(content))
    os.rename(f"{path}.new", path)
