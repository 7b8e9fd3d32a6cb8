"""Turns `--input`, `--output` and a job file's relative paths into absolute ones."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from crunch_run.staging import patterns
from dispatcher.cli.submitting.jobs import JobRequest
from dispatcher.client.replies import Json
from dispatcher.model.errors import InvalidInput

FIELDS = ("inputs", "outputs")
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*://(\[[^\]]*\])?[^/]*|file:(?=/)", re.IGNORECASE)


class OwnPath(str):
    """An absolute path on the user's machine, which the server may not see. It may end in `/`."""


def own_path(text: str, folder: str = "") -> OwnPath:
    if "\0" in text:
        raise InvalidInput(f"{text!r}: a path cannot hold a NUL character")
    path = os.path.realpath(os.path.join(folder, os.path.expanduser(text)))
    into = os.path.basename(text) in ("", ".", "..")
    return OwnPath(os.path.join(path, "") if into else path)


def with_files(
    job: JobRequest, file: str | None, inputs: Sequence[str] = (), outputs: Sequence[str] = ()
) -> JobRequest:
    folder = os.path.dirname(file or "")

    def resolve(url: str) -> str:
        is_relative = url and not url.startswith("/") and not _SCHEME.match(url)
        return own_path(url, folder) if is_relative else url

    job = with_urls(job, resolve)
    added = {"inputs": list(map(_input, inputs)), "outputs": list(map(_output, outputs))}
    return replace(job, entries=[_extended(entry, added) for entry in job.entries])


def with_urls(job: JobRequest, change: Callable[[str], str]) -> JobRequest:
    """Whatever has the wrong shape is left for the server to name."""

    def changed(entry: Any) -> Any:
        lists = {
            field: [{**i, "url": change(i["url"])} if _has_url(i) else i for i in items]
            for field in FIELDS
            if (items := _list_in(entry, field))
        }
        return {**entry, **lists} if lists else entry

    return replace(job, entries=list(map(changed, job.entries)))


def own_files(job: JobRequest, field: str) -> Iterator[tuple[OwnPath, str]]:
    """Each with its path in the work directory."""
    for entry in job.entries:
        for item in _list_in(entry, field):
            if _has_url(item) and isinstance(item["url"], OwnPath):
                yield item["url"], str(item.get("path"))


def inputs_of(job: JobRequest) -> Iterator[tuple[int, int, Json]]:
    """Each that has a URL, after the index of its entry and its own."""
    for index, entry in enumerate(job.entries):
        for number, item in enumerate(_list_in(entry, "inputs")):
            if _has_url(item):
                yield index, number, item


def has_own_files(job: JobRequest) -> bool:
    return any(True for field in FIELDS for _ in own_files(job, field))


def _list_in(entry: Any, field: str) -> list[Any]:
    items = entry.get(field) if isinstance(entry, dict) else None
    return items if isinstance(items, list) else []


def _has_url(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("url"), str)


def _extended(entry: Any, added: dict[str, list[Json]]) -> Any:
    for field, items in added.items():
        if items and isinstance(entry, dict) and isinstance(own := entry.get(field) or [], list):
            entry = {**entry, field: own + items}
    return entry


def _input(text: str) -> Json:
    scheme = _SCHEME.match(text)
    colon = -1 if os.path.lexists(text) else text.rfind(":", scheme.end() if scheme else 0)
    source, path = (text, "") if colon < 0 else (text[:colon], text[colon + 1 :])
    if not source:
        raise InvalidInput(f"--input {text!r}: write LOCAL, or LOCAL:PATH")
    if scheme:
        name = source.partition("?")[0] if source.lower().startswith("http") else source
        return {"url": source, "path": path or _place_of(name, keep_folders=False)}
    url = own_path(source)
    if not os.path.exists(url) and not patterns.split(source):
        raise InvalidInput(f"--input: no such file or directory: {source!r}")
    return {"url": url, "path": path or _place_of(source, keep_folders=True)}


def _place_of(source: str, keep_folders: bool) -> str:
    """A relative path stays as it is, so that the command works as it would here."""
    wild = None if os.path.lexists(source) else patterns.split(source)
    path = PurePosixPath(wild[0] if wild else source)
    if keep_folders and not path.is_absolute() and ".." not in path.parts:
        return str(path)
    return "." if wild else os.path.basename(os.path.abspath(path))


def _output(text: str) -> Json:
    path, _, target = text.partition(":")
    if not path:
        raise InvalidInput(f"--output {text!r}: write PATH, or PATH:LOCAL")
    if _SCHEME.match(target):
        return {"path": path, "url": target}
    if not target:
        relative = os.path.relpath(PurePosixPath("/work", path), "/work")
        target = f"./{wild[0]}/" if (wild := patterns.split(relative)) else f"./{relative}"
    url = own_path(target)
    # As with cp, what goes to an existing directory goes into it.
    return {"path": path, "url": own_path(f"{url}/") if os.path.isdir(url) else url}
