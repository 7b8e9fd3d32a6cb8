"""Plans and type labels, with the real scheduler on the virtual clock."""

import asyncio
import random
from collections import Counter

import pytest

from dispatcher.model.errors import Conflict, StorageError
from dispatcher.model.instance import Intent
from dispatcher.model.plan import Ask, Planned, Strategy
from dispatcher.queue.sql import rows
from dispatcher.scheduler.policy import bulk
from dispatcher.scheduler.policy.strategies import DoesNotFit
from test.support.world import GIB, LARGE, SMALL, sleeper

ONLY_LARGE = {"large": LARGE}
COPY = sleeper(900, name="copy")


async def planning(world, strategy, copies, limit=0, spec=COPY, owner="admin", key=None):
    ask = Ask(Strategy(strategy), copies, limit)
    with world.scheduling.plans.promising(spec, owner, ask) as make:
        stored = await world.queue.submit(
            [spec], owner=owner, idempotency_key=key, planned=Planned(ask, make)
        )
    return [container.uuid for container in stored]


def plan(world, *arguments, **options):
    return world.run(planning(world, *arguments, **options))


def capacity(world, spec=COPY, owner="admin"):
    return world.do(world.scheduling.plans.capacity, spec, owner)


def free(world, spec=COPY, owner="admin"):
    return [host.capacity for host in capacity(world, spec, owner).hosts.values()]


def landed(world, uuids):
    world.until(lambda: all(map(world.runs, uuids)))
    return Counter(world.ran_on(uuid)[0] for uuid in uuids)


def users(**settings):
    names = ("ann", "bob")
    return {"Users": {n: {"Token": n * 12, "Trusted": True, **settings} for n in names}}


@pytest.fixture
def fleet(world):
    """Three workers of 4 vCPUs, with room for 0, 1 and 3 copies."""
    world.start(types=ONLY_LARGE, MaxInstances=3)
    for vcpus in (3, 2):
        world.running(5000, vcpus=vcpus)
    landed(world, plan(world, "auto", 3, 1, sleeper(5000, vcpus=0.01, name="pin")))
    assert free(world) == [0, 1, 3]
    return world


@pytest.mark.parametrize(
    ("ask", "expected"),
    [
        (("auto", 3), {"vm-2": 1, "vm-3": 2}),
        (("global", 2), {"vm-3": 2}),
        (("drained", 2), {"vm-2": 1, "vm-3": 1}),
        (("each", 1), {"vm-2": 1, "vm-3": 1}),
        (("fill", 3, 1), {"vm-3": 3}),
    ],
)
def test_an_accepted_plan_lands_as_it_was_shown(fleet, ask, expected):
    shares = fleet.do(capacity(fleet).plan, Ask(Strategy(ask[0]), *ask[1:]))
    assert {share.worker.record.instance_id: share.copies for share in shares} == expected
    assert landed(fleet, plan(fleet, *ask)) == expected
    fleet.finish(9000)


def test_a_refused_plan_gives_the_number_and_reserves_nothing(fleet):
    before = free(fleet), len(fleet.queue.unfinished)
    with pytest.raises(Conflict, match=r"asks for 5, and 4 would fit; MaxInstances \(3\)"):
        plan(fleet, "drained", 5)
    fleet.advance(100)
    assert (free(fleet), len(fleet.queue.unfinished)) == before
    assert landed(fleet, plan(fleet, "drained", 4)).total() == 4


def test_a_plan_that_cannot_be_stored_reserves_and_buys_nothing(world, monkeypatch):
    def fail(*_):
        raise StorageError("the disk is full")

    world.start(MaxInstances=2)
    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(rows, "store", fail)
        plan(world, "drained", 8)
    world.advance(100)
    assert not world.bought()
    assert landed(world, plan(world, "drained", 8)) == {"vm-1": 4, "vm-2": 4}


async def twice(world, copies):
    plans = [planning(world, "drained", copies) for _ in range(2)]
    return await asyncio.gather(*plans, return_exceptions=True)


def test_plans_made_together_never_share_room(fleet):
    first, second = fleet.run(twice(fleet, 3))
    assert (len(first), second.would_fit) == (3, 1)


@pytest.mark.parametrize("limit", [{"MaxInstances": 3}, {"dispatch": {"MaxPricePerHour": 1.5}}])
def test_plans_made_together_never_share_what_can_be_bought(world, limit):
    world.start(types=ONLY_LARGE, **limit)
    first, second = world.run(twice(world, 8))
    assert (len(first), second.would_fit) == (8, 4)


def test_a_plan_leaves_a_warm_pool_its_room(world):
    quick = {"quick": {"VCPUs": 1, "RAM": "1GiB", "Warm": 3}}
    world.start(types=ONLY_LARGE, MaxInstances=1, dispatch={"Environments": quick})
    world.advance(200)
    assert free(world) == [1]


def test_a_repeated_request_gets_its_containers_though_nothing_fits_now(fleet):
    first = plan(fleet, "drained", 4, key="k")
    assert plan(fleet, "drained", 4, key="k") == first
    with pytest.raises(Conflict, match="already used"):
        plan(fleet, "auto", 4, key="k")


def test_fill_counts_the_copies_that_are_there(fleet):
    plan(fleet, "each", 1)
    assert landed(fleet, plan(fleet, "fill", 3, 1)) == {"vm-3": 2}
    with pytest.raises(Conflict, match="already filled"):
        plan(fleet, "fill", 3, 1)


@pytest.mark.parametrize("strategy", ["each", "fill"])
def test_each_and_fill_buy_nothing(world, strategy):
    world.start()
    with pytest.raises(Conflict, match="0 would fit"):
        plan(world, strategy, 1)


@pytest.mark.parametrize("restart", [False, True])
def test_room_on_new_instances_is_kept_from_more_urgent_work(world, restart):
    world.start(types=ONLY_LARGE, MaxInstances=3, MaxConcurrentInstanceCreateOps=1)
    uuids = plan(world, "auto", 6, 2)
    world.submit_all([sleeper(900, priority=9)] * 12)
    world.until(lambda: len(world.cloud.machines) == 3)
    assert "its strategy chose" in world.status(uuids[-1])
    if restart:
        world.restart()
    assert landed(world, uuids) == {"vm-1": 2, "vm-2": 2, "vm-3": 2}
    assert world.now < 300
    world.finish(9000)


@pytest.mark.parametrize("fate", ["killed", "held", "restart before the order"])
def test_copies_whose_worker_falls_away_run_elsewhere(world, fate):
    world.start(types=ONLY_LARGE, MaxConcurrentInstanceCreateOps=1)
    uuids = plan(world, "auto", 3, 1)
    if fate == "restart before the order":
        assert len(world.do(world.pool.views)) < 3
        world.restart()
    else:
        world.until(lambda: any(view.instance_id for view in world.pool.views()))
        act = world.pool.kill if fate == "killed" else world.pool.set_intent
        world.run(act("vm-1", "" if fate == "killed" else Intent.HOLD))
    world.until(lambda: not world.queue.unfinished)
    assert all(world.container(uuid).succeeded for uuid in uuids)


def test_copies_whose_type_is_sold_out_run_on_another(world):
    world.start()
    world.cloud.sold_out.add("small")
    uuids = plan(world, "auto", 3, 1)
    world.finish()
    assert set(world.bought()) == {"large"}
    assert all(world.container(uuid).succeeded for uuid in uuids)


def test_a_cancelled_copy_gives_its_room_back(world):
    world.start(types=ONLY_LARGE, MaxInstances=1)
    uuids = plan(world, "drained", 4)
    world.first_machine()
    assert free(world) == [0]
    world.run(world.queue.cancel(uuids[0], "enough"))
    assert free(world) == [1]
    world.finish()
    assert not world.runs(uuids[0])


def test_a_plan_takes_nothing_that_waiting_work_is_counting_on(world):
    world.start(types=ONLY_LARGE, MaxInstances=1)
    world.submit_all([sleeper(900)] * 9)
    world.first_machine()
    with pytest.raises(Conflict, match="0 would fit; waiting containers need all"):
        plan(world, "drained", 1)


def test_a_plan_counts_against_its_owners_limits(world):
    world.start(types=ONLY_LARGE, dispatch=users(MaxVCPUs=5))
    with pytest.raises(Conflict, match="5 would fit; ann's own limits"):
        plan(world, "drained", 6, owner="ann")
    uuids = plan(world, "drained", 5, owner="ann")
    with pytest.raises(Conflict, match=r"0 would fit; ann's MaxVCPUs \(5\) is reached"):
        plan(world, "drained", 1, owner="ann")
    [other] = world.run(world.queue.submit([sleeper(1, priority=9)], owner="ann"))
    landed(world, uuids)
    assert not world.runs(other.uuid)
    landed(world, plan(world, "auto", 2, 1, owner="bob"))
    world.run(world.queue.cancel(uuids[0], "enough"))
    world.advance(60)
    with pytest.raises(Conflict, match=r"asks for 2 on each .* 1 would fit; ann's own limits"):
        plan(world, "each", 2, 1, owner="ann")


def test_a_plan_stays_off_another_users_instances(world):
    world.start(types=ONLY_LARGE, dispatch=users() | {"Isolation": "user"})
    anns, bobs = (plan(world, "drained", 1, owner=name) for name in ("ann", "bob"))
    assert landed(world, anns + bobs) == {"vm-1": 1, "vm-2": 1}
    assert free(world, owner="bob") == [0, 3]


def test_what_capacity_says_can_be_bought_is_what_a_plan_gets(world):
    rng = random.Random(4)
    world.start()
    for _ in range(25):
        cap, most = rng.choice([0, 0.1, 0.3, 0.75, 2.2]), rng.randint(1, 9)
        world.reconfigure(MaxInstances=most, dispatch={"MaxPricePerHour": cap})
        found = capacity(world)
        lots = world.do(bulk.most, found.per_type, found.market)
        copies = sum(lot.copies for lot in lots)
        for asked in range(1, copies + 1):
            shares = world.do(found.plan, Ask(Strategy.DRAINED, asked))
            assert sum(share.copies for share in shares) == asked
            assert len(shares) <= most
            assert sum(share.kind.price for share in shares) <= (cap or 99) + 1e-9
        with pytest.raises(DoesNotFit, match=f"and {copies} would fit"):
            world.do(found.plan, Ask(Strategy.DRAINED, copies + 1))
    assert not world.bought()


def test_usable_memory_is_below_physical(world):
    world.start(types={"large": LARGE | {"VCPUs": 16}})
    reserve = world.config.containers.reserve_extra_ram_bytes
    quarter = sleeper(1, ram=4 * GIB - reserve)
    assert list(capacity(world, quarter).per_type.values()) == [3]
    with pytest.raises(Conflict, match=r"0 would fit: it needs .* of RAM"):
        capacity(world, sleeper(1, ram=16 * GIB - reserve))


LABELLED = {
    "small": SMALL,
    "arm": LARGE | {"Arch": "aarch64", "Labels": {"Disk": "NVMe", "secure": True}},
    "t4": LARGE | {"Price": 1, "GPU": {"DeviceCount": 1, "Model": "T4"}},
    "a100": LARGE | {"Price": 3, "GPU": {"DeviceCount": 1, "Model": "A100"}},
}


@pytest.mark.parametrize(
    ("requires", "gpus", "bought"),
    [
        ({"arch": "aarch64"}, 0, "arm"),
        ({"disk": "nvme", "secure": "true"}, 0, "arm"),
        ({"gpu_model": "h100, a100"}, 1, "a100"),
    ],
)
def test_a_container_runs_only_on_a_type_with_its_labels(world, requires, gpus, bought):
    world.start(types=LABELLED)
    world.idle_machine(gpus=gpus)
    uuid, machine = world.running(9, gpus=gpus, requires=tuple(requires.items()))
    assert machine.order.instance_type.name == bought
    world.restart()
    assert dict(world.container(uuid).spec.requires) == requires


@pytest.mark.parametrize(
    ("requires", "vcpus", "cause"),
    [
        ({"gpu_model": "H100"}, 1, "H100, which no instance type has; on offer: A100, T4"),
        ({"arch": "amd64", "disk": "nvme"}, 1, "type with arch=amd64 has; none has that label"),
        ({"type": "small"}, 2, "among the types with type=small, it needs 2 vCPUs"),
    ],
)
def test_labels_that_no_type_satisfies_end_it_with_the_cause(world, requires, vcpus, cause):
    world.start(types=LABELLED)
    uuid = world.submit(1, vcpus=vcpus, requires=tuple(requires.items()))
    world.finish()
    assert world.container(uuid).outcome == "unsatisfiable"
    assert cause in world.container(uuid).message
