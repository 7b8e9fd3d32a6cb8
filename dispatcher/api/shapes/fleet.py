"""Instances, their bill, and what `check` finds."""

from datetime import datetime

from pydantic import Field

from dispatcher.api.shapes.base import Shape
from dispatcher.model.instance import Intent
from dispatcher.scheduler.audit import Kind
from dispatcher.worker.states import WorkerState


class Move(Shape):
    at: datetime
    state: WorkerState
    reason: str


class Instance(Shape):
    id: str | None = Field(description="Null until the cloud has given it, as `address` is.")
    cloud: str
    owned: bool = Field(description="Whether it is a static host, which a kill does not destroy.")
    address: str | None
    instance_type: str
    provider_type: str
    price: float = Field(description="For one hour.")
    labels: dict[str, str]
    state: WorkerState
    idle_behavior: Intent = Field(description="The admin's intent.")
    user: str | None = Field(description="With `Isolation: user`, whose work alone it takes.")
    vcpus: int
    ram: int
    used_vcpus: float
    used_ram: int
    containers: list[str] = Field(description="The uuids of those that take its room.")
    created_at: datetime
    last_busy: datetime
    problem: str | None = Field(description="Why the last probe failed.")
    reason: str = Field(description="Why it was bought.")
    history: list[Move] = Field(description="Its latest changes of state.")


class InstanceEvent(Instance):
    gone: bool


class Hop(Shape):
    host: str
    port: int
    user: str
    known_hosts: str | None


class Login(Hop):
    host_key: str | None
    public_key: str
    has_shell: bool
    bastion: Hop | None


class InstanceDetail(InstanceEvent):
    ssh: Login | None


class Instances(Shape):
    items: list[Instance]


class Difference(Shape):
    kind: Kind
    cloud: str
    instance: str | None
    container: str | None
    attempt: str | None
    detail: str


class Findings(Shape):
    """Has errors if the check failed after its reply had begun."""

    ok: bool
    items: list[Difference]
    errors: tuple[str, ...] = ()


class CostItem(Shape):
    """By container it has a name. By day it has the overheads and the bill."""

    key: str | None
    attempts: int
    cost: float
    name: str = ""
    boot: float = 0
    idle: float = 0
    warm: float = 0
    unused: float = 0
    deleted: float = 0
    bill: float = 0


class Oversized(Shape):
    name: str
    measured: int
    vcpus: float
    peak_vcpus: float | None
    suggested_vcpus: float
    ram: int
    peak_ram: int | None
    suggested_ram: int
    cost: float
    saving: float


class Budget(Shape):
    user: str
    budget: float
    spent: float | None
    exhausted: bool


class Limits(Shape):
    price_per_hour: float | None
    max_price_per_hour: float | None
    resets_at: datetime
    budgets: list[Budget]


class CostReport(Shape):
    user: str | None
    by: str
    since: datetime | None
    until: datetime
    deleted_until: datetime | None
    containers: float
    boot: float
    idle: float
    warm: float
    unused: float
    deleted: float
    bill: float
    oversized: list[Oversized]
    items: list[CostItem]
