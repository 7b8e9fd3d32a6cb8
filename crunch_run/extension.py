"""What a supervisor looks after beside a command, such as its hooks or its stdin."""

from __future__ import annotations

import math

from crunch_run.engines.protocol import Engine
from crunch_run.job import Job, Result, Step

POLL_INTERVAL_S = 0.25


class Extension:
    """`Execution` calls these on each of a job's extensions, in the order in which they stand.

    All but the last come for each step. None of them may block.
    """

    stdin_fd: int | None = None
    """Set to give the present step's command this as its stdin."""
    interval_s = math.inf
    """The longest that the supervisor may wait between calls of `check` or `delays_stop`."""

    def before_step(self, job: Job, step: Step) -> Job:
        """Return the job as the engine should see it. May raise as `Engine.prepare` does."""
        return job

    def command_started(self, at: float) -> None:
        pass

    def wake(self) -> None:
        """Another process has changed the attempt's files. This may come at any time."""

    def check(self, engine: Engine) -> Result | None:
        """Called while the command runs. Return a result to have the command ended with it."""
        return None

    def before_stop(self) -> None:
        """The command is about to get TERM."""

    def delays_stop(self) -> bool:
        """Whether that TERM should wait. It waits for one grace period at most."""
        return False

    def command_over(self) -> None:
        """The command has ended, never started, or gets TERM now. This may come twice."""

    def after_step(self, exit_code: int | None) -> None:
        """None of the step's processes is left. This comes even if `before_step` did not."""

    def finish(self, result: Result) -> Result:
        """The logs are closed. Return the result, with anything that should be added."""
        return result
