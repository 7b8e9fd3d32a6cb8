"""What a supervisor does around each step, for a job that is more than one plain command."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from crunch_run.engines import mirror
from crunch_run.errors import StartFailed
from crunch_run.job import Job, Step
from crunch_run.state.logs import Capture


class _Ran(NamedTuple):
    exit_code: int | None
    started_at: float
    ended_at: float
    log_ends: list[int]


class Series:
    def __init__(self, job: Job, root: str, captures: Sequence[Capture]) -> None:
        self.stdin_fd: int | None = None
        self._job = job
        self._root = root
        self._captures = captures
        self._ran: list[_Ran] = []
        if job.mirror is not None:
            if any(step.image is None for step in job.steps):
                raise StartFailed(
                    "a volume, or a file or workdir at an absolute path, needs an image: "
                    "a plain process sees the node's own files"
                )
            mirror.prepare(root, job)

    @contextmanager
    def around(self, step: Step) -> Iterator[None]:
        with ExitStack() as cleanup:
            self.stdin_fd = None
            if self._job.mirror is not None:
                mirror.make_workdir(self._root, self._job, step)
            if step.stdin:
                self.stdin_fd = mirror.open_stdin(self._root, step.stdin, cleanup)
            fd: int | None = None
            for capture, path in zip(self._captures, (step.stdout, step.stderr)):
                if path:
                    capture.copy = fd = mirror.open_output(self._root, path, fd, cleanup)
                cleanup.callback(capture.end_step)
            yield

    def record(self, exit_code: int | None, started_at: float) -> None:
        log_ends = [capture.taken for capture in self._captures]
        self._ran.append(_Ran(exit_code, started_at, time.monotonic(), log_ends))

    def rows(self) -> list[list[float | None]]:
        """Once the logs are closed. Rows are short, since the result must fit in a pidfile."""
        return [
            [
                ran.exit_code,
                *(round(at - self._ran[0].started_at, 3) for at in (ran.started_at, ran.ended_at)),
                *map(Capture.offset_of, self._captures, ran.log_ends),
            ]
            for ran in self._ran
        ]
