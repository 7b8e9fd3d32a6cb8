"""The loopback driver."""

import asyncio
import hashlib
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import asyncssh

from dispatcher.drivers.loopback.listener import HOST, SshListener
from dispatcher.drivers.loopback.store import Description, InstanceStore
from dispatcher.drivers.protocol import CloudError, Endpoint, Instance, Order, Status, Tags

USER = "crunch"
"""Only a name: commands run as the dispatcher's own user."""


@dataclass(slots=True)
class _Machine:
    description: Description
    destroying: bool = False
    listener: SshListener | None = None


class LoopbackDriver:
    """Implements `Driver` on this host. An instance is a directory with its own SSH listener.

    The directories outlive the dispatcher, and a listener starts again when one is next listed.
    """

    def __init__(self, root: Path) -> None:
        self._store = InstanceStore(root)
        self._machines: dict[str, _Machine] = {}
        self._loaded = False
        self._lock = asyncio.Lock()
        self._destroying: dict[str, asyncio.Task[None]] = {}

    async def create(self, order: Order) -> Instance:
        instance_id = f"lo-{hashlib.sha256(order.token.encode()).hexdigest()[:12]}"
        async with self._turn("create an instance"):
            if instance_id not in self._machines:
                host_key = asyncssh.generate_private_key("ssh-ed25519")
                description = Description(
                    provider_type=order.instance_type.provider_type,
                    tags=dict(order.tags),
                    authorized_key=order.public_key,
                    host_private_key=host_key.export_private_key().decode(),
                )
                # If the write fails or is cancelled, only the disk knows how far it got.
                self._loaded = False
                await asyncio.to_thread(self._store.create, instance_id, description)
                self._loaded = True
                self._machines[instance_id] = _Machine(description)
            return await self._instance(instance_id)

    async def instances(self, tags: Tags) -> Sequence[Instance]:
        async with self._turn("list the instances"):
            return [
                await self._instance(instance_id)
                for instance_id, machine in self._machines.items()
                if tags.items() <= machine.description.tags.items()
            ]

    async def lookup(self, instance_id: str) -> Instance | None:
        async with self._turn(f"look up {instance_id}"):
            if instance_id in self._machines:
                return await self._instance(instance_id)
            if (self._store.root / instance_id).exists():
                return Instance(instance_id, "", {}, None, Status.STOPPED, "its files are damaged")
            return None

    async def set_tags(self, instance_id: str, tags: Tags) -> None:
        async with self._turn(f"tag {instance_id}"):
            machine = self._machines.get(instance_id)
            if machine is None or machine.destroying:
                raise CloudError(f"loopback: cannot tag {instance_id}: it is destroyed")
            merged = {**machine.description.tags, **tags}
            description = machine.description.model_copy(update={"tags": merged})
            await asyncio.to_thread(self._store.update, instance_id, description)
            machine.description = description

    async def destroy(self, instance_id: str) -> None:
        # A task of its own: a caller that gives up cannot stop the thread that does the work.
        if instance_id not in self._destroying:
            task = self._destroying[instance_id] = asyncio.create_task(self._destroy(instance_id))
            task.add_done_callback(lambda _: self._destroying.pop(instance_id))
        await asyncio.shield(self._destroying[instance_id])

    async def close(self) -> None:
        await asyncio.gather(*self._destroying.values(), return_exceptions=True)
        async with self._lock:
            listeners = [m.listener for m in self._machines.values() if m.listener]
            self._machines.clear()
            self._loaded = False
            await asyncio.gather(*(listener.stop() for listener in listeners))

    async def _destroy(self, instance_id: str) -> None:
        async with self._turn(f"destroy {instance_id}"):
            if machine := self._machines.get(instance_id):
                machine.destroying = True
        if machine and machine.listener:
            await machine.listener.stop()
        try:
            await asyncio.to_thread(self._store.destroy, instance_id)
        except OSError as error:
            raise CloudError(f"loopback: cannot destroy {instance_id}: {error}") from None
        async with self._lock:
            self._machines.pop(instance_id, None)

    @asynccontextmanager
    async def _turn(self, purpose: str) -> AsyncIterator[None]:
        async with self._lock:
            try:
                if not self._loaded:
                    for name, description, destroying in await asyncio.to_thread(self._store.load):
                        self._machines.setdefault(name, _Machine(description, destroying))
                    self._loaded = True
                yield
            except OSError as error:
                raise CloudError(f"loopback: cannot {purpose}: {error}") from None

    async def _instance(self, instance_id: str) -> Instance:
        machine = self._machines[instance_id]
        description = machine.description
        known = instance_id, description.provider_type, description.tags
        if machine.destroying:
            return Instance(*known, None, Status.STOPPED, "it is being destroyed")
        listener = machine.listener
        if listener is None:
            directory = self._store.root / instance_id
            listener = SshListener(
                directory, description.host_private_key, description.authorized_key
            )
            await listener.start()
            machine.listener = listener
        assert listener.port is not None
        endpoint = Endpoint(
            HOST,
            listener.port,
            USER,
            directory=str(self._store.runner_directory(instance_id)),
            python=sys.executable,
            host_key=listener.host_key,
        )
        return Instance(*known, endpoint)
