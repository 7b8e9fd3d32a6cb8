"""A supervisor's part in binding and resizing: it keeps its command's limits as they should be."""

from __future__ import annotations

import math
from contextlib import suppress

from crunch_run.engines.protocol import Engine
from crunch_run.errors import EngineBroken, NotRunning, StartFailed
from crunch_run.extension import Extension
from crunch_run.job import Job, Result, Size, Step
from crunch_run.state import bindings, diagnostics
from crunch_run.state.directory import Directory

RETRY_S = 0.1
FAILURES = (StartFailed, EngineBroken, OSError)


class Resizer(Extension):
    """Binds the job's cores, keeps it off those of others, and carries out resizes when woken."""

    def __init__(self, directory: Directory, job: Job) -> None:
        self._directory = directory
        self.job = job
        """With the size and the CPUs that the engine was last given."""

    def before_step(self, job: Job, step: Step) -> Job:
        own = self.job.cores
        if own:
            bindings.bind(self._directory, job.attempt, own)
        if self._is_confined():
            self.job = self.job._replace(cpus=bindings.cpus_for(self._directory, own))
        return self.job

    def wake(self) -> None:
        self.interval_s = 0

    def check(self, engine: Engine) -> None:
        if self.interval_s == math.inf:
            return
        # Imported late, as most attempts are never woken.
        from crunch_run.state import resizes

        self.interval_s = math.inf
        try:
            for stem, size in resizes.waiting(self._directory.attempt(self.job.attempt)).items():
                resizes.settle(stem, self._resize(engine, size))
            self._move(engine)
        except NotRunning:
            self.interval_s = RETRY_S
        except FAILURES as error:
            diagnostics.leave(self._directory, f"attempt {self.job.attempt}: {error}")

    def finish(self, result: Result) -> Result:
        if self.job.cores:
            bindings.release(self._directory, self.job.attempt)
        return result

    def _is_confined(self) -> bool:
        return bool(self.job.cores or self.job.cpus) or bindings.any_bound(self._directory)

    def _move(self, engine: Engine) -> None:
        if self._is_confined():
            moved = self.job._replace(cpus=bindings.cpus_for(self._directory, self.job.cores))
            if moved.cpus != self.job.cpus:
                engine.move(moved.cpus)
                self.job = moved

    def _resize(self, engine: Engine, size: Size) -> str | None:
        """Return why it was refused."""
        old, cores = self.job, size.cores
        resources = old.resources._replace(centi_cpus=size.centi_cpus, ram_bytes=size.ram_bytes)
        new = old._replace(resources=resources, cores=cores)
        try:
            if old.cores or cores:
                bindings.bind(self._directory, old.attempt, cores)
            if cores or self._is_confined():
                new = new._replace(cpus=bindings.cpus_for(self._directory, cores))
            engine.resize(old, new)
        except (NotRunning, *FAILURES) as error:
            if old.cores or cores:
                with suppress(*FAILURES):
                    bindings.bind(self._directory, old.attempt, old.cores)
            if isinstance(error, NotRunning):
                raise
            return getattr(error, "strerror", None) or str(error)
        self.job = new
        return None
