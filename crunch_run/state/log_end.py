"""What a command writes past its log's head. It joins the log once we know whether it all fits.

It goes to files of one size, of which the last two are kept. Their names say where they belong,
so whoever finds them after a crash can finish the log.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress

from crunch_run import log_cap
from crunch_run.state.directory import write_all


class End:
    def __init__(self, log_path: str, cap: int) -> None:
        self._prefix = f"{log_path}.end-{cap}-"
        self._piece_bytes = log_cap.end_bytes(cap)
        self.written = 0
        self._fd: int | None = None

    def write(self, data: bytes) -> None:
        while data:
            number, filled = divmod(self.written, self._piece_bytes)
            if self._fd is None or not filled:
                self.close()
                self._fd = os.open(f"{self._prefix}{number}", os.O_WRONLY | os.O_CREAT, 0o600)
                if number >= 2:
                    os.unlink(f"{self._prefix}{number - 2}")
            part, data = data[: self._piece_bytes - filled], data[self._piece_bytes - filled :]
            write_all(self._fd, part)
            self.written += len(part)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


def join(log_path: str) -> None:
    """Safe to repeat, wherever it was cut short."""
    folder, stream = os.path.split(log_path)
    matches = (re.fullmatch(rf"{stream}\.end-(\d+)-(\d+)", name) for name in os.listdir(folder))
    pieces = sorted((int(m[2]), int(m[1]), f"{folder}/{m[0]}") for m in matches if m)
    if not pieces:
        return
    last, cap, _ = pieces[-1]
    # The oldest is deleted first, so a later piece that is alone has been joined already.
    if last == 0 or len(pieces) > 1:
        room = log_cap.end_bytes(cap)
        kept = b"".join(_content(path) for _, _, path in pieces[-2:])
        total = max(last - 1, 0) * room + len(kept)
        if total > room:
            tail = kept[-(room - log_cap.MARK_BYTES_MAX) :]
            kept = log_cap.mark(total - len(tail)) + tail
        with open(log_path, "r+b") as log:
            log.seek(log_cap.head_bytes(cap))
            log.write(kept)
    for _, _, path in pieces:
        with suppress(FileNotFoundError):
            os.unlink(path)


def _content(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
