"""Where the files of a `run` go."""

from dispatcher.api.shapes.base import Shape


class Root(Shape):
    path: str
    read_only: bool
    mark: str | None


class Roots(Shape):
    items: list[Root]


class Area(Shape):
    url: str
