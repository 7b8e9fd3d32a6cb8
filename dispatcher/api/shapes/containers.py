"""Containers and submissions."""

from datetime import datetime
from typing import Literal

from dispatcher.api.shapes.base import Shape
from dispatcher.model.container import Outcome, State


class Ulimit(Shape):
    """-1 is unlimited."""

    soft: int
    hard: int


class Input(Shape):
    """Has either a url or a content."""

    path: str
    url: str = ""
    content: str = ""
    optional: bool


class Output(Shape):
    path: str
    url: str
    optional: bool


class Collected(Shape):
    path: str
    url: str
    files: int
    bytes: int


class Hook(Shape):
    command: list[str]
    mandatory: bool
    timeout: float


class Hooks(Shape):
    after_start: list[Hook]
    before_stop: list[Hook]


class BoundCore(Shape):
    core: int
    vcpus: float


class Attempt(Shape):
    id: str
    number: int
    instance: str
    instance_type: str
    reason: str
    ram: int
    cores: list[BoundCore]
    outcome: Outcome | None
    exit_code: int | None
    message: str
    stdout_bytes: int | None
    stderr_bytes: int | None
    peak_ram: int | None
    cpu_seconds: float | None
    image_digest: str | None
    cost: float
    locked_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


class Container(Shape):
    """Sizes are in bytes, and durations in seconds."""

    uuid: str
    user: str
    submission: str
    name: str
    image: str | None
    command: list[str]
    env: dict[str, str]
    vcpus: float
    ram: int
    scratch: int
    gpus: int
    cpu_bind: bool
    preemptible: bool
    timeout: float | None
    priority: int
    after: list[str]
    after_any: list[str]
    row: str
    rerun_of: str | None
    retries: int
    ram_max: int | None
    max_attempts: int | None
    labels: dict[str, str]
    requires: dict[str, str]
    environment: str | None
    sandbox: bool
    inactivity_timeout: float | None
    network: str
    ports: list[str]
    ulimits: dict[str, Ulimit]
    inputs: list[Input]
    outputs: list[Output]
    collected: list[Collected]
    secrets: list[str]
    stdin: bool
    hooks: Hooks | None
    state: State
    outcome: Outcome | None
    end_reason: Outcome | Literal["inactivity"] | None
    exit_code: int | None
    message: str
    scheduling_status: str
    instance: str | None
    cost: float
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    attempts: list[Attempt]


class Port(Shape):
    port: str
    address: str
    node_port: int


class Ports(Shape):
    items: list[Port]


class Containers(Shape):
    items: list[Container]


class ContainerPage(Containers):
    total: int
    next: str | None


class Submission(Shape):
    id: str
    user: str
    name: str
    created_at: datetime
    max_running: int | None
    max_failures: int | None
    rerun_of: str | None
    rerun_as: str | None
    total: int
    queued: int
    running: int
    succeeded: int
    failed: int
    cancelled: int


class SubmissionPage(Shape):
    items: list[Submission]
    next: str | None
