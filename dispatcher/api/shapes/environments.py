"""Environments and their warm pools."""

from dispatcher.api.shapes.base import Shape


class Environment(Shape):
    name: str
    vcpus: float
    ram: int
    image: str | None
    network: str | None
    ports: list[str]
    inactivity_timeout: float | None
    warm: int
    min_ready: float
    pinned_image: str | None
    ready: int
    coming: int
    healthy: bool
    shortfall: str | None


class Environments(Shape):
    items: list[Environment]
