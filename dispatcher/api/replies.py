"""Containers and workers as the native routes show them."""

import time
from datetime import UTC, datetime
from functools import lru_cache

from dispatcher.model.container import Attempt, Container, Hook, Hooks
from dispatcher.model.files import Input
from dispatcher.model.resources import CENTI
from dispatcher.model.type_labels import labels_of
from dispatcher.scheduler.scheduler import Scheduler
from dispatcher.worker.views import WorkerView

Json = dict[str, object]


@lru_cache(8192)  # A submission's containers share theirs, and each listing repeats a fleet's.
def timestamp(epoch_s: float | None) -> str | None:
    if epoch_s is None:
        return None
    moment = datetime.fromtimestamp(epoch_s, UTC)
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")


def vcpus(centi_cpus: int) -> float:
    return centi_cpus / CENTI if centi_cpus % CENTI else centi_cpus // CENTI


def container_reply(container: Container, scheduler: Scheduler) -> Json:
    spec, step, now = container.spec, container.spec.steps[0], time.time()
    last = container.attempts[-1] if container.attempts else None
    return {
        "uuid": container.uuid,
        "user": container.owner,
        "submission": container.submission,
        "name": spec.name,
        "image": step.image,
        "command": step.command,
        "env": dict(step.env),
        "vcpus": vcpus(spec.resources.centi_cpus),
        "ram": spec.resources.ram_bytes,
        "scratch": spec.resources.scratch_bytes,
        "gpus": spec.resources.gpus,
        "cpu_bind": spec.cpu_bind,
        "preemptible": spec.preemptible,
        "timeout": spec.timeout_s,
        "priority": spec.priority,
        "after": spec.after,
        "after_any": spec.after_any,
        "row": spec.row,
        "rerun_of": container.rerun_of,
        "retries": spec.retries,
        "ram_max": spec.ram_max_bytes,
        "max_attempts": spec.max_attempts,
        "labels": dict(spec.labels),
        "requires": dict(spec.requires),
        "environment": spec.environment,
        "sandbox": spec.inactivity_s is not None,
        "inactivity_timeout": spec.inactivity_s,
        "network": spec.network,
        "ports": spec.ports,
        "ulimits": {name: {"soft": s, "hard": h} for name, (s, h) in spec.ulimits.items()},
        "inputs": [_input_reply(entry) for entry in spec.inputs],
        "outputs": [{"path": o.path, "url": o.url, "optional": o.optional} for o in spec.outputs],
        "collected": [
            {"path": c.path, "url": c.url, "files": c.files, "bytes": c.size_bytes}
            for c in (last.result.collected if last and last.result else ())
        ],
        "secrets": spec.secrets,
        "stdin": spec.stdin,
        "hooks": hooks_reply(spec.hooks),
        "state": container.state,
        "outcome": container.outcome,
        "end_reason": _end_reason(container),
        "exit_code": container.exit_code,
        "message": container.message,
        "scheduling_status": "" if container.state.final else scheduler.status(container),
        "instance": last.instance if last else None,
        "cost": sum((_cost(attempt, now) for attempt in container.attempts), 0.0),
        "created_at": timestamp(container.created_at),
        "started_at": timestamp(last.started_at) if last else None,
        "finished_at": timestamp(container.finished_at),
        "attempts": [
            _attempt_reply(attempt, number, now)
            for number, attempt in enumerate(container.attempts, start=1)
        ],
    }


def instance_reply(view: WorkerView) -> Json:
    return {
        "id": view.instance_id,
        "cloud": view.cloud,
        "owned": view.instance_type.owned,
        "address": view.address,
        "instance_type": view.instance_type.name,
        "provider_type": view.instance_type.provider_type,
        "price": view.instance_type.price,
        "labels": labels_of(view.instance_type),
        "state": view.state,
        "idle_behavior": view.intent,
        "user": view.user,
        "vcpus": view.instance_type.vcpus,
        "ram": view.instance_type.ram_bytes,
        "used_vcpus": vcpus(view.used.centi_cpus),
        "used_ram": view.used.ram_bytes,
        "containers": view.containers,
        "created_at": timestamp(view.created_at),
        "last_busy": timestamp(view.last_busy_at),
        "problem": view.problem,
        "reason": view.reason,
        "history": [
            {"at": timestamp(move.at), "state": move.state, "reason": move.reason}
            for move in view.history
        ],
    }


def _end_reason(container: Container) -> str | None:
    result = container.attempts[-1].result if container.attempts else None
    return "inactivity" if container.outcome and result and result.inactive else container.outcome


def hooks_reply(hooks: Hooks | None) -> dict[str, object] | None:
    if hooks is None:
        return None
    return {"after_start": _replies(hooks.after_start), "before_stop": _replies(hooks.before_stop)}


def _replies(hooks: tuple[Hook, ...]) -> list[dict[str, object]]:
    return [
        {"command": hook.command, "mandatory": hook.mandatory, "timeout": hook.timeout_s}
        for hook in hooks
    ]


def _input_reply(entry: Input) -> Json:
    source = {"content": entry.content} if entry.url is None else {"url": entry.url}
    return {"path": entry.path, **source, "optional": entry.optional}


def _attempt_reply(attempt: Attempt, number: int, now: float) -> Json:
    result = attempt.result
    return {
        "id": attempt.id,
        "number": number,
        "instance": attempt.instance,
        "instance_type": attempt.instance_type,
        "reason": attempt.reason,
        "ram": attempt.ram_bytes,
        "cores": [{"core": n, "vcpus": vcpus(pieces)} for n, pieces in attempt.cores],
        "outcome": result.outcome if result else None,
        "exit_code": result.exit_code if result else None,
        "message": result.message if result else "",
        "stdout_bytes": result.stdout_bytes if result else None,
        "stderr_bytes": result.stderr_bytes if result else None,
        "peak_ram": result.peak_ram_bytes if result else None,
        "cpu_seconds": result.cpu_s if result else None,
        "image_digest": result.image_digest if result else None,
        "cost": _cost(attempt, now),
        "locked_at": timestamp(attempt.locked_at),
        "started_at": timestamp(attempt.started_at),
        "finished_at": timestamp(attempt.finished_at),
    }


def _cost(attempt: Attempt, now: float) -> float:
    end = now if attempt.finished_at is None else attempt.finished_at
    if attempt.earlier:
        return sum(s.price * max(0.0, min(s.end, end) - s.start) for s in attempt.spans()) / 3600
    return attempt.price * max(0.0, end - attempt.locked_at) / 3600
