"""A small sshd for one loopback instance: one key, and commands through `sh -c`."""

import asyncio
import getpass
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from pathlib import Path

import asyncssh

from dispatcher.drivers.ssh_packets import drop_decoys

HOST = "127.0.0.1"
ENGINE_VARIABLES = ("DOCKER_HOST", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
CHUNK_BYTES = 256 * 2**10
HANGUP_GRACE_S = 1.0
"""How long a command may outlive its session. Supervisors have left its process group."""


class SshListener:
    """Accepts one key on a loopback port, and runs each command in the instance's directory.

    A command is killed soon after its session closes, but what it has detached runs on.
    """

    def __init__(self, directory: Path, host_private_key: str, authorized_key: str) -> None:
        self._directory = directory
        self._host_key = asyncssh.import_private_key(host_private_key)
        self._authorized_key = asyncssh.import_public_key(authorized_key)
        self._acceptor: asyncssh.SSHAcceptor | None = None
        self._connections: set[asyncssh.SSHServerConnection] = set()
        self._commands: set[asyncio.Task[None]] = set()
        self.host_key = self._host_key.export_public_key().decode().strip()
        self.port: int | None = None

    async def start(self) -> None:
        self._acceptor = await asyncssh.listen(
            HOST,
            0,
            server_factory=lambda: _Gate(self._authorized_key, self._connections),
            server_host_keys=[self._host_key],
            process_factory=self._on_session,
            encoding=None,
            allow_pty=False,
            line_editor=False,
            agent_forwarding=False,
            config=None,
            gss_host=None,
            x509_trusted_certs=None,
        )
        self.port = self._acceptor.get_port()

    async def stop(self) -> None:
        """Hang up, and wait for the commands of our sessions. What they detached runs on."""
        self.port = None
        if self._acceptor is not None:
            self._acceptor.close()
        for connection in list(self._connections):
            connection.abort()
        if self._commands:
            await asyncio.wait(self._commands)

    def _on_session(self, session: asyncssh.SSHServerProcess[bytes]) -> None:
        if self.port is None or session.command is None:
            session.exit(1)
            return
        task = asyncio.create_task(self._run(session, session.command))
        self._commands.add(task)
        task.add_done_callback(self._commands.discard)

    async def _run(self, session: asyncssh.SSHServerProcess[bytes], command: str) -> None:
        try:
            process = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", command),
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                cwd=self._directory,
                env=login_environment(),
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            with suppress(OSError):
                session.stderr.write(f"cannot run a shell: {error}\n".encode(errors="replace"))
            session.exit(1)
            return
        feeding = asyncio.create_task(_feed(session, process))
        finishing = asyncio.create_task(_finish(session, process))
        try:
            await session.wait_closed()
        finally:
            feeding.cancel()
            await asyncio.wait([finishing], timeout=HANGUP_GRACE_S)
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await asyncio.wait([finishing], timeout=HANGUP_GRACE_S)
            finishing.cancel()
            # As sshd does, hang up on what the command left behind. Process has no `close`.
            process._transport.close()  # type: ignore[attr-defined]
            await asyncio.wait(
                [asyncio.create_task(_stdin_closed(process))], timeout=HANGUP_GRACE_S
            )


class _Gate(asyncssh.SSHServer):
    def __init__(self, key: asyncssh.SSHKey, register: set[asyncssh.SSHServerConnection]) -> None:
        self._key = key
        self._register = register

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        drop_decoys(conn)
        self._connection = conn
        self._register.add(conn)

    def connection_lost(self, exc: Exception | None) -> None:
        self._register.discard(self._connection)

    def public_key_auth_supported(self) -> bool:
        return True

    def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        return key == self._key


def login_environment() -> dict[str, str]:
    user = getpass.getuser()
    return {
        **{name: os.environ[name] for name in ENGINE_VARIABLES if name in os.environ},
        # Ours may be the only python3 on this host, and our PATH the only one with an engine.
        "PATH": f"{SYSTEM_PATH}:{Path(sys.executable).parent}:{os.environ.get('PATH') or '/bin'}",
        "HOME": os.path.expanduser("~"),
        "USER": user,
        "LOGNAME": user,
    }


async def _feed(session: asyncssh.SSHServerProcess[bytes], process: Process) -> None:
    assert process.stdin is not None
    try:
        with suppress(OSError, asyncssh.Error):
            while data := await session.stdin.read(CHUNK_BYTES):
                process.stdin.write(data)
                await process.stdin.drain()
    finally:
        process.stdin.close()


async def _stdin_closed(process: Process) -> None:
    """asyncio logs a broken pipe as an error unless somebody has waited for it."""
    assert process.stdin is not None
    with suppress(OSError):
        await process.stdin.wait_closed()


async def _finish(session: asyncssh.SSHServerProcess[bytes], process: Process) -> None:
    assert process.stdout is not None and process.stderr is not None
    await asyncio.gather(
        _copy(process.stdout, session.stdout), _copy(process.stderr, session.stderr)
    )
    status = await process.wait()
    session.exit(status if status >= 0 else 128 - status)


async def _copy(source: asyncio.StreamReader, sink: asyncssh.SSHWriter[bytes]) -> None:
    while data := await source.read(CHUNK_BYTES):
        # After a hang-up the pipe is still emptied, or its transport would never close.
        with suppress(OSError, asyncssh.Error):
            sink.write(data)
            await sink.drain()
