"""One SSH connection to a bastion, shared by all the nodes behind it."""

import asyncio
from collections.abc import Callable
from typing import Any

import asyncssh

from dispatcher.config.sections.cloud import BastionSettings
from dispatcher.worker.node import NodeError
from dispatcher.worker.ssh.dial import dial, trust_from
from dispatcher.worker.ssh.shared_call import SharedCall
from dispatcher.worker.ssh.wire import printable

ROLE = "the bastion "
RETRY_PAUSE_S = 1.0
"""A failure is remembered this long, or a fleet's probes would look like a flood of logins."""

Opened = tuple[asyncssh.SSHTCPChannel[bytes], Any]


class Tunnel:
    """A live connection to a bastion, in the form that asyncssh dials through."""

    def __init__(self, name: str, connection: asyncssh.SSHClientConnection) -> None:
        self.name = name
        self.connection = connection

    async def create_connection(self, factory: Callable[[], Any], host: str, port: int) -> Opened:
        opening = asyncio.ensure_future(self.connection.create_connection(factory, host, port))
        try:
            return await asyncio.shield(opening)
        except asyncio.CancelledError:
            # SSH cannot withdraw the request, and the connection outlives our deadline.
            opening.add_done_callback(_discard)
            raise
        except asyncssh.ChannelOpenError as error:
            if error.code == asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED:
                cause = "it forbids that; check its AllowTcpForwarding and PermitOpen"
            else:
                cause = printable(error.reason)
            raise NodeError(f"{self.name} cannot reach {host} port {port}: {cause}") from None


class Bastion:
    def __init__(
        self, settings: BastionSettings, key: asyncssh.SSHKey, timeout_s: Callable[[], float]
    ) -> None:
        self.settings = settings
        self._key = key
        self._timeout_s = timeout_s
        self._tunnel: Tunnel | None = None
        self._failure = ""
        self._retry_at = 0.0
        self._connect = SharedCall(self._open)

    async def tunnel(self) -> Tunnel:
        if self._tunnel and not self._tunnel.connection.is_closed():
            return self._tunnel
        if self._failure and asyncio.get_running_loop().time() < self._retry_at:
            raise NodeError(self._failure)
        return await self._connect()

    def close(self) -> None:
        self._connect.close()
        if self._tunnel:
            self._tunnel.connection.abort()

    async def _open(self) -> Tunnel:
        settings, timeout_s = self.settings, self._timeout_s()
        host, port = settings.address.host, settings.address.port or 22
        try:
            trust = await trust_from(settings.known_hosts, host, port, ROLE)
            connection = await dial(host, port, settings.user, self._key, trust, timeout_s, ROLE)
        except NodeError as error:
            self._failure = str(error)
            self._retry_at = asyncio.get_running_loop().time() + RETRY_PAUSE_S
            raise
        # No one node's silence may end this connection, so it has to notice its own.
        connection.set_keepalive(timeout_s / 2, 3)
        self._tunnel = Tunnel(f"{ROLE}{host} port {port}", connection)
        return self._tunnel


class Bastions:
    """Keeps each bastion while a node uses it, so a reload breaks no connection."""

    def __init__(self, key: asyncssh.SSHKey, timeout_s: Callable[[], float]) -> None:
        self._key = key
        self._timeout_s = timeout_s
        self._users: dict[object, Bastion] = {}

    def use(self, user: object, settings: BastionSettings | None) -> Bastion | None:
        """From now on `user` needs this bastion, or none."""
        old = self._users.get(user)
        if settings is None:
            self._users.pop(user, None)
        else:
            shared = next((one for one in self._users.values() if one.settings == settings), None)
            self._users[user] = shared or Bastion(settings, self._key, self._timeout_s)
        if old and old not in self._users.values():
            old.close()
        return self._users.get(user)


def _discard(opening: asyncio.Future[Opened]) -> None:
    if not opening.cancelled() and opening.exception() is None:
        opening.result()[1].abort()
