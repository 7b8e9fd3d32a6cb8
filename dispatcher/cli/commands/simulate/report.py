"""The results of `simulate`: a table, JSON, and a schedule."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict

from dispatcher.cli import describe
from dispatcher.cli.terminal import table
from dispatcher.client.replies import Json
from dispatcher.model.container import Outcome
from dispatcher.simulation.planning.comparison import Trial
from dispatcher.simulation.planning.figures import Figures
from dispatcher.simulation.replay import Schedule

CAUSES_SHOWN = 8
IDS_SHOWN = 5


def side_by_side(trials: Sequence[Trial]) -> list[str]:
    first = trials[0].figures

    def row(title: str, cell: Callable[[Figures], object]) -> list[object]:
        return [title, *(cell(trial.figures) for trial in trials)]

    def cost(figures: Figures) -> str:
        compared = figures is not first and first.cost
        return _money(figures.cost) + (
            f" ({figures.cost / first.cost - 1:+.0%})" if compared else ""
        )

    rows: list[Sequence[object]] = [
        ["SETTINGS", *(trial.label for trial in trials)],
        row("cost", cost),
        row("mean wait", lambda f: describe.elapsed(f.mean_wait_s)),
        row("p95 wait", lambda f: describe.elapsed(f.p95_wait_s)),
        row("makespan", lambda f: describe.elapsed(f.makespan_s)),
        row("vCPU use", lambda f: f"{f.vcpu_use:.0%}"),
        row("RAM use", lambda f: f"{f.ram_use:.0%}"),
        row("instances", lambda f: f"{f.instances:,}"),
        row("most at once", lambda f: f"{f.peak_instances:,}"),
        row("tasks run", lambda f: f"{f.tasks_run:,}"),
    ]
    if len(first.mean_wait_s_by_user) > 1:
        rows.insert(4, row("median user's wait", lambda f: describe.elapsed(f.median_user_wait_s)))
    if any(trial.spot_saving is not None for trial in trials):
        rows += [
            ["spot saving", *map(_saving, trials)],
            row("attempts preempted", lambda f: f"{f.preempted_attempts:,}"),
            row("vCPU-hours lost", lambda f: f"{f.lost_vcpu_hours:,.2f}"),
        ]
    return table(rows)


def _money(amount: float) -> str:
    return f"{amount:,.2f}" if abs(amount) >= 1 else f"{amount:.4f}"


def _saving(trial: Trial) -> str | None:
    if trial.spot_saving is None:
        return None
    on_demand = trial.figures.cost + trial.spot_saving
    return f"{_money(trial.spot_saving)} ({trial.spot_saving / (on_demand or 1):.0%})"


def as_json(trial: Trial) -> Json:
    return {
        "settings": trial.label,
        **asdict(trial.figures),
        "spot_saving": trial.spot_saving,
        "not_run": trial.schedule.not_run,
    }


def not_run(trials: Sequence[Trial]) -> Iterator[str]:
    """Trials that left out the same tasks for the same reasons are told once."""
    labels: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for trial in trials:
        if trial.schedule.not_run:
            labels.setdefault(tuple(trial.schedule.not_run.items()), []).append(trial.label)
    for reasons, among in labels.items():
        where = f" with {'; '.join(among)}" if len(among) < len(trials) else ""
        yield f"{describe.count(len(reasons), 'task')} did not run{where}:"
        causes: dict[str, list[str]] = {}
        dependents = []
        for task, why in reasons:
            if why.startswith(Outcome.DEPENDENCY_FAILED):
                dependents.append(task)
            else:
                causes.setdefault(why, []).append(task)
        yield from (f"  {_ids(ids)}: {why}" for why, ids in list(causes.items())[:CAUSES_SHOWN])
        if len(causes) > CAUSES_SHOWN:
            yield f"  and {len(causes) - CAUSES_SHOWN:,} more causes; --json lists them all"
        if dependents:
            yield f"  {_ids(dependents)}: after a task that did not run"


def _ids(ids: Sequence[str]) -> str:
    more = f" and {len(ids) - IDS_SHOWN:,} more" if len(ids) > IDS_SHOWN else ""
    return ", ".join(ids[:IDS_SHOWN]) + more


def schedule_text(schedule: Schedule) -> str:
    rows: list[Json] = [
        {
            "instance": lease.instance,
            "type": lease.instance_type.name,
            "created_s": lease.created_s,
            "destroyed_s": lease.destroyed_s,
        }
        for lease in schedule.leases
    ]
    rows += [
        {"container": r.task, "instance": r.instance, "start_s": r.start_s, "end_s": r.end_s}
        | ({} if r.outcome is Outcome.EXITED else {"outcome": r.outcome})
        for r in schedule.executions
    ]
    return "".join(json.dumps(row) + "\n" for row in rows)
