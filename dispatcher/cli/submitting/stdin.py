"""Passing our stdin on to a container, across broken connections and restarts of the server."""

import os
import select
import threading
import time
from contextlib import suppress
from functools import partial

from crunch_run.inside.relay import CHUNK_BYTES
from dispatcher.client.api import ApiClient
from dispatcher.client.background import Background
from dispatcher.client.errors import Unreachable
from dispatcher.client.exec_socket import ExecSocket
from dispatcher.client.replies import is_final
from dispatcher.client.transport import RETRY_PAUSE_MAX_S
from dispatcher.model.errors import Conflict, DispatchError

POLL_S = 0.1


def read_stdin(wait_s: float | None = None) -> bytes | None:
    """Empty at the end; None if nothing came in time."""
    with suppress(BlockingIOError):
        if select.select([0], [], [], wait_s)[0]:
            return os.read(0, CHUNK_BYTES)
    return None


class StdinForwarder:
    """Keeps each byte until the node confirms it, so that a new connection can send it again."""

    def __init__(self, client: ApiClient, uuid: str) -> None:
        self._client = client
        self._uuid = uuid
        self._unconfirmed = bytearray()
        self._confirmed = 0

    def run(self) -> None:
        """Until the input's end has arrived, or the container is over."""
        pause_s = 0.02
        while not is_final(container := self._client.get(self._uuid)):
            if container["state"] == "Running":
                # The container gives up on us, if we cannot get through for long.
                with suppress(Unreachable, Conflict):
                    return self._forward()
            time.sleep(pause_s)
            pause_s = min(1.5 * pause_s, RETRY_PAUSE_MAX_S)

    def _forward(self) -> None:
        stop = threading.Event()
        with ExecSocket(self._client, self._uuid, "stdin", {}) as session:
            if session.over:
                return
            if not 0 <= session.taken - self._confirmed <= len(self._unconfirmed):
                raise DispatchError("another client has fed this container's stdin")
            sender = Background(partial(self._send, session, stop))
            try:
                for _ in session.outputs():
                    pass
            finally:
                stop.set()
                sender.join()

    def _send(self, session: ExecSocket, stop: threading.Event) -> None:
        self._drop_confirmed(session)
        session.write(bytes(self._unconfirmed))
        while not stop.is_set():
            try:
                chunk = read_stdin(POLL_S)
            except OSError as error:
                session.hang_up()
                raise DispatchError(f"cannot read stdin: {error.strerror}") from None
            if chunk == b"":
                return session.tell("eof")
            if chunk:
                self._drop_confirmed(session)
                self._unconfirmed += chunk
                if not session.write(chunk):
                    return

    def _drop_confirmed(self, session: ExecSocket) -> None:
        taken = session.taken
        del self._unconfirmed[: taken - self._confirmed]
        self._confirmed = taken
