"""Destroys instances, again and again, until the cloud confirms that they are gone."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import structlog

from dispatcher.drivers.protocol import CloudError, Status
from dispatcher.model.errors import StorageError
from dispatcher.model.problem import Problem, Trouble
from dispatcher.worker.calls import Operation
from dispatcher.worker.cloud import Cloud
from dispatcher.worker.timing import Alarm, now

log = structlog.get_logger()
REMEMBER_GONE_S = 3600.0


class Reaper:
    """A destroy call that returns proves nothing, so each is followed by a look-up."""

    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud
        self._alarms: dict[str, Alarm] = {}
        self._gone_at: dict[str, float] = {}
        self._errors: dict[str, str] = {}

    def reap(
        self, instance_id: str, store: Callable[[], Awaitable[None]], on_gone: Callable[[], None]
    ) -> None:
        """`store` records the shutdown first, so that a successor would finish it."""
        if instance_id not in self._alarms:
            self._alarms[instance_id] = Alarm()
            self._cloud.context.tasks.spawn(self._reap(instance_id, store, on_gone))

    def hurry(self, instance_id: str) -> None:
        if alarm := self._alarms.get(instance_id):
            alarm.ring()

    def problems(self) -> list[Problem]:
        return [
            Problem(Trouble.DESTROY_FAILED, f"destroying {name} failed: {error}", instance=name)
            for name, error in self._errors.items()
        ]

    def was_destroyed(self, instance_id: str, listed_at: float) -> bool:
        """Whether this listed instance was confirmed gone. If listed since, destroy it again."""
        gone_at = self._gone_at.get(instance_id)
        if gone_at is not None and listed_at > gone_at:
            self._remember(instance_id)
            self._cloud.context.tasks.spawn(self._destroy_again(instance_id))
        return gone_at is not None

    async def _reap(
        self, instance_id: str, store: Callable[[], Awaitable[None]], on_gone: Callable[[], None]
    ) -> None:
        cloud = self._cloud
        began_at = now()
        with suppress(StorageError):  # A full disk must not keep a VM billing.
            await store()
        destroyed = False
        while True:
            refusal = await self._destroy(instance_id)
            destroyed = destroyed or refusal is None
            try:
                if await self._is_gone(instance_id, destroyed):
                    break
            except CloudError as error:
                refusal = refusal or f"it cannot be confirmed gone: {error}"
            self._note(instance_id, refusal)
            await self._alarms[instance_id].sleep(cloud.settings.timeout_shutdown_s)
        del self._alarms[instance_id]
        self._errors.pop(instance_id, None)
        self._remember(instance_id)
        cloud.context.stats.time_to_disappear_s.observe(now() - began_at)
        log.info("gone", instance=instance_id)
        on_gone()

    async def _destroy(self, instance_id: str) -> str | None:
        """Returns why it failed, if it did."""
        cloud = self._cloud
        try:
            await cloud.calls.make(Operation.DESTROY, lambda: cloud.driver.destroy(instance_id))
        except CloudError as error:
            return str(error)
        return None

    async def _destroy_again(self, instance_id: str) -> None:
        if error := await self._destroy(instance_id):
            log.warning("destroy failed", instance=instance_id, error=error)

    async def _is_gone(self, instance_id: str, destroyed: bool) -> bool:
        found = await self._cloud.lookup(instance_id)
        return destroyed if found is None else found.status is Status.TERMINATED

    def _note(self, instance_id: str, error: str | None) -> None:
        if error is None:
            self._errors.pop(instance_id, None)
            return
        if instance_id not in self._errors:
            log.warning("destroy failed; will repeat", instance=instance_id, error=error)
        self._errors[instance_id] = error

    def _remember(self, instance_id: str) -> None:
        self._gone_at.pop(instance_id, None)
        self._gone_at[instance_id] = now()
        while self._gone_at[oldest := next(iter(self._gone_at))] < now() - REMEMBER_GONE_S:
            del self._gone_at[oldest]
