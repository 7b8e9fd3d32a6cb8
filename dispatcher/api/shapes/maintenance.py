"""The mode of the whole dispatcher."""

from datetime import datetime

from dispatcher.api.shapes.base import Shape
from dispatcher.model.maintenance import Mode


class Maintenance(Shape):
    mode: Mode
    reason: str
    since: datetime | None
    containers: int
    instances: int
    held: int
    empty: bool
