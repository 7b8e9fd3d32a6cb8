"""Holds the dispatcher to `MaxVCPUs`, `MaxGPUs`, `Isolation` and bindings, by what really runs."""

import random
from collections import Counter
from dataclasses import replace

from dispatcher.config.schema import Config
from dispatcher.config.sections.users import UserSettings
from dispatcher.model.container import Spec
from dispatcher.model.instance_type import Gpu
from dispatcher.model.resources import CENTI
from dispatcher.simulation.faults.scenario import OWNERS
from dispatcher.simulation.ground_truth import CommandRun, GroundTruth

GPU_TYPE = "gpu"


def for_seed(config: Config, seed: int) -> Config:
    """Each limit holds the largest container, so that all work can end under it."""
    rng = random.Random(f"tenancy {seed}")
    if rng.random() < 0.5:
        return config
    users = {
        name: UserSettings.model_validate(
            {
                "Share": rng.choice([1, 3]),
                "MaxVCPUs": rng.choice([None, 4, 4.5]),
                "MaxGPUs": rng.choice([None, 1, 1]),
            }
        )
        for name in OWNERS
    }
    changes = {"users": users, "isolation": rng.choice(["none", "user"])}
    types = dict(config.types)
    if rng.random() < 0.5:
        types[GPU_TYPE] = replace(types["large"], name=GPU_TYPE, gpu=Gpu("cuda", device_count=2))
    dispatch = config.dispatch.model_copy(update=changes)
    return config.model_copy(update={"dispatch": dispatch, "types": types})


def with_gpu(spec: Spec, config: Config) -> Spec:
    if GPU_TYPE not in config.types or spec.preemptible or spec.resources.centi_cpus > 2 * CENTI:
        return spec
    return replace(spec, resources=spec.resources._replace(gpus=1))


class TenancyChecker:
    def __init__(self, config: Config, truth: GroundTruth) -> None:
        self._dispatch = config.dispatch
        self._require = truth.require
        self._runs: dict[str, list[CommandRun]] = {}
        self._tenants: dict[str, str] = {}

    def run_started(self, run: CommandRun, user: str) -> None:
        tenant = self._tenants.setdefault(run.instance_id, user)
        self._require(
            tenant == user or self._dispatch.isolation != "user",
            f"{run.instance_id} has served both {tenant} and {user}, against Isolation",
        )
        self._runs.setdefault(user, []).append(run)
        self._check_sizes(run, user)

    def run_resized(self, run: CommandRun) -> None:
        self._check_sizes(run, next(user for user, runs in self._runs.items() if run in runs))

    def _check_sizes(self, run: CommandRun, user: str) -> None:
        pieces: Counter[int] = Counter()
        for other in (other for runs in self._runs.values() for other in runs):
            if other.ended_at is None and other.instance_id == run.instance_id:
                pieces.update(dict(other.job.cores))
        self._require(
            all(count <= CENTI for count in pieces.values()),
            f"{run.job.container_uuid} overcommits a core of {run.instance_id}: {pieces}",
        )
        live = [other.job.spec.resources for other in self._runs[user] if other.ended_at is None]
        settings = self._dispatch.users.get(user, UserSettings())
        for key, used, most in (
            ("MaxVCPUs", sum(need.centi_cpus for need in live) / CENTI, settings.max_vcpus),
            ("MaxGPUs", sum(need.gpus for need in live), settings.max_gpus),
        ):
            self._require(
                most is None or used <= most,
                f"{run.job.container_uuid} takes {user} to {used:g}, above {key} ({most})",
            )
