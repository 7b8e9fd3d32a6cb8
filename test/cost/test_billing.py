import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from dispatcher.cost.billing import DAY_S, NANO, Occupancy, Window, bill, charges
from dispatcher.model.instance import EARLIER_PRICES_MAX, InstanceRecord

NOW = Window(now=10 * DAY_S)


def vm(created_at=0, gone_at=None, price=3600.0, instance_id="vm", **fields):
    """At the default price a second costs 1."""
    return InstanceRecord(
        "t", "c", "small", price, created_at, instance_id, gone_at=gone_at, **fields
    )


def split(record, stays, window=NOW):
    amounts = Counter()
    for charge in charges(record, stays, window):
        assert charge.amount >= 0
        amounts[charge.payer] += charge.amount
    assert amounts.total() == bill(record, window)
    return {payer: n / NANO for payer, n in amounts.items() if n > 1000}


def test_boot_idle_and_unused_room_are_apart():
    stays = [Occupancy(40, 140, 0.25, "a"), Occupancy(90, 190, 0.5, "b")]
    expected = {"boot": 30, "idle": 70, "a": 25, "b": 50, "unused": 75}
    assert split(vm(0, 250, ready_at=30), stays) == pytest.approx(expected)


def test_warmth_takes_the_boot_and_the_empty_time_while_the_vm_is_kept():
    record = vm(0, 250, ready_at=30).marked_warm(True, 10).marked_warm(False, 200)
    expected = {"boot": 10, "warm": 90, "a": 25, "unused": 75, "idle": 50}
    assert split(record, [Occupancy(40, 140, 0.25, "a")]) == pytest.approx(expected)


def test_shares_beyond_one_vm_are_scaled_down_only_while_they_overlap():
    stays = [Occupancy(0, 200, 0.9, "cpu"), Occupancy(100, 200, 0.6, "ram")]
    expected = {"cpu": 150, "ram": 40, "unused": 10}
    assert split(vm(0, 200, ready_at=0), stays) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (vm(0, 500, instance_id=None), {}),
        (vm(0, 500), {"boot": 500}),
        (vm(0, 15, ready_at=10), {"boot": 10, "idle": 50}),
        (vm(0, 15, ready_at=10, owned=True), {"boot": 10, "idle": 5}),
        (vm(NOW.now - 25, None, ready_at=NOW.now - 5), {"boot": 20, "idle": 5}),
        (vm(100, 90), {"idle": 60}),
    ],
    ids=["withdrawn", "never ready", "least bill", "owned", "live", "the clock went back"],
)
def test_what_an_empty_vm_costs(record, expected):
    assert split(record, []) == pytest.approx(expected)


def test_the_clouds_first_price_counts_from_the_start():
    record = vm(0, 300, ready_at=0).repriced(360, 20).repriced(360, 50).repriced(720, 200)
    assert split(record, [Occupancy(100, 300, 1, "a")]) == pytest.approx({"idle": 10, "a": 30})


def test_a_long_price_history_is_bounded_and_keeps_its_bill():
    record, paid = vm(0, 100_000), 0
    for step in range(1000):
        record = record.repriced(36.0 * (1 + step % 7), step * 100)
        paid += 1 + step % 7
    assert len(record.earlier_prices) == EARLIER_PRICES_MAX
    assert bill(record, NOW) / NANO == pytest.approx(paid)


@pytest.mark.parametrize("seed", range(100))
def test_the_split_matches_a_count_second_by_second(seed):
    rng = random.Random(seed)
    moments = range(DAY_S - 150, DAY_S + 150)

    def span():
        return sorted(rng.sample(moments, 2))

    (born, gone), (since, until) = span(), span()
    ready, deleted_until, now = rng.choice(moments), rng.choice(moments), moments.stop
    stays = sorted(Occupancy(*span(), rng.random(), f"stay {n}") for n in range(rng.randrange(8)))
    changes = [(at, rng.uniform(0, 99)) for at in sorted([born, *rng.sample(moments, 3)])]
    changes = [change for change in changes if born <= change[0] < gone]
    record = vm(born, ready_at=ready)
    for at, price in changes:
        record = record.repriced(price, at)
    record = replace(record, gone_at=gone)

    expected = Counter()
    for second in range(max(born, since), min(gone, until)):
        price, day = [p for at, p in changes if at <= second][-1] / 3600, second // DAY_S
        present = [stay for stay in stays if stay.start <= second < stay.end]
        load = sum(stay.share for stay in present)
        for stay in present:
            expected[stay.payer, day] += price * stay.share / max(load, 1)
        rest = "unused" if present else "boot" if second < ready else "idle"
        rest = "deleted" if rest != "boot" and second < deleted_until else rest
        expected[rest, day] += price * max(0, 1 - load)
    if since <= gone < until:
        expected["idle", gone // DAY_S] += max(0, 60 - (gone - born)) * record.price / 3600

    window, found = Window(now, since, until, deleted_until), Counter()
    for charge in charges(record, stays, window):
        found[charge.payer, charge.day] += charge.amount
    assert found.total() == bill(record, window)
    for key in found.keys() | expected.keys():
        assert found[key] / NANO == pytest.approx(expected[key], abs=1e-7), key
    cuts = itertools.pairwise([0, since, until, now + 1])
    assert sum(bill(record, Window(now, *cut)) for cut in cuts) == bill(record, Window(now))
