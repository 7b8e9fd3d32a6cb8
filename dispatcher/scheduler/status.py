"""Says why a container waits, in words for its owner."""

from dispatcher.model.container import Container, State
from dispatcher.scheduler.policy.buy import Prospect
from dispatcher.worker.run import Run, Stage
from dispatcher.worker.states import SHUTDOWN

NAMES_SHOWN = 3


def on_a_worker(container: Container, run: Run) -> str:
    worker = run.worker
    instance = f"instance {worker.record.instance_id}"
    if run.activity and worker.answers:
        return run.activity
    if run.stage is Stage.OVER:
        return f"collecting its result from {instance}"
    if worker.state is SHUTDOWN:
        return f"waiting for the cloud to confirm that {instance} is gone"
    if not worker.answers:
        return f"waiting for {instance} to answer: {worker.problem or 'not probed yet'}"
    if run.stuck:
        return f"out of control on {instance}, which must be destroyed first"
    if container.cancel_reason is not None:
        return "being cancelled"
    if run.pulling:
        return f"pulling its image on {instance}"
    return "" if container.state is State.RUNNING else f"starting on {instance}"


def some_of(names: list[str]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def not_runnable(container: Container) -> str:
    if container.spec.priority <= 0:
        return "held: its priority is 0"
    if container.ready:
        return f"waiting for its turn: its submission has max_running of {container.throttle}"
    count = container.unmet_dependencies
    return f"waiting for {count} earlier container{'' if count == 1 else 's'} to finish"


def in_the_backlog(prospect: Prospect | None, ahead: int) -> str:
    if prospect is not None:
        for covered, type_name in prospect.coming:
            if ahead < covered:
                return f"waiting for an instance of type {type_name} to boot"
        if prospect.held_back:
            return f"held back: {prospect.obstacle}"
        if prospect.obstacle:
            return f"waiting for an instance, with {ahead} like it ahead: {prospect.obstacle}"
        return "waiting for a running container's slot, which is cheaper than a new instance"
    return "about to be placed"
