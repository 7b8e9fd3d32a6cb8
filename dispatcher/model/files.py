"""A container's inputs and outputs. A `path` is normalised: absolute, or from the workdir."""

import re
from dataclasses import dataclass

_TRANSFER = re.compile(
    r"transfer://[0-9a-f]{32}(?=/)|(?<=')/[^']*/transfers/[0-9a-f]{32}[^'/]*/files(?=/)"
)


@dataclass(frozen=True, slots=True)
class Input:
    path: str
    url: str | None = None
    content: str | None = None
    """Set exactly when there is no `url`."""
    optional: bool = False


@dataclass(frozen=True, slots=True)
class Output:
    path: str
    url: str
    optional: bool = False
    path_prefix: str | None = None
    """For a path with wildcards: what is cut from each match, before the rest is added to `url`."""
    directory: bool = False
    """For an absolute path: make it before the first step."""


@dataclass(frozen=True, slots=True)
class Collected:
    """An output that has reached its destination."""

    path: str
    url: str
    files: int
    size_bytes: int
    listing: tuple[tuple[str, int], ...] = ()
    """For an absolute `path`: its first files, each with its name below `url` and its size."""


def with_own_paths(text: str) -> str:
    """Replace the server's name for each uploaded file with the path that its user knows."""
    return _TRANSFER.sub("", text)
