"""The config's keys, from its sections."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from dispatcher.config.arvados import with_defaults
from dispatcher.config.fields import Mark, Section
from dispatcher.config.load import parse_config
from dispatcher.config.schema import ClusterSettings
from dispatcher.drivers.registry import BUILT_IN
from dispatcher.service.startup_checks import fixed_at_start
from docgen.markdown import code, described, link, table

_NOTES = {
    Mark.ARVADOS_ONLY: "Arvados only.",
    Mark.UNUSED: "It has no effect.",
    Mark.ZERO_IS_DEFAULT: r"\*",
    Mark.CLOUD_ONLY: "†",
    Mark.VM_ONLY: "‡",
}
_NO_REAL_LIMIT = 10**8


def keys() -> Iterator[str]:
    yield "# Config keys"
    yield (
        "[Configuration](configuration.md) has the rules of the file, and how to write sizes and "
        "durations. A key that is marked *Arvados only* gives a warning without "
        "[the Arvados queue](arvados.md)."
    )
    yield (
        r"\* Zero or less keeps the default, as in Arvados, and gives a warning. "
        "† No effect on loopback. ‡ No effect on static hosts."
    )
    yield from _section(ClusterSettings, "Top level", "", {})
    yield "## Keys that need a restart"
    ours, theirs = (_fixed({"Queue": queue}) for queue in ("sqlite", "arvados"))
    yield f"{code(*ours)}; and the same keys of each of `Dispatch.Clouds`."
    yield f"With the Arvados queue, also {code(*(key for key in theirs if key not in ours))}."
    yield "## Defaults with the Arvados queue"
    defaults = with_defaults({}, "ID")
    del defaults["Dispatch"]["Queue"], defaults["Dispatch"]["StateDir"]
    yield table(("Key", "Default"), _flat(defaults, ""))


def driver_parameters() -> Iterator[str]:
    yield "# Driver parameters"
    yield (
        "The keys under a cloud's `DriverParameters`, for each [`Driver`](clouds/README.md). "
        "`loopback` has none."
    )
    for name in BUILT_IN:
        if model := getattr(import_module(f"dispatcher.drivers.{name}.plugin"), "Parameters", None):
            yield from _section(model, name, f"{name}.", {}, f"See [its page](clouds/{name}.md).")


def _section(
    model: type[Section], title: str, prefix: str, titles: dict[type, str], lead: str = ""
) -> Iterator[str]:
    rows, below = [], []
    for field in model.model_fields.values():
        key, parts = str(field.alias), list(_parts(field))
        words = [described(f"The key {prefix}{key}", field.description), *_remarks(field, parts)]
        cell = code(key)
        for inner in (p for p in parts if isinstance(p, type) and issubclass(p, Section)):
            if inner not in titles:
                origins = set(map(get_origin, parts))
                entry = ".NAME" if dict in origins else "[]" if origins & {tuple, list} else ""
                titles[inner] = prefix + key + entry
                below.append((Mark.ARVADOS_ONLY in parts, key, inner))
            cell = link(titles[inner], cell)
        rows.append((cell, _default(field), " ".join(words)))
    yield from (f"## {title}", lead, table(("Key", "Default", "Meaning"), rows))
    for *_, inner in sorted(below):
        yield from _section(inner, titles[inner], f"{titles[inner]}.", titles)


def _parts(annotation: object) -> Iterator[object]:
    """Every type and mark in it, however deep."""
    yield annotation
    if isinstance(annotation, FieldInfo):
        inner = (annotation.annotation, *annotation.metadata)
    else:
        inner = get_args(annotation)
    for part in inner:
        yield from _parts(part)


def _remarks(field: FieldInfo, parts: list[Any]) -> Iterator[str]:
    if choices := [c for p in parts if get_origin(p) is Literal for c in get_args(p) if c]:
        yield f"One of {code(*choices)}."
    lows, highs = ([getattr(p, end) for p in parts if hasattr(p, end)] for end in ("ge", "le"))
    if lows and highs and highs[0] < _NO_REAL_LIMIT:
        yield f"From {_as_written(field, lows[0])} to {_as_written(field, highs[0])}."
    yield from (note for mark, note in _NOTES.items() if mark in parts)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    # A default that a function makes may depend on this host, so `Unset, ...` has to give it.
    if field.default_factory or field.default in (None, "", (), [], {}):
        return ""
    if "Unset," in str(field.description):
        return ""
    return _as_written(field, field.default)


def _as_written(field: FieldInfo, value: object) -> str:
    return _value(TypeAdapter(field.rebuild_annotation()).dump_python(value, mode="json"))


def _value(value: object) -> str:
    if isinstance(value, bool):
        return code(str(value).lower())
    return code(f"{value:.10g}" if isinstance(value, float) else value)


def _fixed(dispatch: dict[str, str]) -> list[str]:
    config = parse_config({"Dispatch": dispatch}, Path())
    return [key for key, _ in fixed_at_start(config) if " " not in key and key != "Clusters"]


def _flat(data: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in data.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield code(prefix + key), _value(value)
