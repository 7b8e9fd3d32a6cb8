"""Packing the runner as a zipapp. This runs in the dispatcher, not on a node."""

from __future__ import annotations

import functools
import io
import zipfile
from pathlib import Path


@functools.cache
def build() -> bytes:
    """The same source gives the same bytes anywhere, so a node keeps the runner by its hash."""
    package = Path(__file__).parent
    paths = package.rglob("*.py")
    files = {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in paths}
    files["__main__.py"] = files.pop("crunch_run/zip_main.py")
    buffer = io.BytesIO()
    # Uncompressed: zlib's output differs between versions, and a node's Python may lack it.
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name])
    return buffer.getvalue()
