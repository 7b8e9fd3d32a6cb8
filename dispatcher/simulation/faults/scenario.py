"""What a seed picks before anything runs: the config, the fault rates and the workload."""

import random
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, Self

from dispatcher.config.load import parse_config
from dispatcher.config.schema import Config
from dispatcher.config.sections.environments import EnvironmentSettings
from dispatcher.config.sections.users import UserSettings
from dispatcher.model.container import Spec, Step
from dispatcher.model.instance_type import Gpu
from dispatcher.model.resources import CENTI, Resources
from dispatcher.simulation.link import NEVER

FAULTS_FOR_S = 200.0
MONTH_ENDS_AT_S = 150.0
TIME_OF_DAY_AT_0 = datetime(2027, 2, 1, tzinfo=UTC).timestamp() - MONTH_ENDS_AT_S
OWNERS = ("ann", "bob")
_GPU_TYPE = "gpu"
_WARM_POOL = "quick"
_WARM_POOL_EVERY = 4
"""One seed in so many has a warm pool."""


@dataclass(slots=True)
class Rates:
    """Chances for each message, call, VM, commit or transfer."""

    ssh_fault: float = 0.08
    api_fault: float = 0.1
    api_error: float = 0.2
    throttle: float = 0.1
    lag: float = 0.5
    bad_node: float = 0.1
    slow_disk: float = 0.03
    store_error: float = 0.06
    slow_store: float = 0.03
    transfer_fault: float = 0.25
    input_rewrite: float = 0.4

    @classmethod
    def pick(cls, rng: random.Random) -> Self:
        """Many seeds lack a kind of fault altogether, so that it cannot mask the others."""
        usual = cls()
        return cls(*(getattr(usual, f.name) * rng.choice([0, 0, 0.5, 1, 2]) for f in fields(cls)))

    def heal(self) -> None:
        for field in fields(self):
            setattr(self, field.name, 0.0)


def pick_config(rng: random.Random, seed: int) -> Config:
    """Every cap affords the dearest type, so that all work can end under it."""
    config = _config(rng.random() < 0.3, rng.choice([2, 4]), rng.choice([2, 10]))
    if seed % _WARM_POOL_EVERY == 0:
        # The pool stays until the work is done, so it must starve none of that work.
        warm = EnvironmentSettings.model_validate({"Warm": 1 + seed // _WARM_POOL_EVERY % 5})
        config = with_environments(config, {_WARM_POOL: warm})
    config = _pick_users(config, seed)
    budgets = {user: rng.choice([None, None, 0.0001, 0.0004, 0.001]) for user in OWNERS}
    return with_spending_limits(config, rng.choice([0, 0, 0.25, 0.3, 0.36]), budgets)


def with_spending_limits(config: Config, cap: float, budgets: dict[str, float | None]) -> Config:
    users = dict(config.dispatch.users)
    for name, budget in budgets.items():
        if budget is not None or name in users:
            user = users.get(name, UserSettings())
            users[name] = user.model_copy(update={"monthly_budget": budget})
    dispatch = config.dispatch.model_copy(update={"max_price_per_hour": cap, "users": users})
    return config.model_copy(update={"dispatch": dispatch})


def with_environments(config: Config, environments: dict[str, EnvironmentSettings]) -> Config:
    dispatch = config.dispatch.model_copy(update={"environments": environments})
    return config.model_copy(update={"dispatch": dispatch})


def _pick_users(config: Config, seed: int) -> Config:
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
        types[_GPU_TYPE] = replace(types["large"], name=_GPU_TYPE, gpu=Gpu("cuda", device_count=2))
    dispatch = config.dispatch.model_copy(update=changes)
    return config.model_copy(update={"dispatch": dispatch, "types": types})


@cache
def _config(two_clouds: bool, max_instances: int, max_attempts: int) -> Config:
    cloud = {
        "Driver": "ec2",
        "MaxInstances": max_instances,
        "MaxRunningContainersPerInstance": 0,
        "ProbeInterval": "30s",
        "SyncInterval": "90s",
        "TimeoutBooting": "30s",
        "TimeoutIdle": "20s",
        "TimeoutProbe": "60s",
        "TimeoutShutdown": "15s",
        "TimeoutSignal": "10s",
        "TimeoutStaleRunLock": "20s",
        "TimeoutTERM": "30s",
    }
    small = {"VCPUs": 2, "RAM": "8GiB", "Price": 0.1, "Cloud": "default"}
    types = {
        "small": small,
        "large": small | {"VCPUs": 4, "RAM": "16GiB", "Price": 0.25},
        "spot": small | {"Preemptible": True, "Price": 0.03},
    }
    body: dict[str, Any] = {
        "Containers": {"MaxDispatchAttempts": max_attempts, "CloudVMs": cloud},
        "InstanceTypes": types,
    }
    if two_clouds:
        types["cheap"] = small | {"Price": 0.08, "Cloud": "other"}
        body["Dispatch"] = {"Clouds": {"other": cloud | {"MaxInstances": 1}}}
    return parse_config(body, Path("/nonexistent"))


def pick_copies(rng: random.Random, key: str) -> list[Spec]:
    """For a plan. They are few enough to fit under any seed's limits."""
    step = Step(("sleep", str(rng.choice([0, 10, 40])), "0"))
    size, bind = Resources(rng.choice([60, 100]), 2**30, 0, 0), rng.random() < 0.3
    names = (f"{key}.{index}" for index in range(rng.randint(2, 3)))
    return [Spec((step,), size, name=name, cpu_bind=bind) for name in names]


def pick_request(rng: random.Random, key: str, earlier: list[str]) -> list[Spec]:
    """The command is `sleep SECONDS FAILURE_RATE`. One that never ends must be cancelled."""
    specs: list[Spec] = []
    for index in range(rng.randint(1, 4)):
        parents = [*(spec.name for spec in specs), *earlier[-2:]]
        seconds = rng.choice([0, 0, 1, 10, 10, 40, 40, 90, NEVER])
        spot = rng.random() < 0.25
        after, after_any = (
            (rng.choice(parents),) if parents and rng.random() < chance else ()
            for chance in (0.25, 0.1)
        )
        specs.append(
            Spec(
                (Step(("sleep", str(seconds), rng.choice(["0", "0", "0.6"]))),),
                Resources(rng.choice([50, 100, 100, 200, 200 if spot else 400]), 2**30, 0, 0),
                name=f"{key}.{index}",
                priority=rng.randint(1, 3),
                preemptible=spot,
                after=after,
                after_any=after_any,
                retries=rng.choice([0, 2]),
                max_attempts=1 if rng.random() < 0.1 else None,
            )
        )
    return specs


def with_gpu(spec: Spec, config: Config) -> Spec:
    if _GPU_TYPE not in config.types or spec.preemptible or spec.resources.centi_cpus > 2 * CENTI:
        return spec
    return replace(spec, resources=spec.resources._replace(gpus=1))


def with_warm_pool(spec: Spec, config: Config) -> Spec:
    environment = config.dispatch.environments.get(_WARM_POOL)
    fits = environment and environment.resources == spec.resources
    return replace(spec, environment=_WARM_POOL) if fits else spec
