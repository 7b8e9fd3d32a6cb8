"""Leases on disk, one file each: a stored format. Every method blocks, and may raise OSError."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from dispatcher.drivers.protocol import CloudError
from dispatcher.durable import remove_durably, write_durably


class Lease(BaseModel, frozen=True):
    id: str
    token: str
    instance_type: str
    tags: dict[str, str]
    host: str
    port: int
    user: str
    directory: str
    python: str
    sudo: bool


class Leases:
    def __init__(self, root: Path) -> None:
        self._root = root

    def load(self) -> dict[str, Lease]:
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        leases = [_read(path) for path in sorted(self._root.iterdir()) if path.suffix == ".json"]
        return {lease.id: lease for lease in leases}

    def save(self, lease: Lease) -> None:
        write_durably(self._root / f"{lease.id}.json", lease.model_dump_json().encode())

    def drop(self, lease: Lease) -> None:
        remove_durably(self._root / f"{lease.id}.json")


def _read(path: Path) -> Lease:
    try:
        return Lease.model_validate_json(path.read_bytes())
    except ValidationError:
        # To pass over it would say that the instance is gone, while its containers may still run.
        raise CloudError(
            f"static: the lease {path} is damaged; restore it, or remove it once that host is idle"
        ) from None
