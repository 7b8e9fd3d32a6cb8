"""The list of a save's entries, as frames. Both ends use this."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from crunch_run.frames import Frame
from crunch_run.staging import archive
from crunch_run.staging.listing import DRAFT_PREFIX, TreeEntry

ENTRIES_MAX = 20_000
CONTENTS = f"{DRAFT_PREFIX}checkpoint"
"""The folder of a work directory where a save's contents wait to be restored."""

Hashed = tuple[TreeEntry, str]
"""With the SHA-256 of a file, or "" for a directory."""


def frames_of(entries: Sequence[Hashed]) -> Iterator[Frame]:
    done = 0
    for header, _ in archive.pack((entry for entry, _ in entries), contents=False):
        some = entries[done : done + len(header["entries"])]
        done += len(some)
        rows = [list(row) for row in header["entries"]]
        yield Frame({"entries": rows, "hashes": [digest for _, digest in some]})


def hashes_in(frame: Frame) -> list[Hashed]:
    """Raises Malformed."""
    entries, hashes = archive.read_entries(frame), frame.header.get("hashes")
    if not isinstance(hashes, list) or len(hashes) != len(entries):
        raise archive.Malformed("each entry needs a hash")
    pairs = list(zip(entries, hashes))
    for entry, digest in pairs:
        form = "" if entry.is_directory else "[0-9a-f]{64}"
        if not (isinstance(digest, str) and re.fullmatch(form, digest)):
            raise archive.Malformed(f"{entry.name[:200]!r} has a bad hash")
    return pairs
