"""Finds and deletes the NICs, addresses and disks that have outlasted their VMs."""

import asyncio
import math
from collections.abc import Callable
from typing import Any

import structlog

from dispatcher.drivers.azure import names
from dispatcher.drivers.azure.manager import Manager
from dispatcher.drivers.azure.names import Ref, ResourceKind
from dispatcher.drivers.protocol import CloudError, Refused, Tags

log = structlog.get_logger()
DELETE_WAIT_S = 90.0
PARTS = (ResourceKind.NIC, ResourceKind.ADDRESS, ResourceKind.DISK)
"""An address can go only after its NIC."""


class Sweeper:
    """Deletes parts of ours that no VM holds. It spares those of a create that is under way."""

    def __init__(
        self, manager: Manager, in_flight: Callable[[], set[str]], tag_prefix: str, after_s: float
    ) -> None:
        self._manager = manager
        self._in_flight = in_flight
        self._tag_prefix = tag_prefix
        self._after_s = after_s
        self._dangling: set[Ref] = set()
        self._looked_at = -math.inf
        self._task: asyncio.Task[None] | None = None

    async def leftovers(self, tags: Tags) -> list[Ref]:
        spared = self._in_flight()
        found = [
            (self._manager.ref(kind, part.name), part)
            for kind in PARTS
            for part in await self._manager.in_group(kind)
        ]
        loose = [ref for ref, part in found if self._is_ours(part, tags) and _is_loose(ref, part)]
        spared |= self._in_flight()
        if loose:
            spared |= {vm.name for vm in await self._manager.in_group(ResourceKind.VM)}
        return [ref for ref in loose if names.vm_name_of(ref.name) not in spared]

    async def remove(self, part: Ref) -> None:
        vm_name = names.vm_name_of(part.name)
        if vm_name is None or part.kind not in PARTS:
            raise Refused(f"{part.id} is not a part of a VM of ours")
        if vm_name not in self._in_flight():
            await self._manager.delete(part, DELETE_WAIT_S)

    def sweep_if_due(self, tags: Tags) -> None:
        """A part goes at the second look that finds it, so no clock of Azure's is trusted."""
        due = asyncio.get_running_loop().time() >= self._looked_at + self._after_s
        if tags and due and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._sweep(tags))

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _sweep(self, tags: Tags) -> None:
        try:
            found = await self.leftovers(tags)
        except CloudError as error:
            log.warning("cannot look for dangling resources", error=str(error))
            return
        finally:
            self._looked_at = asyncio.get_running_loop().time()
        seen_before, self._dangling = self._dangling, set(found)
        for part in found:
            if part not in seen_before:
                continue
            try:
                await self.remove(part)
            except CloudError as error:
                log.warning("a dangling resource stays for now", id=part.id, error=str(error))
            else:
                log.info("deleted a dangling resource", id=part.id)

    def _is_ours(self, part: Any, tags: Tags) -> bool:
        vm_name = names.vm_name_of(part.name)
        if vm_name is None:
            return False
        if names.bears(part.tags, tags):
            return True
        set_tag = f"{self._tag_prefix}InstanceSetID"
        tagged = set_tag.lower() in map(str.lower, part.tags or {})
        return not tagged and set(tags) == {set_tag} and names.is_of_set(vm_name, tags[set_tag])


def _is_loose(ref: Ref, part: Any) -> bool:
    if ref.kind is ResourceKind.DISK:
        return not part.managed_by
    if ref.kind is ResourceKind.NIC:
        return not part.properties.virtual_machine
    holder = part.properties.ip_configuration
    return not holder or f"/{names.vm_name_of(ref.name)}{names.NIC_SUFFIX}/" in holder.id
