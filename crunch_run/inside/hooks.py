"""Hooks. They run in order under a forked process, so that none can hold up the supervisor."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from crunch_run import processes
from crunch_run.errors import StartFailed
from crunch_run.inside.exec_command import ExecCommand
from crunch_run.job import Hook
from crunch_run.state.directory import Directory

POLL_S = 0.02
_LOG, _VERDICT = 2, 1
_PASSED = b"\n"


class HookRun:
    """The hooks of one moment, as the supervisor sees them. Their output goes to `log_fd`."""

    def __init__(
        self, directory: Directory, attempt: str, moment: str, hooks: Sequence[Hook], log_fd: int
    ) -> None:
        self.over = False
        self.failure: str | None = None
        """Why a mandatory hook failed."""
        self._moment = moment
        self._verdict, sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            pid = os.fork()
            if pid == 0:
                _Runner(directory, attempt, moment).run(hooks, log_fd, sink)
        except OSError:
            os.close(self._verdict)
            raise
        finally:
            os.close(sink)
        self._runner: processes.Process | None = None
        with suppress(ProcessLookupError):
            self._runner = processes.identify(pid)

    def poll(self) -> None:
        if not self.over:
            with suppress(BlockingIOError):
                verdict = (
                    os.read(self._verdict, 4096) or f"hooks.{self._moment} was killed".encode()
                )
                self.failure = None if verdict == _PASSED else verdict.decode(errors="replace")
                self._close()

    def abandon(self) -> bool:
        """Return whether any was still to finish."""
        self.poll()
        if self.over:
            return False
        if self._runner:
            processes.send(self._runner, signal.SIGTERM)
        self._close()
        return True

    def _close(self) -> None:
        self.over = True
        os.close(self._verdict)


class _Runner:
    def __init__(self, directory: Directory, attempt: str, moment: str) -> None:
        self._directory = directory
        self._attempt = attempt
        self._moment = moment
        self._abandoned = False

    def run(self, hooks: Sequence[Hook], log_fd: int, verdict_fd: int) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, self._abandon)
            os.dup2(log_fd, _LOG)
            os.dup2(verdict_fd, _VERDICT)
            # Among these is the pidfile, whose lock must go when the supervisor does.
            os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
            os.write(_VERDICT, self._run_all(hooks))
        finally:
            os._exit(0)

    def _abandon(self, *_: object) -> None:
        self._abandoned = True

    def _run_all(self, hooks: Sequence[Hook]) -> bytes:
        for index, hook in enumerate(hooks):
            cause = self._run_one(hook)
            if self._abandoned:
                break
            if cause:
                name = f"hooks.{self._moment}[{index}] ({hook.command[0][:60]!r})"
                failure = f"{name} {cause}".encode(errors="replace")[:1000]
                os.write(_LOG, b"crunch-run: %b\n" % failure)
                if hook.mandatory:
                    return failure
        return _PASSED

    def _run_one(self, hook: Hook) -> str | None:
        deadline = time.monotonic() + hook.timeout_s
        while True:
            try:
                command = ExecCommand(self._directory, self._attempt, hook.command)
                break
            except StartFailed as error:
                # An engine takes a moment to bring the container up.
                if not self._pause(deadline):
                    return f"could not start: {error}"
        command.start(subprocess.DEVNULL, _LOG, _LOG)
        while (code := command.exit_code) is None:
            if not self._pause(deadline):
                command.end()
                return f"ran past its timeout of {hook.timeout_s:g} s"
        return f"exited with {code}" if code else None

    def _pause(self, deadline: float) -> bool:
        if self._abandoned or time.monotonic() >= deadline:
            return False
        time.sleep(POLL_S)
        return True
