"""What the admin adds to every container's sandbox."""

import posixpath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from dispatcher.config.sections.users import ForSomeUsers

_TAKEN = ("/work", "/proc", "/sys")


def _node_path(path: str) -> str:
    if not path.startswith("/") or not path.isprintable():
        raise ValueError("must be an absolute path")
    return posixpath.normpath("/" + path.lstrip("/"))


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("must not hold a NUL character")
    return text


NodePath = Annotated[str, AfterValidator(_node_path)]
NodeText = Annotated[str, AfterValidator(_no_nul)]


class MountSettings(ForSomeUsers):
    source: NodePath = Field(alias="Source", description="A file or folder on the node.")
    target: NodePath | None = Field(
        default=None, alias="Target", description="Its path in a container. Unset, the same."
    )
    read_only: bool = Field(default=True, alias="ReadOnly", description="Forbid writing to it.")

    @property
    def place(self) -> str:
        return self.target or self.source

    @model_validator(mode="before")
    @classmethod
    def _a_path_will_do(cls, data: Any) -> Any:
        return {"Source": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _has_a_free_place(self) -> Self:
        if self.place == "/" or any(f"{self.place}/".startswith(f"{top}/") for top in _TAKEN):
            raise ValueError(f"{self.place} is taken in a container; give another Target")
        return self


def _distinct(mounts: tuple[MountSettings, ...]) -> tuple[MountSettings, ...]:
    places = [mount.place for mount in mounts]
    if twice := [place for place in places if places.count(place) > 1]:
        raise ValueError(f"has two mounts at {twice[0]}")
    return mounts


Mounts = Annotated[tuple[MountSettings, ...], AfterValidator(_distinct)]
