"""Halves the number of packets that we send."""

from typing import Any

from asyncssh.connection import SSHConnection

MSG_IGNORE = 2


def drop_decoys(connection: SSHConnection) -> None:
    """asyncssh sends an empty packet before each real one, which costs a third of an upload's CPU.

    That guards CBC ciphers against a chosen plaintext, and we offer none. It has no option for it.
    """
    send = connection.send_packet

    def send_unless_a_decoy(pkttype: int, *args: bytes, handler: Any = None) -> None:
        if pkttype != MSG_IGNORE:
            send(pkttype, *args, handler=handler)

    connection.send_packet = send_unless_a_decoy  # type: ignore[method-assign]
