"""What a node does when its engine does not work."""

from __future__ import annotations

import subprocess

from crunch_run.engines.client import client_environment
from crunch_run.job import Job
from crunch_run.state import diagnostics
from crunch_run.state.directory import Directory

HOOK_TIMEOUT_S = 60.0


def declare(directory: Directory, job: Job, reason: str) -> None:
    """The first attempt to find the fault runs the hook; its result waits for that."""
    if not directory.mark_broken(reason) or not job.broken_node_hook:
        return
    env = {**client_environment(job.engine_environment), "CRUNCH_BROKEN_REASON": reason}
    try:
        subprocess.run(
            ["/bin/sh", "-c", job.broken_node_hook],
            env=env,
            cwd=directory.path,
            timeout=HOOK_TIMEOUT_S,
            check=True,
        )
    except subprocess.CalledProcessError as error:
        diagnostics.leave(directory, f"the broken-node hook exited with {error.returncode}")
    except subprocess.TimeoutExpired:
        diagnostics.leave(directory, f"the broken-node hook ran past {HOOK_TIMEOUT_S:g} s")
    except (OSError, ValueError) as error:
        diagnostics.leave(directory, f"cannot run the broken-node hook: {error}")
