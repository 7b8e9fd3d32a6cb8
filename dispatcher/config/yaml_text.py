"""The one reader of YAML and JSON files. It is bounded, and guesses no types.

YAML would make 8 of `010` and False of `no`. Here each scalar but null stays the text that was
typed, and the schema decides what it means. No error quotes a value, which may be a secret.
"""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import yaml

from dispatcher.model.errors import InvalidInput

FILE_MAX_BYTES = 64 * 2**20
DEPTH_MAX = 32

# Aliases may add this much text for each byte of the file, within the two bounds.
_EXPANSION_FACTOR = 100
_EXPANSION_BOUNDS = (2**20, 4 * FILE_MAX_BYTES)
_NODE_WEIGHT = 8
_WARNINGS_MAX = 20

_TOO_DEEP = f"nested more than {DEPTH_MAX} levels deep"
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map")}
_MERGE = object()


class YamlDocument:
    def __init__(self, data: Any, raw: bytes, warnings: Sequence[str] = ()) -> None:
        self.warnings = warnings
        self.data = data
        """Made of dict, list, str and None. Aliases share their parts, so do not change it."""
        self._raw = raw

    def line_of(self, path: Sequence[str | int]) -> int | None:
        """The line of this key or list item, or of the nearest one above it that exists."""
        if self._located is None:
            return None
        node, line = self._located.data, None
        for step in path:
            lines = self._located.lines.get(id(node), {})
            if step not in lines:
                break
            node, line = node[step], lines[step]
        return line

    @cached_property
    def _located(self) -> "_Builder | None":
        # Lines matter only after an error, so they cost a second pass then, and no memory before.
        with suppress(InvalidInput):
            return _Builder(self._raw, "", (), keep_lines=True).build()
        return None


def load_text_scalars(raw: bytes, source: str, *, verbatim: Collection[str] = ()) -> YamlDocument:
    """Raises InvalidInput. Below the keys in `verbatim`, YAML's `~` and `null` are text too."""
    if len(raw) > FILE_MAX_BYTES:
        raise InvalidInput(f"{source}: larger than {FILE_MAX_BYTES // 2**20}MiB")
    # libyaml refuses some JSON, such as surrogate pairs. If this fails, it will say where.
    with suppress(ValueError, RecursionError):
        data = json.loads(
            raw, parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=_unique
        )
        return YamlDocument(_with_text_booleans(data, DEPTH_MAX), raw)
    built = _Builder(raw, source, verbatim).build()
    return YamlDocument(built.data, raw, built.warnings)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise ValueError("a key appears twice")
    return mapping


def _with_text_booleans(node: Any, depth_left: int) -> Any:
    if not isinstance(node, dict | list):
        return str(node).lower() if isinstance(node, bool) else node
    if not depth_left:
        raise ValueError(_TOO_DEEP)
    if isinstance(node, list):
        return [_with_text_booleans(item, depth_left - 1) for item in node]
    return {key: _with_text_booleans(item, depth_left - 1) for key, item in node.items()}


@dataclass(slots=True)
class _Open:
    """A list or mapping whose end has not been read yet."""

    value: Any
    start: Any
    verbatim: bool
    key: Any = None
    weight: int = _NODE_WEIGHT
    height: int = 1
    merges: list[Any] = field(default_factory=list)


class _Builder:
    """Builds values from libyaml's events. PyYAML's own composer recurses in C, and can crash."""

    def __init__(
        self, raw: bytes, source: str, verbatim: Collection[str], *, keep_lines: bool = False
    ) -> None:
        self.data: Any = None
        self.warnings: list[str] = []
        self.lines: dict[int, dict[str | int, int]] = {}
        self._raw = raw
        self._source = source
        self._verbatim = verbatim
        self._keep_lines = keep_lines
        self._open: list[_Open] = []
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        least, most = _EXPANSION_BOUNDS
        self._expansion_left = min(max(_EXPANSION_FACTOR * len(raw), least), most)

    def build(self) -> "_Builder":
        handlers = {
            yaml.ScalarEvent: self._scalar,
            yaml.AliasEvent: self._alias,
            yaml.MappingStartEvent: self._start,
            yaml.SequenceStartEvent: self._start,
            yaml.MappingEndEvent: self._end,
            yaml.SequenceEndEvent: self._end,
        }
        try:
            for event in iter(yaml.CSafeLoader(self._raw).get_event, None):
                if handler := handlers.get(type(event)):
                    handler(event)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except yaml.reader.ReaderError as error:
            line = self._raw.count(b"\n", 0, error.position) + 1
            raise InvalidInput(f"{self._source}:{line}: not UTF-8 text: {error.reason}") from None
        return self

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> InvalidInput:
        cause = f"not valid YAML or JSON: {error.problem}"
        mark = error.problem_mark
        assert mark is not None
        if error.context_mark and error.context_mark.line != mark.line:
            cause += f", {error.context} from line {error.context_mark.line + 1}"
        if any(line.startswith(b"\t") for line in self._raw.splitlines()[mark.line :][:1]):
            cause += "; indent with spaces, not tabs"
        return InvalidInput(f"{self._source}:{mark.line + 1}: {cause}")

    def _error(self, event: Any, cause: str) -> InvalidInput:
        return InvalidInput(f"{self._source}:{event.start_mark.line + 1}: {cause}")

    def _check_tag(self, event: Any) -> None:
        if event.tag and event.tag not in _TAGS:
            raise self._error(event, "tags are not supported; quote text that starts with !")

    def _wants_key(self) -> bool:
        return (
            bool(self._open) and self._open[-1].key is None and type(self._open[-1].value) is dict
        )

    def _in_verbatim(self) -> bool:
        return bool(self._open) and (
            self._open[-1].verbatim or self._open[-1].key in self._verbatim
        )

    def _scalar(self, event: Any) -> None:
        self._check_tag(event)
        value = event.value
        if not event.style and not event.tag:
            if value == "<<" and self._wants_key():
                value = _MERGE
            elif value in _NULLS and not self._wants_key():
                value = value if self._open and self._open[-1].verbatim else None
        self._add(event, value, _NODE_WEIGHT + len(event.value), 0, event.anchor)

    def _alias(self, event: Any) -> None:
        if event.anchor not in self._anchors:
            raise self._error(
                event, "an alias has no anchor before it; quote text that starts with *"
            )
        value, weight, height = self._anchors[event.anchor]
        self._expansion_left -= weight
        if self._expansion_left < 0:
            raise self._error(event, "aliases expand to far more than the size of the file")
        if len(self._open) + height > DEPTH_MAX:
            raise self._error(event, _TOO_DEEP)
        self._add(event, value, weight, height, None)

    def _start(self, event: Any) -> None:
        self._check_tag(event)
        if len(self._open) >= DEPTH_MAX:
            raise self._error(event, _TOO_DEEP)
        value: Any = {} if isinstance(event, yaml.MappingStartEvent) else []
        if self._keep_lines:
            self.lines[id(value)] = {}
        self._open.append(_Open(value, event, self._in_verbatim()))

    def _end(self, _event: Any) -> None:
        done = self._open.pop()
        for merged in done.merges:
            if not isinstance(merged, dict):
                raise self._error(done.start, "<< takes a mapping, or a list of mappings")
            if self._keep_lines:
                self.lines[id(done.value)] = self.lines[id(merged)] | self.lines[id(done.value)]
            for key, value in merged.items():
                done.value.setdefault(key, value)
        self._add(done.start, done.value, done.weight, done.height, done.start.anchor)

    def _add(self, event: Any, value: Any, weight: int, height: int, anchor: str | None) -> None:
        if anchor:
            self._anchors[anchor] = (event.value if value is _MERGE else value, weight, height)
        if not self._open:
            self._set_root(event, value)
            return
        parent = self._open[-1]
        parent.weight += weight
        if height >= parent.height:
            parent.height = height + 1
        if type(parent.value) is list:
            if self._keep_lines:
                self.lines[id(parent.value)][len(parent.value)] = event.start_mark.line + 1
            parent.value.append(value)
        elif parent.key is None:
            self._set_key(event, parent, value)
        elif parent.key is _MERGE:
            parent.merges += value if isinstance(value, list) else [value]
            parent.key = None
        else:
            parent.value[parent.key] = value
            parent.key = None

    def _set_key(self, event: Any, parent: _Open, key: Any) -> None:
        if key is not _MERGE:
            if not isinstance(key, str):
                raise self._error(event, "a key must be text; quote text that starts with { or [")
            if key in parent.value:
                self._repeated(event, key)
            if self._keep_lines:
                self.lines[id(parent.value)][key] = event.start_mark.line + 1
        parent.key = key

    def _repeated(self, event: Any, key: str) -> None:
        """Arvados takes the last, and its own default config repeats a key."""
        error = self._error(event, f"the key {key[:80]!r} appears twice")
        path = [*(above.key for above in self._open[:-1]), key]
        if path[0] != "Clusters" or len(path) < 3 or path[2] == "Dispatch":
            raise error
        if len(self.warnings) < _WARNINGS_MAX:
            self.warnings.append(f"{error}; the last counts")

    def _set_root(self, event: Any, value: Any) -> None:
        if value is None:
            return
        if self.data is not None:
            raise self._error(event, "a second document starts here; a file may hold only one")
        self.data = value
