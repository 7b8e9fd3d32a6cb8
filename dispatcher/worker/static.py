"""How machines that the user owns differ from rented VMs."""

from collections import Counter

from dispatcher.drivers.protocol import Stocked
from dispatcher.worker.buyer import Buyer
from dispatcher.worker.worker import Worker


class OwnedWorker(Worker):
    """It costs nothing, and stays when it is idle, silent or drained.

    Giving it up would not stop what runs on it, and no other machine would take its place.
    """

    permanent = True

    @property
    def counted_price(self) -> float:
        return 0.0

    @property
    def user(self) -> str | None:
        return self.record.user if self.runs else None

    def reconfigured(self) -> None:
        if not self._fleet.reason_to_replace(self):
            # It never leaves, so no new worker would bring the new size.
            self.set_type(self._cloud.config.types[self.instance_type.name])
        super().reconfigured()

    def _is_drained(self) -> bool:
        """It leaves only once the config no longer has it."""
        return not self.runs and bool(self._fleet.reason_to_replace(self))


class StaticBuyer(Buyer):
    """Keeps an instance on each owned machine, and so has none to sell."""

    @property
    def at_quota(self) -> bool:
        return False

    def _closed(self) -> str | None:
        if self._lister.has_listed and not self.stopped:
            return f"no machine of {self._cloud.name} has room"
        return super()._closed()

    def restock(self) -> None:
        if self.stopped:
            return
        assert isinstance(self._cloud.driver, Stocked)
        stock = Counter(self._cloud.driver.stock())
        fit = (w for w in self._fleet.workers.values() if not self._fleet.reason_to_replace(w))
        stock.subtract(worker.instance_type.name for worker in fit)
        for kind in self._cloud.types:
            for _ in range(0 if self.refusal(kind) else stock[kind.name]):
                self.buy(kind, "it is one of our own machines")
