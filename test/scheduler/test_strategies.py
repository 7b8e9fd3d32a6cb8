"""Each strategy against its definition, on seeded fleets."""

import random

import pytest

from dispatcher.model.errors import Conflict
from dispatcher.model.plan import Ask, Strategy
from dispatcher.model.resources import Resources
from dispatcher.scheduler.policy.strategies import DoesNotFit, Host, share_out

NEED = Resources(100)


def host(name, capacity, present=0, used=None):
    used = present if used is None else used
    return Host(name, capacity, present, Resources(used * 100), Resources((used + capacity) * 100))


def plan(strategy, copies, hosts, limit=0):
    return share_out(Ask(Strategy(strategy), copies, limit), hosts, NEED)


def cases():
    rng = random.Random(9)
    for _ in range(600):
        hosts = []
        for number in range(rng.randrange(6)):
            present = rng.randrange(4)
            hosts.append(host(f"h{number}", rng.randrange(7), present, present + rng.randint(1, 4)))
        yield hosts, rng.randint(1, rng.choice([4, 14])), rng.choice([0, 0, 1, 2, 3, 5])


def accepted(strategy):
    found = []
    for hosts, copies, limit in cases():
        try:
            found.append((hosts, copies, limit, plan(strategy, copies, hosts, limit)))
        except Conflict:
            continue
    assert len(found) > 50
    return found


def outcome(*arguments):
    try:
        return plan(*arguments)
    except Conflict as refusal:
        return str(refusal)


@pytest.mark.parametrize("strategy", Strategy)
def test_a_plan_fits_and_ignores_the_order_of_the_workers(strategy):
    for hosts, copies, limit, added in accepted(strategy):
        assert all(0 <= added[h.name] <= h.capacity for h in hosts)
        assert all(added.values())
        assert strategy.per_worker or added.total() == copies
        shuffled = random.Random(copies).sample(hosts, len(hosts))
        assert plan(strategy, copies, shuffled, limit) == added


@pytest.mark.parametrize("strategy", Strategy)
def test_a_refusal_names_the_most_that_would_fit(strategy):
    refusals = 0
    for hosts, copies, limit in cases():
        try:
            plan(strategy, copies, hosts, limit)
        except DoesNotFit as refusal:
            refusals, most = refusals + 1, refusal.would_fit
            assert most < copies
            assert f"and {most} would fit" in outcome(strategy, most + 1, hosts, limit)
            assert not most or "would fit" not in outcome(strategy, most, hosts, limit)
        except Conflict:
            assert strategy is Strategy.FILL
    assert refusals > 50


def test_auto_evens_out_the_copies_up_to_the_limit():
    assert plan("auto", 3, [host("a", 9, 2), host("b", 5), host("c", 6)]) == {"b": 1, "c": 2}
    for hosts, _, limit, added in accepted("auto"):
        count = {h.name: h.present + added[h.name] for h in hosts}
        open_ = [h for h in hosts if added[h.name] < h.capacity and count[h.name] < (limit or 99)]
        for name in added:
            assert not limit or count[name] <= limit
            assert all(count[name] <= count[other.name] + 1 for other in open_)


def test_global_evens_out_the_fraction_in_use():
    hosts = [host("a", 2), host("b", 12, used=4), host("c", 8)]
    assert plan("global", 3, hosts) == {"b": 1, "c": 2}
    for hosts, copies, _, added in accepted("global"):
        assert added == plan("global", copies, hosts)

        def fraction(h, more):
            return h.used.plus(NEED, more).share_of(h.size)

        highest = max(fraction(h, added[h.name]) for h in hosts if added[h.name])
        rest = [fraction(h, added[h.name] + 1) for h in hosts if added[h.name] < h.capacity]
        assert highest <= min(rest, default=1)


def test_drained_fills_the_tightest_worker_before_the_next():
    hosts = [host("roomy", 5), host("idle", 2), host("used", 2, used=6)]
    assert plan("drained", 3, hosts) == {"used": 2, "idle": 1}
    for hosts, copies, _, added in accepted("drained"):
        assert added == plan("drained", copies, hosts)
        unfilled = [h for h in hosts if added[h.name] < h.capacity]
        assert sum(h.name in added for h in unfilled) <= 1
        assert all(h.capacity <= u.capacity for h in hosts if h.name in added for u in unfilled)


def test_each_adds_as_many_to_each_of_the_roomiest():
    assert "and 1 would fit" in outcome("each", 2, [host("a", 1), host("b", 5), host("c", 0)])
    for hosts, copies, limit, added in accepted("each"):
        assert set(added.values()) == {copies}
        assert len(added) == (limit or sum(h.capacity > 0 for h in hosts))
        least = min(h.capacity for h in hosts if h.name in added)
        assert all(h.capacity <= least for h in hosts if h.name not in added)


def test_fill_tops_up_those_that_have_the_most():
    hosts = [host("a", 9), host("b", 2, 1), host("c", 0, 3)]
    assert plan("fill", 3, hosts, 2) == {"b": 2}
    assert plan("fill", 3, hosts) == {"a": 3, "b": 2}
    assert outcome("fill", 3, hosts, 1).startswith("already filled")
    for hosts, copies, limit, added in accepted("fill"):
        assert all(h.present + added[h.name] == copies for h in hosts if h.name in added)
        filled = [h for h in hosts if h.present + added[h.name] >= copies]
        assert len(filled) == limit if limit else all(h in filled for h in hosts if h.capacity)
        able = [h for h in hosts if h not in filled and h.present + h.capacity >= copies]
        assert all(h.present >= other.present for h in filled for other in able)
