"""The `network`, `ports` and `ulimits` fields of a request."""

import re
from typing import Annotated, Literal

from pydantic import PlainValidator

from dispatcher.model.network import parse_network, parse_ports

UNLIMITED = -1
ULIMITS = (
    *("core", "cpu", "data", "fsize", "memlock", "msgqueue", "nice", "nofile", "nproc"),
    *("rss", "rtprio", "rttime", "sigpending", "stack"),
)

# With fewer, an engine cannot start the command, and the fault would look like the node's.
NOFILE_MIN = 32


def _amount(value: object) -> int:
    text = str(value).strip().lower()
    if text in ("unlimited", "-1"):
        return UNLIMITED
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise ValueError("must be a whole number or `unlimited`, or a pair such as 1024:4096")
    return int(text)


def _pair(name: str, value: object) -> tuple[int, int]:
    if name not in ULIMITS:
        raise ValueError(f"is not one of {', '.join(ULIMITS)}")
    parts = [value]
    if isinstance(value, dict) and value.keys() == {"soft", "hard"}:
        parts = [value["soft"], value["hard"]]
    elif isinstance(value, str) and value.count(":") == 1:
        parts = [*value.split(":")]
    soft, hard = _amount(parts[0]), _amount(parts[-1])
    if hard != UNLIMITED and (soft == UNLIMITED or soft > hard):
        raise ValueError("has a soft limit above its hard limit")
    if name == "nofile" and soft < NOFILE_MIN:
        raise ValueError(f"must be a number of at least {NOFILE_MIN}")
    return soft, hard


def _ulimits(value: object) -> dict[str, tuple[int, int]]:
    if not isinstance(value, dict):
        raise ValueError('must be a mapping, such as {"nofile": "1024:4096"}')
    pairs = {}
    for name, given in value.items():
        try:
            pairs[name.lower()] = _pair(name.lower(), given)
        except ValueError as error:
            raise ValueError(f"{name[:100]!r} {error}") from None
    return pairs


Network = Annotated[
    str, PlainValidator(parse_network, Literal["default", "none", "isolated", "off", "on"])
]
Ports = Annotated[tuple[str, ...], PlainValidator(parse_ports, list[int | str])]
Ulimits = Annotated[
    dict[str, tuple[int, int]],
    PlainValidator(_ulimits, dict[str, int | str | dict[str, int | str]]),
]
