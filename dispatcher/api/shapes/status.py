"""What runs, what waits and why, what it costs, and what is wrong."""

from datetime import datetime
from typing import Literal

from dispatcher.api.shapes.base import Shape
from dispatcher.model.problem import Trouble
from dispatcher.scheduler.waits import Why


class Running(Shape):
    containers: int
    vcpus: float
    ram: int


class Waiting(Shape):
    """Containers that wait for one reason. `first` is the oldest of them, where that is known."""

    kind: Why
    reason: str
    containers: int
    first: str | None
    since: datetime | None


class Problem(Shape):
    """`instances` has the first few that it is about."""

    kind: Trouble
    severity: Literal["error", "warning"]
    cause: str
    remedy: str
    cloud: str | None
    user: str | None
    instances: list[str]


class Status(Shape):
    """For a user it has their own work and its price, and no `instances`, which counts by state.

    `ok` is false while a problem is an error. `waiting` has the largest groups of
    `waiting_containers`.
    """

    ok: bool
    user: str | None
    running: Running
    waiting_containers: int
    waiting: list[Waiting]
    instances: dict[str, int] | None
    price_per_hour: float
    max_price_per_hour: float | None
    problems: list[Problem]
