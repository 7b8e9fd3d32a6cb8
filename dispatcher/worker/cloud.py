"""One configured cloud, apart from its workers."""

import statistics
from collections import deque
from dataclasses import replace
from functools import partial

from dispatcher.config.schema import Config
from dispatcher.config.sections.cloud import LOOPBACK
from dispatcher.drivers.protocol import Driver, Instance, Stocked
from dispatcher.model.instance_type import InstanceType
from dispatcher.worker.calls import Calls, Operation
from dispatcher.worker.context import Context
from dispatcher.worker.tags import bears
from dispatcher.worker.timing import Pace

USUAL_BOOT_S = 60.0
SHORTEST_BOOT_S = 0.1


class Cloud:
    """What a fleet and its workers share: settings, the driver, and what boots have measured."""

    def __init__(
        self, name: str, config: Config, driver: Driver, location: dict[str, str], context: Context
    ) -> None:
        self.name = name
        self.config = config
        self.settings = config.clouds[name]
        self.driver = driver
        self.owned = isinstance(driver, Stocked)
        self.location = location
        self.context = context
        set_id = context.records.instance_set_id
        self.tags = context.tag_scheme(self.settings.tag_key_prefix, set_id)
        self.calls = Calls(lambda: self.settings, context.stats, context.require_lead)
        self.probe_pace = Pace()
        self._boots_s: deque[float] = deque(maxlen=9)
        self._ram_bytes: dict[tuple[str, str], int] = {}

    def reconfigure(self, config: Config) -> None:
        self.config, self.settings = config, config.clouds[self.name]

    async def instances(self) -> list[Instance]:
        """A fresh listing of what bears our tag."""
        await self.calls.turn(Operation.LIST)
        return await self.instances_now()

    async def instances_now(self) -> list[Instance]:
        """For a caller that has already waited for its turn."""
        ours = self.tags.ownership
        listed = await self.calls.make_now(Operation.LIST, partial(self.driver.instances, ours))
        return [instance for instance in listed if bears(instance.tags, ours)]

    async def lookup(self, instance_id: str) -> Instance | None:
        return await self.calls.make(Operation.LOOKUP, partial(self.driver.lookup, instance_id))

    @property
    def boot_s(self) -> float:
        """How long a new instance is expected to take until it is ready."""
        if self._boots_s:
            return max(statistics.median(self._boots_s), SHORTEST_BOOT_S)
        return SHORTEST_BOOT_S if self.settings.driver == LOOPBACK else USUAL_BOOT_S

    def booted(self, took_s: float) -> None:
        self._boots_s.append(took_s)

    @property
    def types(self) -> list[InstanceType]:
        """The config's, corrected by the RAM that their instances really have."""
        return [self._corrected(t) for t in self.config.types.values() if t.cloud == self.name]

    def measured(self, kind: InstanceType, ram_bytes: int) -> bool:
        """Keeps the largest, so that one odd node does not shrink its type. True if it changed."""
        before, key = self._corrected(kind), (kind.name, kind.provider_type)
        self._ram_bytes[key] = max(ram_bytes, self._ram_bytes.get(key, 0))
        return self._corrected(kind) != before

    def _corrected(self, kind: InstanceType) -> InstanceType:
        return with_ram(kind, self._ram_bytes.get((kind.name, kind.provider_type)))


def with_ram(kind: InstanceType, measured_bytes: int | None) -> InstanceType:
    """A measurement only ever shrinks a type: the config may mean to leave some RAM alone."""
    if measured_bytes is None:
        return kind
    measured = replace(kind, usable_ram_bytes=measured_bytes)
    return measured if measured.size.ram_bytes < kind.size.ram_bytes else kind
