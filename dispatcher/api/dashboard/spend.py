"""The fleet's price against time."""

from collections.abc import Iterable
from itertools import accumulate

from dispatcher.model.instance import InstanceRecord

STEPS = 120


def prices(records: Iterable[InstanceRecord], since: float, now: float) -> list[float]:
    """The mean price per hour in each of STEPS equal parts. A VM's age adds nothing to the work."""
    step_s, changes = (now - since) / STEPS, [0.0] * (STEPS + 2)

    def change(at: float, by: float) -> None:
        step, part = divmod(min(max((at - since) / step_s, 0), STEPS), 1)
        changes[int(step)] += by * (1 - part)
        changes[int(step) + 1] += by * part

    for record in records:
        if record.instance_id is not None:
            start = record.created_at
            for end, price in (*record.earlier_prices, (record.gone_at or now, record.price)):
                change(start, price)
                change(end, -price)
                start = end
    return [max(0.0, round(price, 6)) for price in accumulate(changes[:STEPS])]
