"""A supervisor's part in binding and resizing: it keeps its command's limits as they should be."""

from __future__ import annotations

import math
from contextlib import suppress

from crunch_run.engines.protocol import Engine
from crunch_run.errors import EngineBroken, NotRunning, StartFailed
from crunch_run.job import Job
from crunch_run.protocol import Json
from crunch_run.state import bindings, diagnostics, resizes
from crunch_run.state.directory import Directory

RETRY_S = 0.1
FAILURES = (StartFailed, EngineBroken, OSError)


class Sizer:
    def __init__(self, directory: Directory, job: Job) -> None:
        self._directory = directory
        self.job = job
        """With the size and the CPUs that the engine was last given."""

    def before_step(self, job: Job) -> Job:
        own = self.job.cores
        if own:
            bindings.bind(self._directory, job.attempt, own)
        cpus = bindings.cpus_for(self._directory, own) if self._is_confined() else ()
        self.job = job._replace(resources=self.job.resources, cores=own, cpus=cpus)
        return self.job

    def tend(self, engine: Engine) -> float:
        """Return the seconds after which to call again, even if nobody wakes us."""
        try:
            for stem, size in resizes.waiting(self._directory.attempt(self.job.attempt)).items():
                resizes.settle(stem, self._resize(engine, size))
            self._move(engine)
        except NotRunning:
            return RETRY_S
        except FAILURES as error:
            diagnostics.leave(self._directory, f"attempt {self.job.attempt}: {error}")
        return math.inf

    def release(self) -> None:
        if self.job.cores:
            bindings.release(self._directory, self.job.attempt)

    def _is_confined(self) -> bool:
        return bool(self.job.cores or self.job.cpus) or bindings.any_bound(self._directory)

    def _move(self, engine: Engine) -> None:
        if self._is_confined():
            moved = self.job._replace(cpus=bindings.cpus_for(self._directory, self.job.cores))
            if moved.cpus != self.job.cpus:
                engine.move(moved.cpus)
                self.job = moved

    def _resize(self, engine: Engine, size: Json) -> str | None:
        """Return why it was refused."""
        old, cores = self.job, size["cores"]
        amounts = {name: size[name] for name in ("centi_cpus", "ram_bytes")}
        new = old._replace(resources={**old.resources, **amounts}, cores=cores)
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
