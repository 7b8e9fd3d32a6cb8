"""The static driver. It opens no connection: the hosts are not its to change."""

import hashlib
import posixpath
import re
import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from pydantic import BaseModel, ValidationError

from dispatcher.drivers.blocking import Threads
from dispatcher.drivers.protocol import (
    CloudError,
    Endpoint,
    Instance,
    NoCapacity,
    Order,
    Setup,
    Tags,
)
from dispatcher.drivers.static.parameters import StaticHost, read_parameters
from dispatcher.durable import remove_durably, write_durably

T = TypeVar("T")
Args = TypeVarTuple("Args")


class HostLease(BaseModel, frozen=True):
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


class LeaseStore:
    """One file for each lease: a stored format. Every method blocks, and may raise OSError."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def load(self) -> dict[str, HostLease]:
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        leases = [_read(path) for path in sorted(self._root.iterdir()) if path.suffix == ".json"]
        return {lease.id: lease for lease in leases}

    def save(self, lease: HostLease) -> None:
        write_durably(self._root / f"{lease.id}.json", lease.model_dump_json().encode())

    def drop(self, lease: HostLease) -> None:
        remove_durably(self._root / f"{lease.id}.json")


def _read(path: Path) -> HostLease:
    try:
        return HostLease.model_validate_json(path.read_bytes())
    except ValidationError:
        # To pass over it would say that the instance is gone, while its containers may still run.
        raise CloudError(
            f"static: the lease {path} is damaged; restore it, or remove it once that host is idle"
        ) from None


class StaticDriver:
    """Implements `Driver` for the listed hosts. An instance is a lease on one host.

    A create stores a lease on a free host, and a destroy removes it. Neither touches the host.
    """

    def __init__(self, setup: Setup) -> None:
        machines, self._known_hosts = read_parameters(setup)
        self._machines = {(one.endpoint.host, one.endpoint.port): one for one in machines}
        self._cloud = setup.cloud
        self._set_tag = f"{setup.settings.tag_key_prefix}InstanceSetID"
        self._store = LeaseStore(setup.state_dir / "static" / setup.cloud)
        self._leases: dict[str, HostLease] | None = None
        # Calls take turns there, so that one which is cancelled still ends before the next.
        self._thread = Threads(f"static-{setup.cloud}", size=1)

    def stock(self) -> Mapping[str, int]:
        return Counter(machine.instance_type.name for machine in self._machines.values())

    async def create(self, order: Order) -> Instance:
        return await self._in_turn("lease a host", self._create, order)

    async def instances(self, tags: Tags) -> Sequence[Instance]:
        def listing(leases: dict[str, HostLease]) -> list[Instance]:
            ours = (lease for lease in leases.values() if tags.items() <= lease.tags.items())
            return [self._instance(lease) for lease in ours]

        return await self._in_turn("list the leases", listing)

    async def lookup(self, instance_id: str) -> Instance | None:
        def find(leases: dict[str, HostLease]) -> Instance | None:
            return self._instance(leases[instance_id]) if instance_id in leases else None

        return await self._in_turn(f"look up {instance_id}", find)

    async def set_tags(self, instance_id: str, tags: Tags) -> None:
        def merge(leases: dict[str, HostLease]) -> None:
            if (lease := leases.get(instance_id)) is None:
                raise CloudError(f"static: cannot tag {instance_id}: there is no such lease")
            lease = lease.model_copy(update={"tags": {**lease.tags, **tags}})
            self._store.save(lease)
            leases[instance_id] = lease

        await self._in_turn(f"tag {instance_id}", merge)

    async def destroy(self, instance_id: str) -> None:
        def drop(leases: dict[str, HostLease]) -> None:
            if instance_id in leases:
                self._store.drop(leases[instance_id])
                del leases[instance_id]

        await self._in_turn(f"drop {instance_id}", drop)

    async def close(self) -> None:
        self._thread.close()

    async def _in_turn(
        self, purpose: str, action: Callable[[dict[str, HostLease], *Args], T], *args: *Args
    ) -> T:
        def work() -> T:
            try:
                if self._leases is None:
                    self._leases = self._store.load()
                return action(self._leases, *args)
            except OSError as error:
                self._leases = None  # Only the disk knows how far a write got.
                raise CloudError(f"static: cannot {purpose}: {error}") from None

        return await self._thread.run(work)

    def _create(self, leases: dict[str, HostLease], order: Order) -> Instance:
        for lease in leases.values():
            if lease.token == order.token:
                return self._instance(lease)
        name = order.instance_type.name
        taken = {(lease.host, lease.port) for lease in leases.values()}
        for address, machine in self._machines.items():
            if machine.instance_type.name == name and address not in taken:
                lease = self._new_lease(machine, order)
                self._store.save(lease)
                leases[lease.id] = lease
                return self._instance(lease)
        raise NoCapacity(f"no host of the type {name} is free")

    def _new_lease(self, machine: StaticHost, order: Order) -> HostLease:
        at = machine.endpoint
        return HostLease(
            id=f"{_label(at)}-{secrets.token_hex(5)}",
            token=order.token,
            instance_type=machine.instance_type.name,
            tags=dict(order.tags),
            host=at.host,
            port=at.port,
            user=at.user,
            directory=self._directory(at, order.tags),
            python=at.python,
            sudo=at.sudo,
        )

    def _directory(self, at: Endpoint, tags: Tags) -> str:
        """The next lease finds what the last one left. No other does, even in a home on NFS."""
        owner = (tags.get(self._set_tag, ""), self._cloud, at.host, at.port, at.user, at.sudo)
        digest = hashlib.sha256("\0".join(map(str, owner)).encode()).hexdigest()
        return posixpath.join(at.directory, f"{_label(at)}-{digest[:12]}")

    def _instance(self, lease: HostLease) -> Instance:
        machine = self._machines.get((lease.host, lease.port))
        is_current = (
            machine is not None
            and machine.instance_type.name == lease.instance_type
            and self._directory(machine.endpoint, lease.tags) == lease.directory
        )
        endpoint = Endpoint(
            lease.host,
            lease.port,
            lease.user,
            lease.directory,
            machine.endpoint.python if machine else lease.python,
            lease.sudo,
            known_hosts=self._known_hosts,
        )
        # With no provider type, the pool drains it.
        provider_type = machine.instance_type.provider_type if machine and is_current else ""
        return Instance(lease.id, provider_type, dict(lease.tags), endpoint)


def _label(at: Endpoint) -> str:
    return re.sub(r"[^a-z0-9.-]+", "-", at.host).strip("-")[:63] or "host"
