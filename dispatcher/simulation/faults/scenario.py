"""What a seed picks before anything runs: the config, the fault rates and the workload."""

import random
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, Self

from dispatcher.config.load import parse_config
from dispatcher.config.schema import Config
from dispatcher.model.container import Spec, Step
from dispatcher.model.resources import Resources
from dispatcher.simulation.link import NEVER

FAULTS_FOR_S = 200.0
MONTH_ENDS_AT_S = 150.0
TIME_OF_DAY_AT_0 = datetime(2027, 2, 1, tzinfo=UTC).timestamp() - MONTH_ENDS_AT_S
OWNERS = ("ann", "bob")


@dataclass(slots=True)
class Rates:
    """Chances for each message, call, VM or commit."""

    ssh_mishap: float = 0.08
    api_mishap: float = 0.1
    api_error: float = 0.2
    throttle: float = 0.1
    lag: float = 0.5
    bad_node: float = 0.1
    slow_disk: float = 0.03

    @classmethod
    def pick(cls, rng: random.Random) -> Self:
        """Many seeds lack a kind of fault altogether, so that it cannot mask the others."""
        usual = cls()
        return cls(*(getattr(usual, f.name) * rng.choice([0, 0, 0.5, 1, 2]) for f in fields(cls)))

    def heal(self) -> None:
        for field in fields(self):
            setattr(self, field.name, 0.0)


def pick_config(rng: random.Random) -> Config:
    return _config(rng.random() < 0.3, rng.choice([2, 4]), rng.choice([2, 10]))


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
