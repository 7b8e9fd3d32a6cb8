"""What a supervisor and the process that forked it send over their socket."""

from __future__ import annotations

import os
import pickle
import socket
import struct

from crunch_run.protocol import Json

FINISHED = b"f"
READY = b"r"

_LENGTH = struct.Struct("Q")


def send(channel: socket.socket, task: Json, lock_fd: int | None) -> None:
    """A lock travels with its descriptor, so it is never free on the way."""
    body = pickle.dumps(task)
    data = _LENGTH.pack(len(body)) + body
    sent = 0 if lock_fd is None else socket.send_fds(channel, [data], [lock_fd])
    if sent < len(data):
        channel.sendall(data[sent:])


def receive(channel: socket.socket) -> tuple[Json, list[int]] | None:
    """None once the other side is gone."""
    try:
        head, fds, _, _ = socket.recv_fds(channel, _LENGTH.size, 1)
        if not head:
            return None
        (length,) = _LENGTH.unpack(head)
        body = b""
        while len(body) < length:
            chunk = channel.recv(length - len(body), socket.MSG_WAITALL)
            if not chunk:
                return None
            body += chunk
    except ConnectionError:
        return None
    for fd in fds:
        os.set_inheritable(fd, False)
    return pickle.loads(body), fds
