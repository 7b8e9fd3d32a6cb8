"""What a supervisor does around each step, for a job that is more than one plain command."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from crunch_run.engines import mirror
from crunch_run.errors import StartFailed
from crunch_run.extension import Extension
from crunch_run.job import Job, Result, Step, StepResult
from crunch_run.state.logs import Capture


class _Ran(NamedTuple):
    exit_code: int | None
    started_at: float
    ended_at: float
    log_ends: list[int]


class Steps(Extension):
    """Opens the files that each step names in the mirror, and notes how each step ended."""

    def __init__(self, job: Job, root: str, captures: Sequence[Capture]) -> None:
        self._root = root
        self._captures = captures
        self._ran: list[_Ran] = []
        self._files = ExitStack()
        self._started_at: float | None = None
        if job.mirror is not None:
            if any(step.image is None for step in job.steps):
                raise StartFailed(
                    "a volume, or a file or workdir at an absolute path, needs an image: "
                    "a plain process sees the node's own files"
                )
            mirror.prepare(root, job)

    def before_step(self, job: Job, step: Step) -> Job:
        if job.mirror is not None:
            mirror.make_workdir(self._root, job, step)
        if step.stdin:
            self.stdin_fd = mirror.open_stdin(self._root, step.stdin, self._files)
        fd: int | None = None
        for capture, path in zip(self._captures, (step.stdout, step.stderr)):
            if path:
                capture.copy = fd = mirror.open_output(self._root, path, fd, self._files)
            self._files.callback(capture.end_step)
        return job

    def command_started(self, at: float) -> None:
        self._started_at = at

    def after_step(self, exit_code: int | None) -> None:
        self._files.close()
        if self._started_at is not None:
            log_ends = [capture.taken for capture in self._captures]
            self._ran.append(_Ran(exit_code, self._started_at, time.monotonic(), log_ends))
        self.stdin_fd = self._started_at = None

    def finish(self, result: Result) -> Result:
        return result._replace(steps=[*map(self._result_of, self._ran)])

    def _result_of(self, ran: _Ran) -> StepResult:
        # Rounded, since the whole result must fit in a pidfile.
        first = self._ran[0].started_at
        start_s, end_s = round(ran.started_at - first, 3), round(ran.ended_at - first, 3)
        log_ends = map(Capture.offset_of, self._captures, ran.log_ends)
        return StepResult(ran.exit_code, start_s, end_s, *log_ends)
