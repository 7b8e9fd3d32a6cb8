"""Opens an SSH connection to a host whose key we trust, and words why it failed."""

import asyncio
import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import asyncssh

from dispatcher.drivers.ssh_packets import drop_decoys
from dispatcher.worker.node import NodeError
from dispatcher.worker.ssh.wire import printable

CIPHERS = [
    "aes128-gcm@openssh.com",
    "aes256-gcm@openssh.com",
    "chacha20-poly1305@openssh.com",
    "aes128-ctr",
    "aes256-ctr",
]


class Trust(NamedTuple):
    keys: Sequence[asyncssh.SSHKey]
    authorities: Sequence[asyncssh.SSHKey] = ()
    revoked: Sequence[asyncssh.SSHKey] = ()
    mismatch: str = "is not the one that we know"
    """What to say of any other host key."""


async def trust_from(path: Path, host: str, port: int, role: str = "") -> Trust:
    """The file is read for each connection, so that mending it needs no restart."""
    name, quoted = host if port == 22 else f"[{host}]:{port}", shlex.quote(str(path))
    scan = f"ssh-keyscan {'' if port == 22 else f'-p {port} '}{host} >> {quoted}"
    advice = f"add it with `{scan}`, and check the key's fingerprint"

    def match() -> Trust:
        known = _parse(path.read_text("utf-8-sig", "replace"))
        keys, authorities, revoked, *_ = known.match(host, "", None if port == 22 else port)
        forget = f"ssh-keygen -f {quoted} -R {shlex.quote(name)}"
        mismatch = f"is not the one in {path}; if it was changed on purpose, run `{forget}`"
        return Trust(keys, authorities, revoked, f"{mismatch}, then {advice}")

    try:
        trust = await asyncio.to_thread(match)
    except OSError as error:
        raise NodeError(
            f"cannot read {path} ({error.strerror}) for the key of {role}{name}; {advice}"
        ) from None
    if not trust.keys and not trust.authorities:
        raise NodeError(f"{role}{name} is not in {path}; {advice}")
    return trust


@lru_cache(maxsize=8)
def _parse(text: str) -> asyncssh.SSHKnownHosts:
    known = asyncssh.SSHKnownHosts()
    for line in text.splitlines():
        with suppress(ValueError):  # OpenSSH too passes over a line that it cannot read.
            known.load(line)
    return known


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
