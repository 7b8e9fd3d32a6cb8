"""Several users on one fleet: shares, ageing, held room, limits and isolation."""

import random
from dataclasses import replace

import pytest

from dispatcher.api.replies import instance_reply
from dispatcher.cli.describe import instance_table
from dispatcher.scheduler.policy.backlog import Backlog
from test.scheduler.test_clouds import TwoMachines
from test.support.world import LARGE, SMALL, World, sleeper

GPU = LARGE | {"GPU": {"Stack": "cuda", "DeviceCount": 4}}


@pytest.fixture
def world():
    with World(thorough=False) as world:
        yield world


def settings(ann=None, bob=None, kind=SMALL, instances=4, **dispatch):
    users = {"ann": ann or {}, "bob": bob or {}}
    quiet = {"ProbeInterval": "1h", "SyncInterval": "1h", "TimeoutProbe": "3h"}
    body = {"types": {"only": kind}, "dispatch": {"Users": users} | dispatch}
    return body | {"MaxInstances": instances} | quiet


def submit(world, owner, specs):
    return [container.uuid for container in world.run(world.queue.submit(specs, owner=owner))]


def runs(world, uuids):
    return [run for uuid in uuids for run in world.cloud.truth.runs.get(uuid, ())]


def running(world, uuids):
    return [run for run in runs(world, uuids) if run.ended_at is None]


def varied(count, mean_s, vcpus=1):
    rng = random.Random(count + mean_s)
    return [sleeper(round(rng.uniform(0.5, 1.5) * mean_s, 2), vcpus) for _ in range(count)]


def vcpu_s(world, uuids, since=0):
    return sum(
        max(0, (run.ended_at or world.now) - max(since, run.started_at))
        * run.job.spec.resources.centi_cpus
        for run in runs(world, uuids)
    )


@pytest.mark.parametrize(("instances", "many"), [(1, 100), (8, 10_000)])
def test_five_behind_thousands_get_the_next_slots(world, instances, many):
    world.start(**settings(instances=instances))
    flood = submit(world, "ann", [replace(spec, priority=1000) for spec in varied(many, 100)])
    world.advance(1000)
    assert len(running(world, flood)) == instances
    came_at, five = world.now, submit(world, "bob", [sleeper(100)] * 5)
    world.advance(700)
    later = [run for run in runs(world, flood + five) if run.started_at > came_at + 1]
    later.sort(key=lambda run: run.started_at)
    assert {run.job.container_uuid for run in later[:5]} == set(five)


@pytest.mark.parametrize(
    ("kind", "instances", "anns", "bobs"),
    [
        (SMALL, 1, varied(100, 100), varied(101, 100)),
        (LARGE, 1, [sleeper(100)] * 200, [sleeper(100)] * 200),
        (LARGE, 2, varied(300, 100), varied(40, 600)),
        (LARGE, 2, varied(150, 100, vcpus=2), varied(200, 100)),
    ],
)
def test_shares_of_two_and_one_split_the_time(world, kind, instances, anns, bobs):
    world.start(**settings({"Share": 2}, kind=kind, instances=instances))
    bob = submit(world, "bob", bobs)
    world.advance(500)
    ann = submit(world, "ann", anns)
    world.advance(4500)
    assert not runs(world, [ann[-1], bob[-1]]), "the demand must last"
    assert vcpu_s(world, ann, 500) / vcpu_s(world, bob, 500) == pytest.approx(2, rel=0.1)


def test_purchases_are_shared_too(world):
    world.start(**settings({"Share": 2}, instances=30, Policy="plain"))
    world.do(world.scheduling.sharing.hold_back, "ann", "not yet")
    world.do(world.scheduling.sharing.hold_back, "bob", "not yet")
    ann, bob = (submit(world, user, [sleeper(1000)] * 50) for user in ("ann", "bob"))
    world.do(lambda: [world.scheduling.sharing.hold_back(user, None) for user in ("ann", "bob")])
    world.advance(300)
    assert (len(running(world, ann)), len(running(world, bob))) == (20, 10)


def test_a_long_time_alone_on_the_fleet_leaves_no_debt(world):
    world.start(**settings())
    submit(world, "ann", [sleeper(5000)] * 4)
    world.advance(4900)
    submit(world, "bob", varied(100, 100))
    world.advance(300)
    five = submit(world, "ann", [sleeper(1)] * 5)
    world.advance(150)
    assert len(runs(world, five)) == 5


def test_a_user_who_was_held_back_does_not_then_take_everything_for_as_long(world):
    world.start(**settings())
    world.do(world.scheduling.sharing.hold_back, "bob", "spent")
    ann, _ = submit(world, "ann", varied(300, 100)), submit(world, "bob", varied(300, 100))
    world.advance(3000)
    world.do(world.scheduling.sharing.hold_back, "bob", None)
    world.advance(1500)
    assert vcpu_s(world, ann, world.now - 700) > 0.3 * 700 * 400


@pytest.mark.parametrize(("aging", "first"), [({}, "old"), ({"Aging": 0}, "new")])
def test_priority_orders_a_users_work_until_it_has_aged_even_over_a_restart(world, aging, first):
    world.start(**settings(instances=1, **aging))
    submit(world, "ann", [sleeper(4000, priority=9)])
    (old,) = submit(world, "ann", [sleeper(10)])
    world.advance(3700)
    new, urgent = submit(world, "ann", [sleeper(10, priority=2), sleeper(10, priority=3)])
    world.restart()
    world.advance(600)
    order = sorted([old, new, urgent], key=lambda uuid: world.runs(uuid)[0].started_at)
    assert order[:2] == [urgent, {"old": old, "new": new}[first]]


@pytest.mark.parametrize(("owner", "after_s"), [("ann", 300), ("bob", 0)])
def test_room_is_held_for_a_large_container(world, owner, after_s):
    world.start(**settings(kind=LARGE, instances=2))
    small = submit(world, "ann", varied(300, 100))
    world.advance(300)
    large = submit(world, owner, [sleeper(10, vcpus=4, priority=2)])
    world.until(lambda: runs(world, large), within_s=after_s + 160)
    world.advance(20)
    assert len(running(world, small)) == 8


def test_a_pass_costs_steps_for_lanes_and_not_for_containers(world, monkeypatch):
    world.start(**settings({"MaxVCPUs": 1}))
    for user in ("ann", "bob"):
        submit(world, user, [sleeper(1000)] * 1000)
    world.advance(900)
    steps, lane_at = [], Backlog.lane_at
    monkeypatch.setattr(Backlog, "lane_at", lambda *given: steps.append(1) or lane_at(*given))
    world.advance(300)
    assert 4 <= len(steps) < 40


# Limits


def test_a_hold_starts_and_buys_nothing_and_says_why(world):
    world.start(**settings())
    world.do(world.scheduling.sharing.hold_back, "ann", "the till is empty")
    (uuid,) = submit(world, "ann", [sleeper(10)])
    world.advance(600)
    assert (world.status(uuid), world.bought()) == ("held back: the till is empty", [])
    world.do(world.scheduling.sharing.hold_back, "ann", None)
    world.finish()


@pytest.mark.parametrize(("key", "kind", "gpus"), [("MaxVCPUs", SMALL, 0), ("MaxGPUs", GPU, 1)])
def test_a_limit_holds_work_back_survives_a_restart_and_kills_nothing(world, key, kind, gpus):
    world.start(**settings({key: 2}, kind=kind))
    ann = submit(world, "ann", [sleeper(1000, gpus=gpus)] * 5)
    world.advance(200)
    assert len(world.bought()) == (1 if gpus else 2)
    world.restart()
    bob = submit(world, "bob", [sleeper(10, gpus=gpus)])
    world.advance(200)
    assert (len(running(world, ann)), len(runs(world, bob))) == (2, 1)
    assert world.status(ann[-1]) == f"held back: ann's {key} (2) is reached"
    world.reconfigure(**settings({key: 0}, kind=kind))
    world.advance(1000)
    assert [run.outcome for run in runs(world, ann)] == ["exited"] * 2
    assert world.status(ann[-1]) == f"held back: ann's {key} (0) must be raised: it needs 1"
    world.reconfigure(**settings({key: 3}, kind=kind))
    world.advance(200)
    assert len(running(world, ann)) == 3


def test_a_limit_that_a_reload_adds_counts_what_runs(world):
    world.start(types={"only": LARGE})
    ann = submit(world, "ann", [sleeper(1000)] * 2)
    world.advance(200)
    world.reconfigure(**settings({"MaxVCPUs": 3}, kind=LARGE))
    ann += submit(world, "ann", [sleeper(1000)] * 2)
    world.advance(200)
    assert len(running(world, ann)) == 3


def test_small_containers_cannot_keep_a_large_one_out_of_its_users_limit(world):
    world.start(**settings({"MaxVCPUs": 3}, kind=LARGE))
    small = submit(world, "ann", varied(100, 100))
    world.advance(300)
    too_large, large = submit(world, "ann", [sleeper(10, n, priority=2) for n in (4, 3)])
    world.until(lambda: len(running(world, small)) == 1)
    assert "kept for a larger container" in world.status(small[-1])
    world.until(lambda: world.runs(large), within_s=150)
    world.advance(100)
    assert (len(running(world, small)), world.runs(too_large)) == (3, [])


# Isolation


def users_by_instance(world, **uuids):
    found = {}
    for user, own in uuids.items():
        for run in runs(world, own):
            found.setdefault(run.instance_id, set()).add(user)
    return sorted(map(sorted, found.values()))


@pytest.mark.parametrize("mishap", ["none", "restart", "lost records"])
def test_an_instance_serves_one_user_for_life(world, mishap):
    world.start(**settings(kind=LARGE, Isolation="user"), TimeoutIdle="1h")
    ann = submit(world, "ann", [sleeper(1)])
    world.advance(200)
    if mishap == "lost records":
        world.lose_instance_records()
    if mishap != "none":
        world.restart()
    world.advance(10)
    bob, ann = submit(world, "bob", [sleeper(1)]), ann + submit(world, "ann", [sleeper(1)])
    world.advance(200)
    anns = 2 if mishap == "lost records" else 1
    assert users_by_instance(world, ann=ann, bob=bob) == [["ann"]] * anns + [["bob"]]


def test_an_instance_that_was_shared_takes_no_more_once_isolation_is_on(world):
    world.start(**settings(kind=LARGE, Isolation="user"))
    submit(world, "ann", [sleeper(1000)])
    world.advance(100)
    world.reconfigure(**settings(kind=LARGE))
    submit(world, "bob", [sleeper(1000)])
    world.advance(100)
    world.reconfigure(**settings(kind=LARGE, Isolation="user"))
    (later,) = submit(world, "ann", [sleeper(10)])
    world.advance(400)
    assert world.ran_on(later) == ["vm-2"]


def test_a_full_isolated_fleet_hands_an_instance_to_a_newcomer(world):
    world.start(**settings(kind=LARGE, instances=2, Isolation="user"))
    ann = submit(world, "ann", varied(300, 100))
    world.advance(500)
    bob = submit(world, "bob", [sleeper(10)] * 4)
    world.until(lambda: len(runs(world, bob)) == 4, within_s=250)
    assert users_by_instance(world, ann=ann, bob=bob) == [["ann"], ["ann"], ["bob"]]
    heading, *rows = instance_table(list(map(instance_reply, world.do(world.pool.views))))
    assert [line.split()[1] for line in (heading, *rows)] == ["USER", "ann", "bob"]


def test_isolated_users_split_the_fleet_by_their_shares_and_then_leave_it_be(world):
    world.start(**settings({"Share": 2}, instances=9, Isolation="user"))
    bob = submit(world, "bob", varied(200, 100))
    world.advance(500)
    ann = submit(world, "ann", varied(250, 100))
    world.advance(1000)
    bought = len(world.bought())
    world.advance(1000)
    assert len(world.bought()) == bought
    assert vcpu_s(world, ann, 1000) / vcpu_s(world, bob, 1000) == pytest.approx(2, rel=0.1)
    assert max(map(len, users_by_instance(world, ann=ann, bob=bob))) == 1


def test_a_machine_of_our_own_serves_one_user_at_a_time(world):
    world.add_cloud("other", TwoMachines)
    body = settings(Isolation="user") | {"types": {"other": LARGE | {"Cloud": "other"}}}
    body["dispatch"]["Clouds"] = {"other": {"Driver": "static"}}
    world.start(**body)
    ann = submit(world, "ann", varied(100, 100))
    world.advance(200)
    bob = submit(world, "bob", [sleeper(50)] * 2)
    world.until(lambda: len(runs(world, bob)) == 2, within_s=160)
    world.restart()
    world.advance(40)
    assert len(running(world, ann)) == 4
    world.advance(30)
    assert len(running(world, ann)) == 8
