"""Git's rules for leaving files out, as `.gitignore`, `.crunchignore` and `--exclude` give them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from dispatcher.model.errors import InvalidInput

IGNORE_FILES = (".gitignore", ".crunchignore")
"""The later one outranks the earlier."""
GIT = ".git"


class _Rule(NamedTuple):
    regex: re.Pattern[str]
    ignores: bool
    directories_only: bool

    def matches(self, name: str, is_directory: bool) -> bool:
        """Unlike pathspec, git never matches a name by a directory above it, which has a group."""
        if (self.directories_only and not is_directory) or not (found := self.regex.search(name)):
            return False
        return found.lastgroup is None or self.regex.fullmatch(name) is not None


class Patterns:
    """The lines of one file, or the globs of `--exclude`. The last that matches decides."""

    def __init__(self, lines: Iterable[str], option: str | None = None) -> None:
        """As in git, a broken line of a file matches nothing. One of an option is an error."""
        self._rules: list[_Rule] = []
        for line in lines:
            bare = re.sub(r"/ *$", "", line)
            try:
                pattern = GitIgnoreSpecPattern(bare)
            except (ValueError, re.error):
                pattern = GitIgnoreSpecPattern("")
            if pattern.regex:
                self._rules.append(_Rule(pattern.regex, bool(pattern.include), bare != line))
            elif option:
                raise InvalidInput(f"{option}: {line!r} is not a pattern, such as '*.log' or data/")

    def __bool__(self) -> bool:
        return bool(self._rules)

    def verdict(self, name: str, is_directory: bool) -> bool | None:
        matching = (rule for rule in reversed(self._rules) if rule.matches(name, is_directory))
        return next((rule.ignores for rule in matching), None)


class IgnoreFiles:
    """Those in a folder, below it, and above it as far as the top of its git repository."""

    def __init__(self, folder: Path) -> None:
        top = next((above for above in (folder, *folder.parents) if (above / GIT).exists()), folder)
        self._top = top
        self._prefix = "".join(f"{part}/" for part in folder.relative_to(top).parts)
        self._in_force: dict[str, list[tuple[str, Patterns]]] = {}

    def ignore(self, name: str, is_directory: bool) -> bool:
        """Ask only about what lies in a directory that is not ignored."""
        name = self._prefix + name
        folder, _, last = name.rpartition("/")
        if last == GIT:
            return True
        for prefix, patterns in self._patterns_in(folder):
            if (verdict := patterns.verdict(name.removeprefix(prefix), is_directory)) is not None:
                return verdict
        return False

    def _patterns_in(self, folder: str) -> list[tuple[str, Patterns]]:
        """The innermost first, each with the start that it cuts from a name."""
        if folder not in self._in_force:
            above = self._patterns_in(folder.rpartition("/")[0]) if folder else []
            own = Patterns(line for f in IGNORE_FILES for line in _lines(self._top / folder / f))
            self._in_force[folder] = [(folder and f"{folder}/", own), *above] if own else above
        return self._in_force[folder]


def _lines(path: Path) -> list[str]:
    """A file that cannot be understood is an error, as what it names may be secret."""
    if not path.is_file():
        return []
    try:
        text = path.read_text("utf-8-sig", "surrogateescape")
    except OSError as error:
        raise InvalidInput(f"{path}: cannot read it: {error.strerror}") from None
    if "\0" in text:
        raise InvalidInput(f"{path}: not UTF-8 text; save it as UTF-8")
    return text.split("\n")
