"""Running one attempt's steps, inside a supervisor, until none of their processes is left."""

from __future__ import annotations

import errno
import math
import os
import select
import signal
import subprocess
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING

from crunch_run import marks, processes
from crunch_run.engines.process_setup import apply_limits
from crunch_run.engines.protocol import AttemptContext, Engine, Launch, StepUsage, Workspace
from crunch_run.engines.registry import engine_for
from crunch_run.errors import EngineBroken, StartFailed, StepLost
from crunch_run.job import Job, Step
from crunch_run.protocol import STREAMS, Json, result
from crunch_run.signals import WAKE, Signals
from crunch_run.state import bindings, diagnostics, logs, spot
from crunch_run.state.directory import Directory
from crunch_run.state.pidfile import Pidfile
from crunch_run.supervising.termination import Termination, end_orphans
from crunch_run.supervising.usage import Usage, with_child

if TYPE_CHECKING:
    from crunch_run.inside.companions import Companions
    from crunch_run.supervising.series import Series
    from crunch_run.supervising.sizer import Sizer

NODE_ERRORS = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EIO)


class Execution:
    def __init__(self, directory: Directory, job: Job, pidfile: Pidfile, signals: Signals) -> None:
        self._directory = directory
        self._job = job
        self._pidfile = pidfile
        self._signals = signals
        self._path = directory.attempt(job.attempt)
        facts = pidfile.facts()
        self._mark: int = facts["mark"]
        self._cancelled = "kill" in facts
        self._notice = spot.notice(directory)
        self._began: float | None = None
        self._deadline = math.inf
        self._usage = Usage()
        self._reaped = StepUsage()
        self._captures: list[logs.Capture] = []
        self._poll = select.poll()
        self._poll.register(signals.fd, select.POLLIN)
        self._command: subprocess.Popen[bytes] | None = None
        self._exit_code: int | None = None
        self._companions: Companions | None = None
        self._series: Series | None = None
        self._sizer: Sizer | None = None
        self._woken = False
        self._spawned_at = 0.0
        self._allowance_s = math.inf if job.timeout_s is None else job.timeout_s
        self._warning = ""

    def run(self) -> Json:
        with ExitStack() as cleanup:
            ended = self._run_steps(cleanup)
        if self._sizer:
            self._sizer.release()
        if self._companions:
            self._companions.annotate(ended)
        if self._pidfile.has("visited"):
            from crunch_run.inside.exec_command import end_exec_commands

            end_exec_commands(self._mark)
        for capture in self._captures:
            if capture.error:
                ended = self._node_fault("lost", "cannot store the log", capture.error)
        ended.update(logs.sizes(self._path), exit_code=self._exit_code)
        if self._began is not None:
            ended.update(self._usage.fields(), runtime_s=time.monotonic() - self._began)
        if self._series:
            ended["steps"] = self._series.rows()
        return ended

    def _run_steps(self, cleanup: ExitStack) -> Json:
        context: AttemptContext | None = None
        for step in self._job.steps:
            self._exit_code = None
            if interruption := self._interruption():
                return interruption
            try:
                context = context or self._set_up(cleanup)
                if self._series:
                    ended = self._run_in_series(step, context, self._series)
                else:
                    ended = self._run_step(step, context)
            except StartFailed as error:
                self._exit_code = None
                return self._interruption() or result("start_failed", str(error))
            except StepLost as error:
                self._exit_code = None
                return result("lost", str(error))
            except EngineBroken as error:
                self._exit_code = None
                return self._engine_fault(error)
            except OSError as error:
                self._exit_code = None
                return self._node_fault("start_failed", "cannot start the command", error)
            if ended:
                return ended
            if step.ignore_error:
                self._exit_code = 0
            elif self._exit_code:
                break
        return result("exited", self._warning)

    def _run_in_series(self, step: Step, context: AttemptContext, series: Series) -> Json | None:
        if self._began is not None:
            # The clock stops, so that a later step's pull does not use up the timeout either.
            self._allowance_s, self._deadline = self._deadline - time.monotonic(), math.inf
        self._command = exit_code = None
        try:
            with series.around(step):
                ended = self._run_step(step, context)
            exit_code = self._exit_code
        finally:
            if self._command:
                series.record(exit_code, self._spawned_at)
        return ended

    def _run_step(self, step: Step, context: AttemptContext) -> Json | None:
        """None if the command ran to its end."""
        engine = engine_for(self._job, step, self._path)
        if step.image is not None and not (self._series and self._pidfile.has("has_image")):
            self._pidfile.add(has_image=True)
        job = self._job._replace(stdin=step.stdin) if step.stdin else self._job
        self._command, self._reaped = None, StepUsage()
        grace_s = self._job.kill_grace_s
        termination: Termination | None = None
        try:
            launch = engine.prepare(self._on_its_cores(job), step, context)
            if interruption := self._interruption():
                return interruption
            self._spawn(launch)
            if self._companions:
                self._companions.begin("after_start")
            interruption = self._await_command(engine)
            if self._companions and interruption:
                self._run_stop_hooks(self._companions)
            termination = Termination(self._pidfile, grace_s)
            if interruption and engine.stop():
                self._await_stop(engine, termination)
            if step.image is not None:
                # The engine may read its own complaint from the log.
                self._wait(0)
            usage = engine.conclude(None if interruption else self._exit_code)
            if usage.exit_code is not None:
                self._exit_code = usage.exit_code
            self._usage.add(usage)
            if job.mirror is not None:
                interruption = self._rescue_outputs(engine, interruption)
        finally:
            if self._companions:
                self._companions.abandon()
            self._usage.image_digest = engine.image_digest or self._usage.image_digest
            self._clear(engine, termination or Termination(self._pidfile, grace_s))
        if step.image is None:
            self._usage.add(self._reaped)
        if not interruption and usage.oom:
            return self._out_of_memory()
        return interruption

    def _out_of_memory(self) -> Json | None:
        limit_mib = (self._sizer.job if self._sizer else self._job).resources.get(
            "ram_bytes", 0
        ) / 2**20
        cause = f"it needed more than its {limit_mib:,.0f} MiB of RAM"
        if self._exit_code:
            return result("oom", cause)
        self._warning = (
            f"warning: {cause}, and the kernel killed one of its processes, "
            "so its results may be incomplete"
        )
        return None

    def _rescue_outputs(self, engine: Engine, interruption: Json | None) -> Json | None:
        """The command is over, so the timeout has no say; and if it failed, that is the news."""
        deadline, self._deadline = self._deadline, math.inf
        try:
            if not self._is_interrupted():
                engine.rescue_outputs()
        except (StartFailed, OSError) as error:
            if not (interruption or self._exit_code):
                own = isinstance(error, StartFailed)
                failed = result("staging_failed" if own else "lost", f"its outputs: {error}")
                return self._interruption() or failed
        finally:
            stopped, self._deadline = self._interruption(), deadline
        return interruption or stopped

    def _clear(self, engine: Engine, termination: Termination) -> None:
        """A command's result stands even if its container cannot be removed."""
        try:
            engine.remove()
        except (EngineBroken, OSError) as error:
            self._declare_broken(error)
            end_orphans(self._directory, self._path, self._pidfile, 0)
        self._end_remains(termination)

    def _set_up(self, cleanup: ExitStack) -> AttemptContext:
        workspace = Workspace(f"{self._path}/work", f"{self._path}/tmp")
        for path in workspace:
            if not os.access(path, os.F_OK):  # It may hold inputs, or come from a spare.
                os.mkdir(path)
        for stream in STREAMS:
            capture = logs.Capture(f"{self._path}/{stream}", self._job.max_log_bytes)
            cleanup.callback(capture.close)
            self._captures.append(capture)
            self._poll.register(capture.source, select.POLLIN)
        marks.apply(self._mark)
        if self._job.hooks or self._job.inactivity_s or self._job.stdin_timeout_s is not None:
            from crunch_run.inside.companions import Companions

            log_fd = self._captures[1].sink
            self._companions = Companions(self._directory, self._job, log_fd, cleanup)
            self._job = self._companions.job
        if self._job.mirror is not None or len(self._job.steps) > 1:
            from crunch_run.supervising.series import Series

            self._series = Series(self._job, workspace.work, self._captures)
        gpus: list[str] = []
        if self._job.resources.get("gpus"):
            from crunch_run.engines.gpus import allocate

            gpus = allocate(self._directory, self._job, self._pidfile, cleanup)
        return AttemptContext(self._directory, workspace, self._mark, gpus, self._is_interrupted)

    def _spawn(self, launch: Launch) -> None:
        program = launch.argv[0].decode(errors="replace")
        stdin = self._companions.stdin_fd if self._companions else None
        if self._series and self._series.stdin_fd is not None:
            stdin = self._series.stdin_fd
        now = self._spawned_at = time.monotonic()
        try:
            self._command = subprocess.Popen(
                launch.argv,
                env={**launch.env, marks.VARIABLE.encode(): b"%d" % self._mark},
                cwd=launch.cwd,
                stdin=stdin,
                stdout=self._captures[0].sink,
                stderr=self._captures[1].sink,
                start_new_session=True,
                preexec_fn=(lambda: apply_limits(launch))
                if launch.ulimits or launch.cpus
                else None,
            )
        except (ValueError, subprocess.SubprocessError) as error:
            raise StartFailed(f"cannot run {program!r}: {error}") from None
        except OSError as error:
            if error.errno in NODE_ERRORS:
                raise
            raise StartFailed(f"cannot run {program!r}: {error.strerror}") from None
        # The clock starts here, so that a pull does not use up the timeout.
        if self._began is None:
            self._began = now
        self._deadline = now + self._allowance_s

    def _await_command(self, engine: Engine) -> Json | None:
        while True:
            tend_s = self._companions.interval_s if self._companions else math.inf
            if self._woken:
                tend_s = min(tend_s, again_s := self._sized().tend(engine))
                self._woken = again_s < math.inf
            self._wait(min(self._deadline - time.monotonic(), engine.watch(), tend_s))
            self._reap()
            # At a shutdown the command gets TERM when we do, and its exit is no true result.
            if self._exit_code is not None and not self._signals.terminated:
                return None
            if interruption := self._interruption():
                return interruption
            if self._companions and (interruption := self._companions.tend()):
                return interruption

    def _on_its_cores(self, job: Job) -> Job:
        if self._sizer or job.cores or bindings.any_bound(self._directory):
            return self._sized().before_step(job)
        return job

    def _sized(self) -> Sizer:
        from crunch_run.supervising.sizer import Sizer

        self._sizer = self._sizer or Sizer(self._directory, self._job)
        return self._sizer

    def _run_stop_hooks(self, companions: Companions) -> None:
        """Together they get one grace period, so they can delay a kill but not prevent it."""
        if self._signals.terminated:
            return
        companions.begin("before_stop")
        allowance = Termination(self._pidfile, self._job.kill_grace_s)
        while self._exit_code is None and companions.hooks_run and not allowance.overdue:
            if self._notice:
                allowance.shorten(self._notice.grace_s / 2)
            self._wait(min(allowance.grace_left_s, companions.interval_s))
            self._reap()
        companions.abandon()

    def _await_stop(self, engine: Engine, termination: Termination) -> None:
        while self._exit_code is None and not termination.overdue:
            if self._notice:
                termination.shorten(self._notice.grace_s)
            self._wait(min(termination.grace_left_s, engine.watch()))
            self._reap()

    def _is_interrupted(self) -> bool:
        self._wait(0)
        return self._interruption() is not None

    def _interruption(self) -> Json | None:
        if self._cancelled:
            return result("cancelled")
        if self._notice:
            return self._notice.result()
        if self._signals.terminated:
            return result("lost", "its supervisor was told to stop")
        if any(capture.error for capture in self._captures):
            return result("lost")
        if time.monotonic() >= self._deadline:
            return result("timeout", f"ran past its timeout of {self._job.timeout_s:g} s")
        return None

    def _end_remains(self, termination: Termination) -> None:
        signal_at = 0.0
        while self._reap():
            if self._notice:
                termination.shorten(self._notice.grace_s)
            if time.monotonic() >= signal_at:
                me = processes.identify(os.getpid())
                pause_s = termination.signal_remaining(
                    processes.descendants([me], processes.snapshot())
                )
                signal_at = time.monotonic() + pause_s
            self._wait(signal_at - time.monotonic())

    def _reap(self) -> bool:
        """Return whether children remain. A subreaper with no child has no descendant."""
        while True:
            try:
                pid, wait_status, used = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            self._reaped = with_child(self._reaped, used)
            command = self._command
            if command and command.returncode is None and pid == command.pid:
                code = command.returncode = os.waitstatus_to_exitcode(wait_status)
                self._exit_code = code if code >= 0 else 128 - code

    def _wait(self, seconds: float) -> None:
        """Wait for a signal or for output, but no longer than this."""
        ready = dict(self._poll.poll(min(max(seconds, 0), 3600) * 1000))
        for capture in self._captures:
            if capture.source in ready:
                capture.pump()
        if self._signals.fd in ready and {WAKE, signal.SIGTERM} & {*self._signals.take()}:
            self._woken = True
            self._cancelled = "kill" in self._pidfile.facts()
            self._notice = spot.notice(self._directory)

    def _engine_fault(self, error: EngineBroken) -> Json:
        self._declare_broken(error)
        outcome = "start_failed" if self._command is None else "lost"
        return self._interruption() or result(outcome, str(error), node_fault=True)

    def _declare_broken(self, error: Exception) -> None:
        from crunch_run.supervising import broken_node

        diagnostics.leave(self._directory, f"attempt {self._job.attempt}: {error}")
        broken_node.declare(self._directory, self._job, str(error))
        self._end_remains(Termination(self._pidfile, 0))

    def _node_fault(self, outcome: str, what: str, error: OSError) -> Json:
        self._directory.note_fault(error)
        diagnostics.leave(self._directory, f"attempt {self._job.attempt}: {what}: {error}")
        return result(outcome, f"{what}: {error.strerror}", node_fault=True)
