"""One command on a node: its end, and a bounded amount of its output."""

import asyncio

import asyncssh

from dispatcher.worker.ssh.wire import printable_tail

OUTPUT_MAX_BYTES = 64 * 2**10


class Session(asyncssh.SSHClientSession[bytes]):
    """One command on an SSH connection: what it printed, and how it ended."""

    keeps_link = True
    """Whether its connection is spared while it lasts, when another session is given up."""

    def __init__(self) -> None:
        self.stdout = b""
        self.stderr = b""
        self.exit_status: int | None = None
        self.problem: str | None = None
        """Set if the session ended for any reason but its command's exit."""
        self.ended = asyncio.Event()
        self._channel: asyncssh.SSHClientChannel[bytes] | None = None

    def write(self, data: bytes, *, last: bool = False) -> None:
        assert self._channel is not None
        try:
            self._channel.write(data)
            if last:
                self._channel.write_eof()
        except BrokenPipeError:
            pass  # It is closing, and `ended` will say why.

    def abort(self, problem: str) -> None:
        if self.ended.is_set():
            return
        self.problem = problem
        if self._channel is not None:
            self._channel.abort()
        self._end()

    def explain_end(self) -> str:
        cause = self.problem or f"exit status {self.exit_status}"
        said = printable_tail(self.stderr)
        return f"{cause}: {said}" if said else cause

    def connection_made(self, chan: asyncssh.SSHClientChannel[bytes]) -> None:
        self._channel = chan
        if self.ended.is_set():
            chan.abort()

    def data_received(self, data: bytes, datatype: asyncssh.DataType) -> None:
        if self.ended.is_set():
            return
        if datatype is None:
            self._on_stdout(data)
        else:
            self._on_stderr(data)

    def exit_status_received(self, status: int) -> None:
        self.exit_status = status

    def exit_signal_received(self, signal: str, core_dumped: bool, msg: str, lang: str) -> None:
        self.problem = f"killed by signal {printable_tail(signal.encode())}"

    def connection_lost(self, exc: Exception | None) -> None:
        if self.ended.is_set():
            return
        if self.exit_status is None and self.problem is None:
            self.problem = "the SSH connection was lost"
        self._end()

    def _on_stdout(self, data: bytes) -> None:
        self.stdout += data
        self._limit(self.stdout)

    def _on_stderr(self, data: bytes) -> None:
        self.stderr += data
        self._limit(self.stderr)

    def _limit(self, output: bytes) -> None:
        if len(output) > OUTPUT_MAX_BYTES:
            self.abort(f"more than {OUTPUT_MAX_BYTES} bytes of output")

    def _end(self) -> None:
        self.ended.set()
