"""`MaxPricePerHour`."""

import pytest

from dispatcher.model.instance import Intent
from dispatcher.simulation.link import NEVER, Trip
from test.scheduler.test_clouds import TwoMachines, two_clouds
from test.scheduler.test_thrifty import bought, run, tasks
from test.support.world import CLOUD_VMS, LARGE, SMALL, make_config, sleeper


def capped(cap, **dispatch):
    return {"MaxPricePerHour": cap, **dispatch}


def price(world):
    return round(world.do(world.pool.price_per_hour), 9)


def test_work_waits_at_the_cap_says_so_and_still_does_after_a_restart(world):
    world.start(types={"small": SMALL}, dispatch=capped(0.3))
    *_, last = world.submit_all([sleeper(100)] * 4)
    for _ in range(2):
        world.advance(40)
        assert world.bought() == ["small"] * 3
        reason = "MaxPricePerHour (0.3) is reached: small costs 0.1, and 0 is left"
        assert world.status(last).endswith(reason)
        world.restart()
    world.finish()
    assert world.bought() == ["small"] * 3


def test_the_cap_spans_clouds_and_so_does_making_way(world):
    other = world.add_cloud("other")
    types = {"large": LARGE | {"Cloud": "default"}, "small": SMALL | {"Cloud": "other"}}
    clouds = {"other": CLOUD_VMS | {"Driver": "ec2"}}
    world.start(types=types, dispatch=capped(0.55, Clouds=clouds), Driver="ec2")
    world.advance(10)
    world.submit_all([sleeper(70, name="small")] * 2)
    world.until(lambda: other.live)
    world.submit_all([sleeper(70, name="small")] * 90)
    large = world.submit(10, vcpus=4, priority=9)
    assert 300 <= world.until(lambda: world.cloud.live) < 800
    assert not other.live
    world.until(lambda: world.runs(large), within_s=60)


def test_own_machines_do_not_count(world):
    world.add_cloud("other", TwoMachines)
    settings = two_clouds(price=9, Driver="static")
    world.start(types=settings["types"], dispatch=capped(0.1, **settings["dispatch"]))
    world.advance(10)
    uuids = world.submit_all([sleeper(10_000)] * 4)
    world.advance(100)
    assert (sum(bool(world.runs(uuid)) for uuid in uuids), price(world)) == (3, 0.1)


def test_an_unanswered_create_counts_across_a_restart_until_listings_settle_it(world):
    world.start(types={"small": SMALL}, dispatch=capped(0.1))
    world.cloud.link.plan("create", Trip(there_s=NEVER))
    uuid = world.submit(10)
    world.advance(100)
    world.restart()
    world.advance(250)
    assert (len(world.cloud.link.calls["create"]), price(world)) == (1, 0.1)
    world.until(lambda: world.runs(uuid), within_s=200)


def test_held_instances_and_those_being_destroyed_count(world):
    world.start(types={"small": SMALL}, dispatch=capped(0.1))
    world.cloud.terminate_s = 100
    machine = world.idle_machine()
    world.set_intent(machine, Intent.HOLD)
    uuid = world.submit(10)
    world.advance(100)
    world.set_intent(machine, Intent.DRAIN)
    world.advance(90)
    assert world.bought() == ["small"]
    world.until(lambda: world.runs(uuid), within_s=100)


@pytest.mark.parametrize(("clouds_price", "counted"), [(0.01, 0.1), (0.15, 0.15)])
def test_an_instance_counts_at_the_higher_of_two_prices(world, clouds_price, counted):
    world.start(types={"small": SMALL}, dispatch=capped(0.2))
    world.running(10_000)
    world.do(next(world.pool.workers()).reprice, clouds_price)
    assert price(world) == counted
    world.submit_all([sleeper(10_000)] * 2)
    world.advance(100)
    assert len(world.bought()) == (2 if counted == 0.1 else 1)


@pytest.mark.parametrize(("cap", "types"), [(0, ["twelve"] * 2), (0.3, ["four"])])
def test_a_type_that_fits_under_the_cap_stands_in_for_the_best(cap, types):
    work = tasks("align", 30, 1000, vcpus=3) + tasks("align", 8, 1000, at=50_000, vcpus=3)
    assert bought(run(work, MaxPricePerHour=cap), since_s=50_000) == types


def test_only_as_many_idle_instances_as_needed_make_way_dearest_first(world):
    types = {"small": SMALL, "pair": SMALL | {"VCPUs": 2, "Price": 0.25}, "large": LARGE}
    world.start(types=types, dispatch=capped(0.65), TimeoutIdle="1h")
    (first, small), (second, pair) = world.running(200), world.running(200, vcpus=2)
    world.until(lambda: world.state(small) == world.state(pair) == "idle")
    large = world.submit(10, vcpus=4)
    world.until(lambda: world.runs(large), within_s=60)
    assert (world.state(small), world.state(pair)) == ("idle", None)
    assert world.outcomes(first) == world.outcomes(second) == ["exited"]


def test_a_stream_of_small_work_does_not_keep_a_large_container_out(world):
    world.start(dispatch=capped(0.5))
    world.submit_all([sleeper(70, name="small")] * 80)
    world.until(lambda: len(world.cloud.truth.runs) >= 5)
    assert set(world.bought()) == {"small"}
    large = world.submit(10, vcpus=4, priority=9)
    assert 300 <= world.until(lambda: world.runs(large)) < 900
    runs = [run for runs in world.cloud.truth.runs.values() for run in runs]
    assert {run.outcome for run in runs} <= {"exited", None}


def test_a_warm_instance_makes_way_too(world):
    world.start(dispatch=capped(0.5, Environments={"quick": {"Warm": 1}}))
    world.until(lambda: world.state(world.cloud.live[0]) == "idle" if world.cloud.live else None)
    large = world.submit(10, vcpus=4)
    world.until(lambda: world.runs(large), within_s=60)


def test_what_the_whole_cap_cannot_buy_holds_up_no_other_and_a_reload_frees_it(world):
    world.start(dispatch=capped(0.4))
    large = world.submit(10, vcpus=4, priority=9)
    world.advance(1000)
    assert "MaxPricePerHour (0.4) must be raised: large costs 0.5" in world.status(large)
    world.running(10)
    world.reconfigure(dispatch=capped(0.6))
    world.until(lambda: world.runs(large), within_s=60)


def test_a_lowered_cap_stops_nothing_and_buys_nothing(world):
    world.start(types={"small": SMALL})
    uuids = [world.running(200)[0] for _ in range(3)]
    world.reconfigure(types={"small": SMALL}, dispatch=capped(0.1))
    world.submit(200)
    world.finish()
    assert [world.outcomes(uuid) for uuid in uuids] == [["exited"]] * 3
    assert len(world.bought()) == 3


@pytest.mark.parametrize(("factor", "types"), [(1.5, []), (2, ["dear"])])
def test_the_cap_and_maximum_price_factor_both_bind_a_stand_in(world, factor, types):
    on_sale = {"small": SMALL, "dear": SMALL | {"Price": 0.18}, "large": LARGE}
    config = make_config(types=on_sale, dispatch=capped(0.3))
    containers = config.containers.model_copy(update={"maximum_price_factor": factor})
    world.config = config.model_copy(update={"containers": containers})
    world.cloud.sold_out.add("small")
    world.start()
    *_, last = world.submit_all([sleeper(1000)] * 2)
    world.advance(100)
    assert world.bought() == types
    assert ("MaxPricePerHour" in world.status(last)) == bool(types)


def test_tiny_prices_are_told_without_an_exponent(world):
    world.start(types={"small": SMALL | {"Price": 0.000027}}, dispatch={"MaxPricePerHour": 0.00001})
    uuid = world.submit(1)
    world.advance(5)
    assert "(0.00001)" in world.status(uuid) and "costs 0.000027" in world.status(uuid)


def test_a_tiny_cost_is_told_without_an_exponent(world):
    world.start(types={"large": LARGE | {"Price": 0.000027}})
    world.running(9000)
    uuid, _ = world.running(60)
    reason = world.container(uuid).attempts[0].reason
    assert "and 0.0000" in reason and "e-0" not in reason
