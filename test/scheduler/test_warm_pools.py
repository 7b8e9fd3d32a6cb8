from itertools import pairwise

import pytest

from dispatcher.cost.billing import Overhead, Window, charges
from dispatcher.model.container import Spec, Step
from dispatcher.model.resources import Resources
from test.support.world import EPOCH, GIB, LARGE, SMALL, sleeper

OLD, NEW = "sha256:" + "a" * 64, "sha256:" + "b" * 64
HUGE = {"VCPUs": 64, "RAM": "256GiB", "Price": 6}


def settings(warm=2, types=None, quick=None, dispatch=None, **cloud):
    environments = {"quick": {"Warm": warm} | (quick or {})}
    dispatch = {"Environments": environments} | (dispatch or {})
    return {"types": types or {"small": SMALL}, "dispatch": dispatch, **cloud}


def pool(world):
    return world.scheduler.warm_pools["quick"]


def warm_up(world, **given):
    world.new_machines_have(boot_s=60, registry={"tool:1": OLD, "tool:2": NEW}, pull_s=20)
    world.start(**settings(**given))
    refilled(world)


def refilled(world, within_s=300):
    world.advance(0.1)
    world.until(lambda: pool(world).ready == pool(world).settings.warm, within_s)


def start_s(world, seconds=1000, image=None):
    """Submit to the environment, and say how long the start took."""
    step = Step(("sleep", str(seconds)), image=image)
    [uuid] = world.submit_all([Spec((step,), Resources(100, GIB), environment="quick")])
    return world.until(lambda: world.runs(uuid)), world.runs(uuid)[0]


def live(world):
    return [machine.order.instance_type.name for machine in world.cloud.live]


def test_applying_the_same_config_again_changes_nothing(world):
    warm_up(world, quick={"Image": "tool:1"})
    before = world.run(world.records.live())
    world.reconfigure(**settings(quick={"Image": "tool:1"}))
    assert pool(world).ready == 2
    world.advance(600)
    assert world.run(world.records.live()) == before


def test_the_size_counts_free_and_booting_room_only(world):
    world.new_machines_have(boot_s=60)
    world.start(**settings(warm=2))
    world.advance(30)
    world.reconfigure(**settings(warm=3))
    refilled(world)
    assert len(world.bought()) == 3
    start_s(world)
    refilled(world)
    assert len(world.bought()) == 4


@pytest.mark.parametrize(
    ("limit", "quota", "reason"),
    [
        ({"MaxInstances": 2}, 9, "MaxInstances (2)"),
        ({"dispatch": {"MaxPricePerHour": 0.25}}, 9, "MaxPricePerHour (0.25)"),
        ({}, 2, "quota"),
    ],
)
def test_warmth_obeys_each_limit_and_says_so(world, limit, quota, reason):
    world.cloud.quota = quota
    world.start(**settings(warm=5, **limit))
    world.advance(200)
    assert len(world.bought()) == 2
    assert "environment quick: 2 of 5 slots are warm" in world.problems()
    assert reason in pool(world).shortfall


@pytest.mark.parametrize("limit", [{"MaxInstances": 1}, {"dispatch": {"MaxPricePerHour": 0.1}}])
def test_a_lowered_limit_ends_warm_instances(world, limit):
    warm_up(world, warm=3)
    world.reconfigure(**settings(warm=3, **limit))
    world.advance(300)
    assert (len(live(world)), len(world.bought())) == (1, 3)


def test_each_claim_gets_its_own_slot_at_once_and_the_pool_refills(world):
    warm_up(world)
    (first_s, first), (second_s, second) = start_s(world), start_s(world)
    assert max(first_s, second_s) < 0.05
    assert first.instance_id != second.instance_id
    assert "kept warm" in world.container(first.job.container_uuid).attempts[0].reason
    refilled(world, within_s=70)
    world.advance(300)
    assert len(world.bought()) == 4


def test_a_failing_refill_backs_off(world):
    world.cloud.sold_out = {"small"}
    world.start(**settings(warm=1))
    world.advance(600)
    assert 2 <= len(world.cloud.link.calls["create"]) <= 11
    world.cloud.sold_out = set()
    refilled(world)


def test_a_claim_on_an_empty_pool_waits_for_a_boot(world):
    warm_up(world, warm=1)
    start_s(world)
    assert 55 < start_s(world)[0] < 65


def test_a_surplus_goes_at_the_idle_timeout_and_the_rest_stays(world):
    warm_up(world, warm=3)
    world.advance(500)
    world.reconfigure(**settings(warm=1))
    world.advance(55)
    assert len(live(world)) == 3
    world.advance(1000)
    assert (len(live(world)), len(world.bought())) == (1, 3)


def test_the_room_gathers_on_one_instance_again(world):
    warm_up(world, warm=4, types={"large": LARGE})
    start_s(world, 200)
    refilled(world)
    assert len(live(world)) == 2
    world.advance(300)
    assert (len(live(world)), pool(world).ready) == (1, 4)


def test_a_huge_instance_is_only_a_stopgap(world):
    types, quick = {"small": SMALL, "huge": HUGE}, {"Image": "tool:1"}
    world.new_machines_have(boot_s=60, registry={"tool:1": OLD}, pull_s=90)
    world.start(**settings(warm=0, types=types))
    world.idle_machine(vcpus=32)
    world.reconfigure(**settings(warm=1, types=types, quick=quick))
    refilled(world, within_s=95)
    for _ in range(30):
        world.advance(10)
        assert pool(world).ready == 1
    assert (live(world), world.bought()) == (["small"], ["huge", "small"])


@pytest.mark.parametrize("sold_out", [set(), {"small"}])
def test_deleting_an_environment_ends_its_refill(world, sold_out):
    world.cloud.sold_out = sold_out
    world.new_machines_have(boot_s=60)
    world.start(**settings())
    world.advance(10)
    creates = len(world.cloud.link.calls["create"])
    world.reconfigure(types={"small": SMALL})
    world.cloud.sold_out = set()
    world.finish(within_s=15)
    world.advance(1000)
    assert len(world.cloud.link.calls["create"]) == creates > 0


def test_an_update_replaces_the_free_room_and_lets_running_work_finish(world):
    types = {"small": SMALL, "large": LARGE}
    warm_up(world, warm=1, types=types, quick={"Image": "tool:1"})
    _, run = start_s(world, 300, "tool:1")
    refilled(world)
    world.reconfigure(**settings(warm=1, types=types, quick={"Image": "tool:2", "VCPUs": 3}))
    world.advance(600)
    assert (run.outcome, live(world), pool(world).ready) == ("exited", ["large"], 1)
    assert set(world.cloud.live[0].images.values()) == {NEW}


def test_the_first_digest_is_pinned_through_refills_and_restarts(world):
    warm_up(world, warm=1, quick={"Image": "tool:1"})
    world.new_machines_have(boot_s=60, registry={"tool:1": NEW}, pull_s=20)
    for _ in range(2):
        waited_s, run = start_s(world, image="tool:1")
        assert (waited_s < 0.05, run.job.spec.steps[0].image) == (True, f"tool:1@{OLD}")
        refilled(world)
        world.restart(down_s=5)
        refilled(world)
    assert [set(machine.images.values()) for machine in world.cloud.live] == [{OLD}] * 3


def test_an_image_that_cannot_be_pulled_is_named_and_tried_again(world):
    world.start(**settings(warm=1, quick={"Image": "tool:1"}))
    world.advance(100)
    assert "0 of 1 slots are warm: cannot pull the image tool:1" in world.problems()
    world.first_machine().registry["tool:1"] = OLD
    refilled(world)
    assert (world.problems(), len(world.bought())) == ("", 1)


def test_a_restart_tells_used_room_from_free_and_tops_the_pool_up(world):
    warm_up(world, warm=3)
    _, run = start_s(world, 2000)
    refilled(world)
    silent = next(machine for machine in world.cloud.live if not machine.running)
    silent.silent = True
    world.restart(down_s=100)
    refilled(world, within_s=500)
    assert run.ended_at is None
    assert len(world.bought()) == 5
    assert start_s(world)[1].instance_id not in (run.instance_id, silent.id)


def test_warm_instances_go_if_the_environment_went_while_we_were_down(world):
    warm_up(world)
    world.restart(down_s=5, types={"small": SMALL})
    world.finish(within_s=100)


def test_resyncs_and_repeated_news_never_count_used_room_as_warm(world):
    warm_up(world, warm=1, MaxInstances=1)
    _, run = start_s(world, 2000)
    machine = world.first_machine()
    for _ in range(4):
        [status] = world.do(machine.report).attempts
        for listener in machine.exit_listeners:
            world.do(listener, status)
        world.do(machine.hang_up)
        world.advance(200)
        assert (pool(world).ready, run.ended_at) == (0, None)


def test_health_names_a_short_pool_and_a_lasting_shortfall_brings_a_resync(world):
    limits = {"MaxInstances": 1, "SyncInterval": "1h"}
    world.new_machines_have(boot_s=60)
    world.start(**settings(warm=2, **limits))
    world.advance(30)
    assert world.problems() == ""
    world.advance(60)
    assert world.problems() == ""
    world.reconfigure(**settings(warm=2, quick={"MinReady": 0.6}, **limits))
    world.advance(1)
    assert "environment quick: 1 of 2 slots are warm: MaxInstances" in world.problems()
    listings = len(world.cloud.link.calls["instances"])
    world.advance(301)
    assert len(world.cloud.link.calls["instances"]) == listings + 1
    world.reconfigure(**settings(warm=0, **limits))
    world.advance(1)
    assert world.problems() == ""


def test_an_environment_that_fits_no_type_says_why(world):
    world.start(**settings(quick={"VCPUs": 9}))
    world.advance(1)
    assert "0 of 2 slots are warm: it needs 9 vCPUs" in world.problems()


def test_deleting_a_pool_reports_each_failed_destroy_and_sees_all_through(world):
    warm_up(world, warm=3)
    world.cloud.failure_rates["destroy"] = 1
    world.reconfigure(types={"small": SMALL})
    world.advance(100)
    assert all(f"destroying vm-{n} failed" in world.problems() for n in (1, 2, 3))
    world.cloud.failure_rates.clear()
    world.finish()


@pytest.mark.parametrize("users", [{}, {"ann": {}}])
def test_a_backlog_at_the_limit_leaves_the_warm_room_alone(world, users):
    warm_up(world, warm=1, MaxInstances=2, dispatch={"Users": users})
    batch = world.submit_all([sleeper(50, priority=9)] * 40)
    for _ in range(3):
        world.advance(350)
        assert start_s(world, 10)[0] < 0.05
    assert sum(bool(world.runs(uuid)) for uuid in batch) >= 19


def test_a_full_fleet_gives_room_back_to_the_pool_bit_by_bit(world):
    given = {"types": {"large": LARGE}, "MaxInstances": 1}
    world.start(**settings(warm=0, **given))
    batch = world.submit_all([sleeper(20 + 7 * (n % 4)) for n in range(40)])
    world.advance(30)
    world.reconfigure(**settings(warm=1, quick={"VCPUs": 3}, **given))
    refilled(world, within_s=45)
    started = sum(bool(world.runs(uuid)) for uuid in batch)
    world.advance(400)
    assert pool(world).ready == 1
    assert sum(bool(world.runs(uuid)) for uuid in batch) >= started + 9


@pytest.mark.parametrize("limit", [{"MaxInstances": 1}, {"dispatch": {"MaxPricePerHour": 0.55}}])
@pytest.mark.parametrize("vcpus", [1, 4])
def test_work_that_could_not_run_otherwise_gets_the_room(world, limit, vcpus):
    warm_up(world, warm=1, types={"small": SMALL, "large": LARGE}, **limit)
    uuids = world.submit_all([sleeper(30, vcpus=vcpus)] * 2)
    world.until(lambda: all(map(world.runs, uuids)), within_s=120)
    world.until(lambda: not world.queue.unfinished)
    refilled(world)


def test_an_environments_own_backlog_takes_no_more_than_its_room(world):
    warm_up(world, warm=1, MaxInstances=3)
    batch = world.submit_all([sleeper(50, priority=2)] * 30)
    world.advance(100)
    flood = world.submit_all([sleeper(50, environment="quick")] * 30)
    world.advance(490)
    assert sum(bool(world.runs(uuid)) for uuid in flood) == 10
    assert sum(bool(world.runs(uuid)) for uuid in batch) >= 20


def test_pools_share_an_instance_but_not_their_room(world):
    environments = {"quick": {"Warm": 1}, "wide": {"VCPUs": 3, "Warm": 1}}
    world.new_machines_have(boot_s=60)
    world.start(types={"large": LARGE}, dispatch={"Environments": environments})
    refilled(world)
    assert live(world) == ["large"]
    assert start_s(world)[0] < 0.05 and start_s(world)[0] > 50


def test_under_isolation_only_unused_instances_are_warm(world):
    warm_up(world, types={"large": LARGE}, dispatch={"Isolation": "user"})
    assert world.running(500)[1].id != "vm-1"
    assert start_s(world)[1].instance_id == "vm-1"
    refilled(world)
    assert len(world.bought()) == 3


def test_a_warm_instance_hears_from_us_before_its_orphan_timeout(world):
    warm_up(world, warm=1, ProbeInterval="1h", TimeoutProbe="2h", dispatch={"OrphanTimeout": "5m"})
    world.advance(3000)
    machine = world.first_machine()
    contacts = [*machine.link.calls["report"], world.now]
    assert max(later - earlier for earlier, later in pairwise(contacts)) < 150
    assert not machine.held, "it must still power off if we die"


def test_the_bill_puts_a_warm_instance_down_to_warmth(world):
    warm_up(world, warm=1)
    world.advance(3600 - world.now)
    [record] = world.run(world.records.live())
    bill = {c.payer: c.amount / 1e9 for c in charges(record, [], Window(EPOCH + world.now))}
    assert bill[Overhead.WARM] == pytest.approx(0.1, rel=0.01) == sum(bill.values())
