"""What a supervisor looks after beside a command: its hooks, its stdin and its inactivity."""

from __future__ import annotations

import os
from contextlib import ExitStack

from crunch_run.inside.activity import Clock
from crunch_run.inside.hooks import HookRun
from crunch_run.inside.stdin import Holder
from crunch_run.job import Job
from crunch_run.protocol import Json, result
from crunch_run.state.directory import Directory

TEND_INTERVAL_S = 0.25


class Companions:
    def __init__(self, directory: Directory, job: Job, log_fd: int, cleanup: ExitStack) -> None:
        self.job = job
        """With the path of its stdin."""
        self.stdin_fd: int | None = None
        self.interval_s = TEND_INTERVAL_S
        self.notes: list[str] = []
        self._directory = directory
        self._log_fd = log_fd
        self._holder: Holder | None = None
        self._hooks: HookRun | None = None
        self._moment = ""
        self._clock: Clock | None = None
        if job.inactivity_s:
            self._clock = Clock(directory.attempt(job.attempt), job.inactivity_s)
            cleanup.callback(self._clock.close)
        if job.stdin_timeout_s is not None:
            self._holder = Holder(directory.attempt(job.attempt), job.stdin_timeout_s)
            cleanup.callback(self._holder.close)
            self.stdin_fd = os.open(self._holder.path, os.O_RDONLY)
            cleanup.callback(os.close, self.stdin_fd)
            self.job = job._replace(stdin=self._holder.path)

    def begin(self, moment: str) -> None:
        self.abandon()
        if hooks := self.job.hooks.get(moment):
            self._moment = moment
            self._hooks = HookRun(self._directory, self.job.attempt, moment, hooks, self._log_fd)

    @property
    def hooks_run(self) -> bool:
        if self._hooks:
            self._hooks.poll()
        return self._hooks is not None and not self._hooks.over

    def tend(self) -> Json | None:
        """While the command runs. Return the result, if it must be ended."""
        if self._hooks and not self.hooks_run:
            failure, self._hooks = self._hooks.failure, None
            if failure:
                return result("start_failed", failure)
        if self._clock and not self._hooks and self._clock.has_run_out():
            message = f"it had no exec or cp for {self.job.inactivity_s:g} s"
            return {**result("cancelled", message), "inactive": True}
        cause = self._holder.tend() if self._holder else None
        return result("cancelled", cause) if cause else None

    def abandon(self) -> None:
        hooks, self._hooks = self._hooks, None
        if hooks and hooks.abandon():
            self.notes.append(f"hooks.{self._moment} did not finish")
        elif hooks and hooks.failure:
            self.notes.append(hooks.failure)

    def annotate(self, ended: Json) -> None:
        message = "; ".join(filter(None, [ended["message"], *self.notes]))
        ended["message"] = result(ended["outcome"], message)["message"]
