"""What a schedule costs, how long its tasks wait, and how full its instances are."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from dispatcher.model.container import Outcome
from dispatcher.model.resources import CENTI
from dispatcher.simulation.replay import Lease, Schedule, Task

LEAST_BILLED_S = 60.0

Steps = list[tuple[float, float]]
"""Each moment at which an amount changes, with what it is from then on."""


@dataclass(frozen=True, slots=True)
class Figures:
    cost: float
    mean_wait_s: float
    p95_wait_s: float
    makespan_s: float
    vcpu_use: float
    ram_use: float
    instances: int
    peak_instances: int
    tasks_run: int
    preempted_attempts: int
    lost_vcpu_hours: float
    cost_by_type: dict[str, float]
    median_user_wait_s: float
    mean_wait_s_by_user: dict[str, float]


def figures_of(tasks: Sequence[Task], schedule: Schedule) -> Figures:
    by_id = {task.id: task for task in tasks}
    done = {run.task: run for run in schedule.executions if run.outcome is Outcome.EXITED}
    lost = [run for run in schedule.executions if run.outcome is not Outcome.EXITED]
    kept_s: defaultdict[str, float] = defaultdict(float)
    for run in lost:
        kept_s[run.task] += run.kept_s
    by_user: dict[str, list[float]] = {}
    for name, run in done.items():
        task = by_id[name]
        ready_s = max([task.submit_s, *(done[parent].end_s for parent in task.after)])
        by_user.setdefault(task.user, []).append(run.start_s - ready_s - kept_s[name])
    waits = sorted(wait for own in by_user.values() for wait in own) or [0.0]
    means = {user: statistics.fmean(own) for user, own in sorted(by_user.items())}
    leases = leases_in_use(tasks, schedule)
    paid = [(lease.instance_type, _billed_s(lease)) for lease in leases]
    costs: dict[str, float] = {}
    for kind, billed_s in paid:
        costs[kind.name] = costs.get(kind.name, 0) + kind.price * billed_s / 3600
    work = [(by_id[name].resources, by_id[name].runtime_s) for name in done]
    fleet = steps((lease.created_s, lease.destroyed_s, 1) for lease in leases)
    return Figures(
        cost=math.fsum(costs.values()),
        mean_wait_s=statistics.fmean(waits),
        p95_wait_s=waits[int(0.95 * (len(waits) - 1))],
        makespan_s=_last_end_s(tasks, schedule) - tasks[0].submit_s,
        vcpu_use=sum(asked.centi_cpus / CENTI * s for asked, s in work)
        / (sum(kind.vcpus * s for kind, s in paid) or 1),
        ram_use=sum(asked.ram_bytes * s for asked, s in work)
        / (sum(kind.ram_bytes * s for kind, s in paid) or 1),
        instances=len(leases),
        peak_instances=int(max((count for _, count in fleet), default=0)),
        tasks_run=len(done),
        preempted_attempts=len(lost),
        lost_vcpu_hours=math.fsum(
            by_id[run.task].resources.centi_cpus
            / CENTI
            * (run.end_s - run.start_s - run.kept_s)
            / 3600
            for run in lost
        ),
        cost_by_type=dict(sorted(costs.items(), key=lambda item: -item[1])),
        median_user_wait_s=statistics.median(means.values() or [0.0]),
        mean_wait_s_by_user={user: mean for user, mean in means.items() if user},
    )


def leases_in_use(tasks: Sequence[Task], schedule: Schedule) -> list[Lease]:
    """Static hosts are always there, so they count from the first submit to the last end."""
    first_s, last_s = tasks[0].submit_s, _last_end_s(tasks, schedule)
    return [
        replace(lease, created_s=first_s, destroyed_s=last_s)
        if lease.instance_type.owned
        else lease
        for lease in schedule.leases
    ]


def steps(spans: Iterable[tuple[float, float, int]]) -> Steps:
    """The sum over time of amounts that each hold from a start to an end."""
    changes: Counter[float] = Counter()
    for start_s, end_s, amount in spans:
        changes[start_s] += amount
        changes[end_s] -= amount
    level = 0
    return [(at_s, level := level + change) for at_s, change in sorted(changes.items())]


def _last_end_s(tasks: Sequence[Task], schedule: Schedule) -> float:
    return max((run.end_s for run in schedule.executions), default=tasks[0].submit_s)


def _billed_s(lease: Lease) -> float:
    least_s = 0 if lease.instance_type.owned else LEAST_BILLED_S
    return max(least_s, lease.destroyed_s - lease.created_s)
