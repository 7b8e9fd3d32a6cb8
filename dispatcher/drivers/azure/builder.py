"""Makes one VM with its parts, in the first zone that has room, or rolls it all back."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dispatcher.drivers.azure import bodies, names
from dispatcher.drivers.azure.errors import Rejection, refusal
from dispatcher.drivers.azure.manager import Manager, Unfinished
from dispatcher.drivers.azure.names import Kind, Ref
from dispatcher.drivers.azure.parameters import Parameters
from dispatcher.drivers.places import Places
from dispatcher.drivers.protocol import CloudError, NoCapacity, Order, Refused

CREATE_DEADLINE_S = 480.0
VM_WAIT_S = 240.0
PART_WAIT_S = 90.0
ROLLED_BACK_REMEMBERED = 1000


class Builder:
    def __init__(self, manager: Manager, parameters: Parameters) -> None:
        self._manager = manager
        self._given = parameters
        self._in_flight: Counter[str] = Counter()
        self._rolled_back: dict[str, None] = {}
        self._zones, self._subnets = Places(), Places()

    def in_flight(self) -> set[str]:
        """The names of VMs that a create is still at work on."""
        return set(self._in_flight)

    def rolled_back(self) -> set[str]:
        """The names of VMs that are gone, but that a lagging listing may show."""
        return set(self._rolled_back)

    async def build(self, order: Order) -> Ref:
        with suppress(TimeoutError):
            async with asyncio.timeout(CREATE_DEADLINE_S):
                return await self._build_in_any_zone(order)
        raise CloudError(f"Azure has not made the VM after {CREATE_DEADLINE_S:.0f}s")

    async def _build_in_any_zone(self, order: Order) -> Ref:
        product = (order.instance_type.provider_type, order.instance_type.preemptible)
        zones = self._zones.in_order(self._given.zones, product)
        while True:
            zone = zones.pop(0)
            vm = self._manager.ref(Kind.VM, names.vm_name(order, zone))
            try:
                with self._working_on(vm.name):
                    await self._build_in(zone, order, vm)
                return vm
            except NoCapacity:
                self._zones.failed(zone, product)
                if not zones:
                    raise

    async def _build_in(self, zone: str, order: Order, vm: Ref) -> None:
        manager = self._manager
        body = await manager.threads.run(bodies.machine, order, self._given, vm, zone)
        parts: list[Ref] = []
        try:
            await self._build_network(order, vm, parts)
        except CloudError as error:
            await self._remove(parts)
            raise refusal(error, order.instance_type) from None
        try:
            accepted = await manager.begin_put(vm, body)
        except CloudError as error:
            if not _was_turned_down(error):
                raise
            await self._remove(parts)
            raise refusal(error, order.instance_type) from None
        try:
            await manager.finish(accepted, VM_WAIT_S)
        except Unfinished:
            pass  # It exists. Listings will tell how it fares.
        except Rejection as error:
            await self._remove_failed(vm, error)
            parts.append(vm.part(Kind.DISK, names.ROOT_SUFFIX))
            if order.instance_type.added_scratch_bytes:
                parts.append(vm.part(Kind.DISK, names.SCRATCH_SUFFIX))
            await self._remove(parts)
            raise refusal(error, order.instance_type) from None

    async def _build_network(self, order: Order, vm: Ref, parts: list[Ref]) -> None:
        """Notes each part before asking for it, since a failed request can leave one too."""
        if self._given.public_ip:
            parts.append(vm.part(Kind.ADDRESS, names.ADDRESS_SUFFIX))
            await self._put(parts[-1], bodies.address(order, self._given))
        parts.append(vm.part(Kind.NIC, names.NIC_SUFFIX))
        subnets = self._subnets.in_order(self._given.subnets)
        while True:
            subnet = subnets.pop(0)
            try:
                return await self._put(parts[-1], bodies.nic(order, self._given, vm, subnet))
            except Rejection as error:
                if error.code != "SubnetIsFull" or not subnets:
                    raise
                self._subnets.failed(subnet)

    async def _put(self, part: Ref, body: object) -> None:
        await self._manager.finish(await self._manager.begin_put(part, body), PART_WAIT_S)

    async def _remove_failed(self, vm: Ref, cause: Rejection) -> None:
        """A VM whose allocation failed stays, and counts against the quota."""
        try:
            await self._manager.delete(vm, PART_WAIT_S)
        except CloudError:
            raise CloudError(f"{cause}; the failed VM is not yet deleted") from None
        self._rolled_back[vm.name] = None
        if len(self._rolled_back) > ROLLED_BACK_REMEMBERED:
            del self._rolled_back[next(iter(self._rolled_back))]

    async def _remove(self, parts: list[Ref]) -> None:
        # Azure may hold a NIC for 180 s after a refused VM. The sweep takes what stays.
        for part in reversed(parts):
            with suppress(CloudError):
                await self._manager.delete(part, PART_WAIT_S)

    @contextmanager
    def _working_on(self, name: str) -> Iterator[None]:
        self._rolled_back.pop(name, None)
        self._in_flight[name] += 1
        try:
            yield
        finally:
            self._in_flight -= Counter([name])


def _was_turned_down(error: CloudError) -> bool:
    if isinstance(error, Rejection):
        return error.status is not None and error.status < 500 and error.status != 408
    return isinstance(error, Refused)
