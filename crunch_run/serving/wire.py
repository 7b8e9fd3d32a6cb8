"""The server's stdin and stdout, neither of which may block it."""

from __future__ import annotations

import os
import select
from collections import deque
from contextlib import suppress

from crunch_run.protocol import REQUEST_LIMIT, Json, Refused, encode

BACKLOG_BYTES_MAX = 4 * 1024 * 1024
DRAIN_WAIT_S = 10.0


class Wire:
    def __init__(self) -> None:
        self._partial = bytearray()
        self._lines: deque[bytes] = deque()
        self._output = bytearray()
        self._ended = False
        os.set_blocking(1, False)

    @property
    def exhausted(self) -> bool:
        return self._ended and not self._lines

    @property
    def has_request(self) -> bool:
        """False while the peer is far behind with our replies, which bounds our memory."""
        return bool(self._lines) and len(self._output) < BACKLOG_BYTES_MAX

    def register(self, poll: select.poll) -> None:
        if not self._lines:
            poll.register(0, select.POLLIN)
        if self._output:
            poll.register(1, select.POLLOUT)

    def fill(self) -> None:
        try:
            data = os.read(0, 65536)
        except BlockingIOError:
            return
        self._ended = not data
        self._partial += data
        if len(self._partial) > REQUEST_LIMIT:
            raise Refused(f"a request is longer than {REQUEST_LIMIT} bytes")
        if b"\n" in data:
            *lines, self._partial = self._partial.split(b"\n")
            self._lines.extend(bytes(line) for line in lines if line.strip())

    def next_request(self) -> bytes:
        return self._lines.popleft()

    def send(self, message: Json, payload: bytes = b"") -> None:
        self._output += encode(message) + payload

    def flush(self) -> None:
        with suppress(BlockingIOError):
            while self._output:
                del self._output[: os.write(1, self._output)]

    def close(self) -> None:
        with suppress(ConnectionError):
            while self._output and select.select([], [1], [], DRAIN_WAIT_S)[1]:
                self.flush()
        os.set_blocking(1, True)
