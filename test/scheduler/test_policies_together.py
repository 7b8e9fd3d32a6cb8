"""Where warm pools, plans, resizes and fair share meet."""

from dataclasses import replace

import pytest

from dispatcher.model.errors import Conflict
from dispatcher.scheduler.passes import PLAN_GAP_S
from test.scheduler.test_plans import COPY, ONLY_LARGE, free, landed, plan, users
from test.scheduler.test_resizes import resize
from test.scheduler.test_warm_pools import pool, refilled, settings, start_s, warm_up
from test.support.world import sleeper

QUICK = replace(COPY, environment="quick")


def test_more_than_a_slot_is_no_claim_on_warm_room(world):
    """As after an `update` while Queued, a rerun with more, or a retry with `ram_max`."""
    warm_up(world, types=ONLY_LARGE, warm=4)
    large = world.submit(100, vcpus=4, environment="quick")
    assert world.until(lambda: world.runs(large)) >= 60
    assert (world.ran_on(large), pool(world).ready) == (["vm-2"], 4)


def test_more_than_a_slot_still_borrows_the_only_instance(world):
    warm_up(world, types=ONLY_LARGE, warm=4, MaxInstances=1)
    large = world.submit(100, vcpus=4, environment="quick")
    world.until(lambda: world.runs(large), within_s=10)


@pytest.mark.parametrize("isolation", ["none", "user"])
def test_an_environments_capacity_and_plans_have_its_warm_room(world, isolation):
    dispatch = users() | {"Isolation": isolation}
    warm_up(world, types=ONLY_LARGE, warm=4, MaxInstances=1, dispatch=dispatch)
    assert (free(world, COPY, "ann"), free(world, QUICK, "ann")) == ([0], [4])
    assert landed(world, plan(world, "auto", 3, spec=QUICK, owner="ann")) == {"vm-1": 3}


def test_a_pool_neither_counts_on_nor_destroys_what_was_bought_for_a_plan(world):
    world.new_machines_have(boot_s=60)
    world.start(types=ONLY_LARGE)
    world.advance(1)
    copies = plan(world, "drained", 4)
    world.advance(1)
    world.reconfigure(**settings(types=ONLY_LARGE))
    world.advance(5)
    assert len(world.bought()) == 2
    world.reconfigure(types=ONLY_LARGE)
    assert landed(world, copies) == {"vm-1": 4}


def test_a_pool_refills_while_a_plan_waits_for_its_booting_room(world):
    world.new_machines_have(boot_s=60)
    world.start(**settings(types=ONLY_LARGE, warm=4))
    world.advance(5)
    assert landed(world, plan(world, "drained", 4, spec=QUICK)) == {"vm-1": 4}
    refilled(world, within_s=70)


def test_a_resize_takes_no_room_that_is_held_for_another(world):
    world.start(types=ONLY_LARGE, MaxInstances=1, dispatch=users())

    def submit(owner, *specs):
        return [c.uuid for c in world.run(world.queue.submit(specs, owner=owner))]

    long, *_ = submit("ann", sleeper(9000), sleeper(100), sleeper(900), *[sleeper(100)] * 99)
    world.advance(50)
    [large] = submit("bob", sleeper(10, vcpus=3))
    world.advance(400)
    with pytest.raises(Conflict, match="is kept for a container that has waited"):
        resize(world, long, vcpus=2)
    resize(world, long, vcpus=0.5)
    world.until(lambda: world.runs(large), within_s=600)


def test_a_warm_start_waits_for_no_round_of_planning(world):
    warm_up(world, MaxInstances=3)
    world.submit_all([sleeper(900)] * 50)
    world.advance(100)
    world.submit(900, name="sets planning off")
    assert start_s(world)[0] < PLAN_GAP_S / 2
