"""The fleet's price, as `MaxPricePerHour` counts it."""

from collections.abc import Iterable

from dispatcher.worker.states import IDLE, SHUTDOWN
from dispatcher.worker.worker import Worker


def counted_price(worker: Worker) -> float:
    """A spot price may climb back to the config's at any time, so that much is set aside."""
    return 0.0 if worker.record.owned else max(worker.record.price, worker.instance_type.price)


def give_back(workers: Iterable[Worker], price: float) -> None:
    """Shut down idle workers, dearest first, until those that are leaving add up to `price`."""
    idle = []
    for worker in workers:
        if worker.state is SHUTDOWN:
            price -= counted_price(worker)
        elif worker.is_warm:
            continue
        elif worker.state is IDLE and worker.takes_work and counted_price(worker):
            idle.append(worker)
    for worker in sorted(idle, key=counted_price, reverse=True):
        if round(price, 9) <= 0:
            break
        price -= counted_price(worker)
        worker.shut_down("it makes way under MaxPricePerHour for what waiting containers need")
