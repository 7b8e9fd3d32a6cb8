"""The client of an exec, a copy or a feed, at the far end of our stdin and stdout."""

from __future__ import annotations

import os
import select
import time
from collections.abc import Callable
from contextlib import suppress

from crunch_run import frames
from crunch_run.protocol import Json

WINDOW_BYTES = 1024 * 1024
"""A client that sends no more than this past `taken` is always heard, resizes and all."""
CHUNK_BYTES = 256 * 1024
SILENCE_S = 60.0
TURN_S = 0.1


class ClientGone(Exception):
    """The client has hung up, or fallen silent."""


class ClientRelay:
    """Moves bytes between the client and local descriptors, holding only a little of either."""

    def __init__(self) -> None:
        self.taken = 0
        self.input_ended = False
        self.sink: int | None = None
        """Takes the client's bytes. Until it is set they wait."""
        self.sources: dict[int, int] = {}
        """The stream that each descriptor is sent as. One is dropped at its end."""
        self.on_resize: Callable[[Json], None] = lambda size: None
        self._request: Json | None = None
        self._decoder = frames.Decoder()
        self._input = bytearray()
        self._output = bytearray()
        self._heard_at = time.monotonic()
        for fd in (0, 1):
            os.set_blocking(fd, False)

    @property
    def input_delivered(self) -> bool:
        return self.input_ended and not self._input

    @property
    def keeps_up(self) -> bool:
        return len(self._output) < CHUNK_BYTES

    def request(self) -> Json:
        while self._request is None:
            self.turn()
        return self._request

    def send(self, kind: str, body: bytes = b"", **fields: object) -> None:
        self._output += frames.pack({"type": kind, **fields}, body)

    def flush(self) -> None:
        while self._output:
            self.turn()

    def turn(self, wait_s: float = TURN_S) -> bool:
        """Move what can be moved. Return whether a source had anything."""
        poll = select.poll()
        # With no event asked for, a hang-up is still told.
        poll.register(0, select.POLLIN if len(self._input) <= WINDOW_BYTES else 0)
        poll.register(1, select.POLLOUT if self._output else 0)
        wanted = dict.fromkeys(self.sources if self.keeps_up else (), select.POLLIN)
        if self.sink is not None and self._input:
            wanted[self.sink] = wanted.get(self.sink, 0) | select.POLLOUT
        for fd, events in wanted.items():
            poll.register(fd, events)
        ready = dict(poll.poll(wait_s * 1000))
        if 0 in ready:
            self._read_client()
        elif len(self._input) > WINDOW_BYTES:
            self._heard_at = time.monotonic()
        if ready.get(1, 0) & (select.POLLERR | select.POLLHUP):
            raise ClientGone
        if time.monotonic() - self._heard_at > SILENCE_S:
            raise ClientGone
        if self.sink in ready and self._input:
            self._deliver()
        moved = [self._collect(fd) for fd in list(self.sources) if fd in ready]
        if self._output:
            self._write_client()
        return any(moved)

    def _read_client(self) -> None:
        try:
            data = os.read(0, CHUNK_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            raise ClientGone
        self._heard_at = time.monotonic()
        for header, body in self._decoder.feed(data):
            kind = header.get("type")
            if self._request is None:
                self._request = header
            elif kind == "eof":
                self.input_ended = True
            elif kind == "resize":
                self.on_resize(header)
            elif not self.input_ended:
                self._input += body

    def _deliver(self) -> None:
        assert self.sink is not None
        try:
            count = os.write(self.sink, self._input[:CHUNK_BYTES])
        except BlockingIOError:
            return
        except OSError:
            # The command wants no more. Its output and exit code are still to come.
            self.sink = None
            return
        del self._input[:count]
        self.taken += count
        self.send("taken", total=self.taken)

    def _collect(self, fd: int) -> int:
        try:
            data = os.read(fd, CHUNK_BYTES)
        except BlockingIOError:
            return 0
        except OSError:  # A terminal ends with EIO.
            data = b""
        if data:
            self.send("output", data, stream=self.sources[fd])
        else:
            del self.sources[fd]
        return len(data)

    def _write_client(self) -> None:
        try:
            with suppress(BlockingIOError):
                del self._output[: os.write(1, self._output)]
        except OSError:
            raise ClientGone from None
