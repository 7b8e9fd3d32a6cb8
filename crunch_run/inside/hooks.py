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
from crunch_run.engines.protocol import Engine
from crunch_run.errors import StartFailed
from crunch_run.extension import POLL_INTERVAL_S, Extension
from crunch_run.inside.exec_command import ExecCommand
from crunch_run.job import Hook, Job, Result
from crunch_run.state import save_requests
from crunch_run.state.directory import Directory

POLL_S = 0.02
SAVING = "before_checkpoint"
_LOG, _REPORT = 2, 1
_PASSED = b"\n"


class Hooks(Extension):
    """Runs a job's hooks, and adds to its result's message what went wrong with them."""

    interval_s = POLL_INTERVAL_S

    def __init__(self, directory: Directory, job: Job, log_fd: int) -> None:
        self._directory = directory
        self._job = job
        self._log_fd = log_fd
        self._run: _HookRun | None = None
        self._notes: list[str] = []
        self._path = directory.attempt(job.attempt)
        self._asked = ""
        """The last request of `--save` that was taken up."""
        self._stopping = False

    def are_running(self) -> bool:
        return self._run is not None and self._run.moment != SAVING

    def command_started(self, at: float) -> None:
        self._begin("after_start")

    def check(self, engine: Engine) -> Result | None:
        if self._run is None:
            if (
                SAVING in self._job.hooks
                and (asked := save_requests.asked(self._path)) != self._asked
            ):
                self._asked = asked
                self._begin(SAVING)
            return None
        if self.delays_stop():
            return None
        run, self._run = self._run, None
        if run.moment == SAVING:
            save_requests.answer(self._path, self._asked, run.failure or "")
            return None
        return Result("start_failed", run.failure) if run.failure else None

    def before_stop(self) -> None:
        """The last save follows the stop, so its hooks come first."""
        self._stopping = SAVING in self._job.hooks
        if not (self._run and self._run.moment == SAVING):
            self._begin(SAVING if self._stopping else "before_stop")

    def delays_stop(self) -> bool:
        if self._run:
            self._run.poll()
            if self._run.over and self._stopping:
                self._stopping = False
                self._begin("before_stop")
        return self._run is not None and not self._run.over

    def command_over(self) -> None:
        run, self._run = self._run, None
        if run and run.abandon():
            if run.moment != SAVING or self._stopping:
                self._notes.append(f"hooks.{run.moment} did not finish")
        elif run and run.failure:
            self._notes.append(run.failure)

    def finish(self, result: Result) -> Result:
        return result._replace(message="; ".join(filter(None, [result.message, *self._notes])))

    def _begin(self, moment: str) -> None:
        self.command_over()
        if hooks := self._job.hooks.get(moment):
            self._run = _HookRun(self._directory, self._job.attempt, moment, hooks, self._log_fd)


class _HookRun:
    """The hooks of one moment, as the supervisor sees them. Their output goes to `log_fd`."""

    def __init__(
        self, directory: Directory, attempt: str, moment: str, hooks: Sequence[Hook], log_fd: int
    ) -> None:
        self.over = False
        self.failure: str | None = None
        """Why a mandatory hook failed."""
        self.moment = moment
        self._report, sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            pid = os.fork()
            if pid == 0:
                _HookProcess(directory, attempt, moment).run(hooks, log_fd, sink)
        except OSError:
            os.close(self._report)
            raise
        finally:
            os.close(sink)
        self._process: processes.Process | None = None
        with suppress(ProcessLookupError):
            self._process = processes.identify(pid)

    def poll(self) -> None:
        if not self.over:
            with suppress(BlockingIOError):
                report = os.read(self._report, 4096) or f"hooks.{self.moment} was killed".encode()
                self.failure = None if report == _PASSED else report.decode(errors="replace")
                self._close()

    def abandon(self) -> bool:
        """Return whether any was still to finish."""
        self.poll()
        if self.over:
            return False
        if self._process:
            processes.send(self._process, signal.SIGTERM)
        self._close()
        return True

    def _close(self) -> None:
        self.over = True
        os.close(self._report)


class _HookProcess:
    def __init__(self, directory: Directory, attempt: str, moment: str) -> None:
        self._directory = directory
        self._attempt = attempt
        self._moment = moment
        self._abandoned = False
        self._timed_out = False

    def run(self, hooks: Sequence[Hook], log_fd: int, report_fd: int) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, self._abandon)
            os.dup2(log_fd, _LOG)
            os.dup2(report_fd, _REPORT)
            # Among these is the pidfile, whose lock must go when the supervisor does.
            os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
            self._note_files(whole=False)
            report = self._run_all(hooks)
            if report == _PASSED and not (self._abandoned or self._timed_out):
                self._note_files(whole=True)
            os.write(_REPORT, report)
        finally:
            os._exit(0)

    def _note_files(self, whole: bool) -> None:
        if self._moment == SAVING:
            save_requests.note_hooks(self._directory.attempt(self._attempt), whole)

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
                self._timed_out = True
                return f"ran past its timeout of {hook.timeout_s:g} s"
        return f"exited with {code}" if code else None

    def _pause(self, deadline: float) -> bool:
        if self._abandoned or time.monotonic() >= deadline:
            return False
        time.sleep(POLL_S)
        return True
