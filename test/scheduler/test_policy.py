"""The policy alone: no loop, no clock and no pool."""

from collections import Counter

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dispatcher.model.container import Container
from dispatcher.model.instance_type import DEFAULT_CLOUD, Gpu, InstanceType
from dispatcher.model.resources import Resources
from dispatcher.scheduler.policy.backlog import Backlog
from dispatcher.scheduler.policy.buy import plan
from dispatcher.scheduler.policy.fit import (
    eligible_types,
    explain_misfit,
    options_for,
    shape_of,
)
from dispatcher.scheduler.policy.market import Market
from dispatcher.scheduler.policy.place import place
from dispatcher.scheduler.policy.plain import Plain
from dispatcher.scheduler.policy.room import Room
from dispatcher.scheduler.policy.runtimes import Family
from dispatcher.worker.buyer import Offer
from dispatcher.worker.supply import Block
from test.support.world import GIB, sleeper

SMALL = InstanceType("small", "s", 1, 4 * GIB, 0.1)
ROOMY = InstanceType("roomy", "r", 2, 64 * GIB, 0.4)
LARGE = InstanceType("large", "l", 4, 16 * GIB, 0.4)
SPOT = InstanceType("spot", "l", 4, 16 * GIB, 0.05, preemptible=True)
GPU = InstanceType("gpu", "g", 4, 16 * GIB, 0.01, gpu=Gpu("cuda", device_count=1))
TYPES = [GPU, LARGE, ROOMY, SMALL, SPOT]


def shape(**request):
    return shape_of(sleeper(1, **request), 0)


def backlog_of(*requests):
    """Containers are named by their position."""
    backlog = Backlog()
    for number, request in enumerate(requests):
        wanted = shape(**request)
        types = eligible_types(wanted, TYPES, None)
        container = Container(str(number), number, sleeper(1, **request), 0, "")
        backlog.add(container, Family("work"), options_for(wanted, types), 0)
    return backlog


def room(kind, name="vm", slots=99, containers=0):
    return Room(name, kind, kind.size, slots, containers)


def market(refusals=None, closed=None, headroom=99, turns=99, slots=99):
    offer = Offer(closed, headroom, "the limit", turns, slots, boot_s=60)
    return Market(0, {DEFAULT_CLOUD: offer}, lambda kind: (refusals or {}).get(kind.name))


def placed(backlog, *rooms):
    return [(int(p.uuid), p.room.worker) for p in place(backlog, rooms, Plain(), market(), [])]


def planned(backlog, coming=(), **conditions):
    return plan(backlog.lanes(), coming, Plain(), market(**conditions))


def purchases(result):
    return [bought.instance_type.name for bought, _ in result.purchases]


def test_ram_need_includes_the_reserve_and_five_percent():
    assert shape_of(sleeper(1, ram=900), 50).need.ram_bytes == 1000


@pytest.mark.parametrize(
    ("request_", "price_factor", "expected"),
    [
        ({}, None, [SMALL, ROOMY, LARGE]),
        ({}, 3.9, [SMALL]),
        ({}, 4, [SMALL, ROOMY, LARGE]),
        ({}, 0, [SMALL]),
        ({"ram": 4 * GIB * 95 // 100}, 1, [SMALL]),
        ({"ram": 4 * GIB * 95 // 100 + 2}, 1, [ROOMY, LARGE]),
        ({"preemptible": True}, None, [SPOT]),
        ({"gpus": 1}, None, [GPU]),
        ({"gpus": 2}, None, []),
    ],
)
def test_eligible_types(request_, price_factor, expected):
    assert list(eligible_types(shape(**request_), TYPES, price_factor)) == expected


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"vcpus": 4.5}, "needs 4.5 vCPUs; the largest on offer is large, with 4 vCPUs"),
        ({"vcpus": 3, "ram": 32 * GIB}, "among types with 3 vCPUs is large, with 16"),
        ({"gpus": 2}, "needs 2 GPUs; the largest on offer is gpu"),
        ({"gpus": 1, "preemptible": True}, "no preemptible instance type has any"),
    ],
)
def test_misfit_names_the_resource_and_the_largest_on_offer(request_, words):
    assert words in explain_misfit(shape(**request_), TYPES)


def test_busy_worker_is_filled_first_and_then_the_cheaper():
    rooms = room(LARGE, "dear"), room(SMALL, "cheap"), room(LARGE, "busy", slots=1, containers=1)
    assert placed(backlog_of({}, {}, {}), *rooms) == [(0, "busy"), (1, "cheap"), (2, "dear")]


def test_cpu_work_is_kept_off_gpu_and_spot_workers():
    assert placed(backlog_of({}), room(GPU), room(SPOT)) == []


REQUESTS = st.lists(
    st.fixed_dictionaries(
        {
            "vcpus": st.sampled_from([0.5, 1, 2, 4]),
            "ram": st.sampled_from([GIB, 6 * GIB]),
            "priority": st.integers(1, 3),
        }
    ),
    max_size=20,
)


@given(REQUESTS, st.integers(1, 8))
def test_one_room_takes_whatever_fits_in_order_of_priority_and_age(requests, slots):
    free, expected = LARGE.size, []
    for number in sorted(range(len(requests)), key=lambda n: -requests[n]["priority"]):
        need = shape(**requests[number]).need
        if need.fits_in(free) and len(expected) < slots:
            free = free.minus(need)
            expected.append((number, "vm"))
    backlog = backlog_of(*requests)
    assert placed(backlog, room(LARGE, slots=slots)) == expected
    assert len(backlog) == len(requests) - len(expected)


@given(REQUESTS)
@example([{"vcpus": 0.5, "ram": 12 * GIB}, {"vcpus": 4}])
def test_nothing_is_bought_twice(requests):
    backlog = backlog_of(*requests)
    first = planned(backlog)
    assert sum(prospect.covered for prospect in first.prospects.values()) == len(requests)
    coming = [room(bought.instance_type) for bought, _ in first.purchases]
    assert purchases(planned(backlog, coming)) == []


def test_room_left_by_a_big_container_is_counted_for_small_ones():
    assert purchases(planned(backlog_of({"vcpus": 3}, {}, {}))) == ["large", "small"]


def test_refused_type_falls_through_but_a_busy_cloud_is_waited_for():
    assert purchases(planned(backlog_of({}), refusals={"small": Block(1, "sold out")})) == ["roomy"]
    result = planned(backlog_of({}, {}, {}), turns=2)
    assert (purchases(result), result.crowded_out) == (["small", "small"], Counter())


def test_at_the_limit_the_most_urgent_is_bought_for():
    result = planned(backlog_of({}, {}, {"vcpus": 4, "priority": 2}), headroom=1)
    assert purchases(result) == ["large"]
    assert result.purchases[0][1].startswith("for container 2:")
    assert {kind.name: n for kind, n in result.crowded_out.items()} == {"small": 2}
    assert [prospect.obstacle for prospect in result.prospects.values()] == [None, "the limit"]


def test_closed_cloud_sells_nothing_and_crowds_nothing_out():
    result = planned(backlog_of({}), closed="down", headroom=0)
    assert (result.purchases, result.crowded_out) == ([], Counter())


def test_a_container_that_asks_for_nothing_still_takes_some_cpu():
    assert shape(vcpus=0, ram=0).need == Resources(1, 0, 0, 0)
