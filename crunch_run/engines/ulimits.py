"""A container's `ulimits`, for engines whose command inherits them from the launch."""

from __future__ import annotations

import os
import resource

from crunch_run.engines.protocol import Launch, StartFailed
from crunch_run.job import Job

UNLIMITED = -1


def for_process(job: Job) -> tuple[tuple[int, int, int], ...]:
    chosen = []
    for name, (soft, hard) in job.ulimits.items():
        number = getattr(resource, f"RLIMIT_{name.upper()}", None)
        if number is None:
            raise StartFailed(f"ulimits.{name}: this node has no such limit")
        ceiling = resource.getrlimit(number)[1]
        if ceiling != UNLIMITED and (hard == UNLIMITED or hard > ceiling):
            raise StartFailed(f"ulimits.{name}: this node's hard limit is {ceiling}")
        chosen.append((number, soft, hard))
    return tuple(chosen)


def apply(launch: Launch) -> None:
    """For the child, between fork and exec."""
    for number, soft, hard in launch.ulimits:
        resource.setrlimit(number, (soft, hard))
    if launch.cpus:
        os.sched_setaffinity(0, launch.cpus)
