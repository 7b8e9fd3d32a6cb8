"""Opens an SSH connection, and words why it failed."""

import asyncio
import os
from collections.abc import Callable
from typing import Any, Protocol

import asyncssh

from dispatcher.drivers.ssh_packets import drop_decoys
from dispatcher.worker.node import NodeError
from dispatcher.worker.ssh.known_hosts import Trust
from dispatcher.worker.ssh.wire import printable

CIPHERS = [
    "aes128-gcm@openssh.com",
    "aes256-gcm@openssh.com",
    "chacha20-poly1305@openssh.com",
    "aes128-ctr",
    "aes256-ctr",
]


class Route(Protocol):
    name: str

    async def create_connection(self, factory: Callable[[], Any], host: str, port: int) -> Any: ...


class _Client(asyncssh.SSHClient):
    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        drop_decoys(conn)


async def dial(
    host: str,
    port: int,
    user: str,
    key: asyncssh.SSHKey,
    trust: Trust | None,
    timeout_s: float,
    role: str = "",
    through: Route | None = None,
) -> asyncssh.SSHClientConnection:
    """With no `trust`, any host key passes."""
    address = f"{role}{host} port {port}" + (f" (through {through.name})" if through else "")
    try:
        async with asyncio.timeout(timeout_s):
            return await asyncssh.connect(
                host,
                port,
                # Its type asks for `close`, which it calls only on tunnels that it opened.
                tunnel=through,  # type: ignore[arg-type]
                client_factory=_Client,
                username=user,
                client_keys=[key],
                known_hosts=(trust.keys, trust.authorities, trust.revoked) if trust else None,
                encryption_algs=CIPHERS,
                compression_algs=["none"],
                preferred_auth="publickey",
                request_pty=False,
                # Left unset, these come from the home directory and environment of our own user.
                config=None,
                agent_path=None,
                gss_host=None,
                x509_trusted_certs=None,
                x509_trusted_cert_paths=[],
            )
    except TimeoutError:
        raise NodeError(
            f"no SSH handshake with {address} within {timeout_s:g}s; "
            "if this lasts, check the route and the firewall"
        ) from None
    except asyncssh.PermissionDenied:
        raise NodeError(
            f"{address} refused our SSH key for the user {user}; "
            "check the user's name, its authorized_keys and Containers.DispatchPrivateKey"
        ) from None
    except asyncssh.HostKeyNotVerifiable:
        raise NodeError(f"the host key of {address} {(trust or Trust(())).mismatch}") from None
    except (OSError, ValueError, asyncssh.Error) as error:
        cause = os.strerror(error.errno or 0) if type(error) is ConnectionRefusedError else error
        raise NodeError(f"cannot connect to {address}: {printable(str(cause))}") from None
