"""A transfer's side of its stream to the dispatcher: requests in, and replies and a pulse out."""

from __future__ import annotations

import errno
import fcntl
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from crunch_run import frames
from crunch_run.frames import Frame
from crunch_run.protocol import Json, Refused

PULSE_S = 2.0
F_SETPIPE_SZ = 1031
NODE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.ENOMEM, errno.ENFILE)


class HungUp(BaseException):
    pass


class TransferError(Refused):
    """`blame` is `request` (final), `moment` (worth repeating) or `node`."""

    def __init__(self, message: str, blame: str) -> None:
        super().__init__(message)
        self.blame = blame


class TransferStream:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listening = True
        for fd in (0, 1):
            with suppress(OSError):
                fcntl.fcntl(fd, F_SETPIPE_SZ, 1024 * 1024)

    def serve(self, answer: Callable[[Frame], Json], go_on_after_errors: bool) -> None:
        """Answer requests until the dispatcher hangs up."""
        signal.signal(signal.SIGHUP, self._hang_up)
        threading.Thread(target=self._pulse, daemon=True).start()
        try:
            with suppress(HungUp):
                while True:
                    try:
                        self.send(answer(self.receive()))
                    except (Refused, OSError) as error:
                        self.send(_described(error))
                        if not go_on_after_errors:
                            return
        finally:
            self._listening = False

    def receive(self) -> Frame:
        try:
            frame = frames.read(sys.stdin.buffer)
        except (Refused, OSError):
            frame = None
        if frame is None:
            raise HungUp
        return frame

    def series(self) -> Iterator[Frame]:
        while not (frame := self.receive()).header.get("end"):
            yield frame

    def send(self, header: Json, body: bytes = b"") -> None:
        # Unbuffered, so that the pulse holds no lock of the interpreter's when that exits.
        with self._lock:
            try:
                for piece in (memoryview(frames.head(header, len(body))), memoryview(body)):
                    while piece:
                        piece = piece[os.write(1, piece) :]
            except OSError:
                raise HungUp from None

    def _pulse(self) -> None:
        """Shows that slow work goes on, and ends that work once nobody waits for it."""
        with suppress(HungUp):
            while True:
                time.sleep(PULSE_S)
                self.send({"pulse": True})
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGHUP)

    def _hang_up(self, number: int, frame: object) -> None:
        if self._listening:
            self._listening = False
            raise HungUp


def _described(error: Exception) -> Json:
    if isinstance(error, TransferError):
        return {"error": str(error), "blame": error.blame}
    if isinstance(error, OSError):
        if error.errno in NODE_ERRORS:
            return {"error": f"on the node: {error.strerror}", "blame": "node"}
        name = f"{os.path.basename(error.filename)!r}: " if isinstance(error.filename, str) else ""
        return {"error": f"{name}{error.strerror or error}", "blame": "request"}
    return {"error": str(error), "blame": "request"}
