"""What `capacity` answers. Prices are for one hour."""

from dispatcher.api.shapes.base import Shape


class Place(Shape):
    instance: str | None
    instance_type: str
    state: str
    copies: int


class WorkerCapacity(Place):
    present: int


class PlanShare(Place):
    """Its state is `new` if the instance would be bought."""

    added_price: float


class Lot(Shape):
    instance_type: str
    instances: int | None
    copies_each: int
    price_each: float


class Buyable(Shape):
    """A null stands for no limit."""

    copies: int | None
    price: float | None
    limit: str
    items: list[Lot]


class Capacity(Shape):
    now: int
    booting: int
    allowed: int | None
    workers: list[WorkerCapacity]
    buyable: Buyable
    plan: list[PlanShare] | None
