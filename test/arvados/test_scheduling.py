from test.support.world import SMALL

GPU = {"stack": "cuda", "driver_version": "12.0", "hardware_target": ["8.0"], "device_count": 1}


def count(world, state, among):
    return sum(world.state_of(uuid) == state for uuid in among)


def test_priority_0_and_a_cancel_end_the_runner(world):
    world.start()
    held, cancelled = uuids = [world.add(9000), world.add(9000)]
    world.until(lambda: count(world, "Running", uuids) == 2)
    world.api.update(held, priority=0)
    world.api.update(cancelled, state="Cancelled")
    world.finish(within_s=300)
    assert world.ends(held) == world.ends(cancelled) == ["cancelled"]


def test_a_crash_is_retried_only_before_running(world):
    world.api.max_attempts = 3
    early, late = world.add(5, setup_s=100, crashes=True), world.add(5, crashes=True)
    world.start()
    world.finish()
    assert (world.state_of(early), len(world.runs(early))) == ("Cancelled", 3)
    assert (world.state_of(late), len(world.runs(late))) == ("Cancelled", 1)


def test_what_fits_no_type_is_explained_and_cancelled(world):
    waiting = world.add(1, vcpus=64)
    world.start()
    later = world.add(1, vcpus=64)
    world.advance(30)
    for uuid in waiting, later:
        assert world.state_of(uuid) == "Cancelled"
        assert "it needs 64 vCPUs" in world.api.containers[uuid]["runtime_status"]["error"]
    assert not world.bought()


def test_supervisors_leave_room_for_their_children(world):
    supervisors = [world.add(600, priority=9, supervisor=True) for _ in range(5)]
    world.start(types={"small": SMALL}, MaxInstances=4)
    world.advance(300)
    assert count(world, "Running", supervisors) == len(world.bought()) == 2
    waiting = next(uuid for uuid in supervisors if world.state_of(uuid) == "Queued")
    assert "SupervisorFraction" in world.status(waiting)
    child = world.add(10)
    world.until(lambda: world.state_of(child) == "Complete", within_s=100)
    world.finish()
    assert count(world, "Complete", supervisors) == 5


def test_a_503_holds_back_new_work_for_a_while(world):
    world.start(types={"small": SMALL}, ProbeInterval="100s")
    first = [world.add(9000) for _ in range(4)]
    world.until(lambda: count(world, "Running", first) == 4)
    world.api.overload()
    more = [world.add(9000) for _ in range(6)]
    world.advance(50)
    assert world.scheduler.max_concurrent() == 3
    assert (count(world, "Queued", more), len(world.bought())) == (6, 4)
    assert "overloaded" in world.status(more[0])
    world.until(lambda: count(world, "Running", more) == 6, within_s=300)
    world.advance(600)
    assert world.scheduler.max_concurrent() == 0


def test_gpu_containers_share_no_vm_since_the_runner_picks_no_devices(world):
    gpus = {"Stack": "cuda", "DriverVersion": "12.4", "HardwareTarget": "8.0", "DeviceCount": 4}
    world.start(types={"gpu": {"VCPUs": 8, "RAM": "32GiB", "Price": 2, "GPU": gpus}})
    uuids = [world.add(9000, gpu=GPU) for _ in range(2)]
    world.until(lambda: count(world, "Running", uuids) == 2)
    assert world.ran_on(uuids[0]) != world.ran_on(uuids[1])
