"""Where the pool keeps what it must know after a restart."""

from collections.abc import Sequence
from typing import Protocol

from dispatcher.model.instance import InstanceRecord
from dispatcher.model.maintenance import Maintenance


class Records(Protocol):
    maintenance: Maintenance
    """As it was last stored."""

    @property
    def instance_set_id(self) -> str:
        """Marks our instances. It is chosen once, so that no change of config orphans them."""

    async def live(self) -> Sequence[InstanceRecord]:
        """The records of instances that are not gone."""

    async def find(self, instance_id: str) -> InstanceRecord | None:
        """Gone or not. This scans them all."""

    async def save(self, record: InstanceRecord) -> None:
        """Durably replace the record with this token, in call order, or raise StorageError."""

    async def save_maintenance(self, maintenance: Maintenance) -> None: ...
