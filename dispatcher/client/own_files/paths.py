"""Tells the paths on the user's machine from the other URLs in a list of containers."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dispatcher.client.replies import Json
from dispatcher.config.paths import default_state_dir
from dispatcher.model.errors import InvalidInput

FIELDS = ("inputs", "outputs")
SCHEME = re.compile(r"[a-z][a-z0-9+.-]*://(\[[^\]]*\])?[^/]*|file:(?=/)", re.IGNORECASE)


class OwnPath(str):
    """An absolute path on the user's machine, which the server may not see. It may end in `/`."""

    relative: str | None = None
    """Where `fetch` puts it below another folder. None if the user named a place outside theirs."""
    leave_out: Callable[[str, bool], bool] | None = None
    """Takes a name below this input and whether that is a directory, and says not to upload it."""
    apart: bool = False
    """The input holds only what was uploaded for it, whatever else is stored below its path."""


def own_path(text: str, folder: str = "") -> OwnPath:
    if "\0" in text:
        raise InvalidInput(f"{text!r}: a path cannot hold a NUL character")
    typed = os.path.expanduser(text)
    try:
        path = os.path.realpath(os.path.join(folder, typed))
    except UnicodeEncodeError as error:
        raise InvalidInput(f"{text!a}: cannot be a path in a locale of {error.encoding}") from None
    into = os.path.basename(text) in ("", ".", "..")
    own = OwnPath(os.path.join(path, "") if into else path)
    if not os.path.isabs(typed):
        choices = os.path.relpath(os.path.join(folder, typed) or "."), os.path.normpath(typed)
        own.relative = next(filter(stays_below, choices), None)
    return own


def state_folder() -> Path:
    """Where this machine keeps what it knows of its transfers."""
    return default_state_dir() / "client"


def stays_below(path: str) -> bool:
    return not os.path.isabs(path) and ".." not in path.split("/") and "\0" not in path


def is_relative(url: str) -> bool:
    return bool(url) and not url.startswith("/") and not SCHEME.match(url)


def with_urls(entries: Sequence[Any], change: Callable[[str], str]) -> list[Any]:
    """Whatever has the wrong shape is left for the server to name."""

    def changed(entry: Any) -> Any:
        lists = {
            field: [{**i, "url": change(i["url"])} if _has_url(i) else i for i in items]
            for field in FIELDS
            if (items := list_in(entry, field))
        }
        return {**entry, **lists} if lists else entry

    return list(map(changed, entries))


def own_files(entries: Sequence[Any], field: str) -> Iterator[tuple[int, int, Json]]:
    """Each input or output whose URL is an OwnPath, after the index of its entry and its own."""
    for index, entry in enumerate(entries):
        for number, item in enumerate(list_in(entry, field)):
            if _has_url(item) and isinstance(item["url"], OwnPath):
                yield index, number, item


def has_own_files(entries: Sequence[Any]) -> bool:
    return any(True for field in FIELDS for _ in own_files(entries, field))


def is_set(flag: object) -> bool:
    """A job file's scalars are still text."""
    return str(flag).lower() not in ("none", "false", "no", "off", "0", "")


def list_in(entry: Any, field: str) -> list[Any]:
    items = entry.get(field) if isinstance(entry, dict) else None
    return items if isinstance(items, list) else []


def _has_url(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("url"), str)
