"""Globs, matched one name at a time. `*`, `?` and `[]` are a shell's; `**` is any depth."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from glob import escape

_WILD = re.compile(r"[*?]|\[.+\]", re.DOTALL)
_QUOTED = re.compile(r"\\(.)", re.DOTALL)
_CLASSES = {
    "[:alnum:]": "a-zA-Z0-9",
    "[:alpha:]": "a-zA-Z",
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:upper:]": "A-Z",
    "[:xdigit:]": "0-9a-fA-F",
    "[:blank:]": " \t",
    "[:space:]": " \t-\r",
}


class Glob:
    """What is left of a pattern, at one directory of a search."""

    def __init__(self, parts: list[str], places: Iterable[int] = (0,)) -> None:
        self._parts = parts
        self._places = set(places)
        for place, part in enumerate(parts):
            if part == "**" and place in self._places:
                self._places.add(place + 1)

    @property
    def matched(self) -> bool:
        return len(self._parts) in self._places

    def enter(self, name: str) -> Glob | None:
        """None if nothing at or below this name can match."""
        places = [
            place + (part != "**")
            for place, part in enumerate(self._parts)
            if place in self._places
            and (part.startswith(".") or not name.startswith("."))
            and fnmatchcase(name, part)
        ]
        return Glob(self._parts, places) if places else None

    def selects(self, path: str) -> bool:
        glob: Glob | None = self
        for name in path.split("/"):
            glob = glob and glob.enter(name)
            if glob and glob.matched:
                return True
        return False


def split(path: str) -> tuple[str, Glob] | None:
    """The directory before the first wildcard, and the pattern below it."""
    parts = path.split("/")
    for index, part in enumerate(parts):
        if _WILD.search(part):
            return "/".join(parts[:index]), Glob(parts[index:])
    return None


def split_posix(path: str) -> tuple[str, Glob | None]:
    """As `split`, for an absolute pattern with POSIX's backslashes and character classes."""
    parts = path.split("/")
    for index, part in enumerate(parts):
        if _WILD.search(_QUOTED.sub("x", part)):
            return unquoted("/".join(parts[:index])) or "/", Glob([*map(_plain, parts[index:])])
    return unquoted(path), None


def unquoted(text: str) -> str:
    return _QUOTED.sub(r"\1", text)


def _plain(part: str) -> str:
    for name, members in _CLASSES.items():
        part = part.replace(name, members)
    return _QUOTED.sub(lambda quoted: escape(quoted[1]), part)
