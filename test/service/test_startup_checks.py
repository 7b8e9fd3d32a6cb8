import pytest

from dispatcher.config.load import parse_config
from dispatcher.model.errors import InvalidInput, Occupied
from dispatcher.service.assembly import Service
from dispatcher.service.purge import purge
from test.queue.support import spec
from test.service.test_backup import back_up, restore
from test.support.polling import eventually


def config_in(folder, queue="sqlite", state="state"):
    body = {
        "ManagementToken": "0123456789abcdef0123456789abcdef",
        "Dispatch": {"StateDir": state, "Queue": queue, "Listen": "127.0.0.1:0"},
        "InstanceTypes": {"small": {"VCPUs": 8, "RAM": "32GiB", "Price": 0.08}},
    }
    return parse_config(body, folder)


async def serve(config):
    async with Service(config) as service:
        await eventually(lambda: all(f.lister.has_listed for f in service.pool.fleets.values()))
        await eventually(lambda: service.queue.restoration != "unsurveyed")


async def buy_an_instance(service):
    await service.queue.submit([spec()])
    await eventually(lambda: any(view.instance_id for view in service.pool.views()))


def destroy_all(config, set_id=None):
    return purge(config, cloud=None, set_id=set_id, destroy=True, timeout_s=60)


def lose(config, pattern):
    for path in config.dispatch.state_dir.glob(pattern):
        path.unlink()


@pytest.fixture
async def with_an_instance(tmp_path):
    config = config_in(tmp_path)
    async with Service(config) as service:
        await buy_an_instance(service)
    set_id = service.pool.context.records.instance_set_id
    yield config, set_id
    await destroy_all(config, set_id)


async def test_a_new_database_is_refused_until_the_old_ones_instances_are_purged(with_an_instance):
    config, set_id = with_an_instance
    lose(config, "queue.db*")
    for _ in range(2):
        with pytest.raises(InvalidInput, match=f"purge --instance-set {set_id} --yes"):
            await serve(config)
    assert (await destroy_all(config, set_id)).items
    await serve(config)


async def test_a_new_database_and_key_are_taken_after_a_stop_with_no_instances(tmp_path):
    config = config_in(tmp_path)
    await serve(config)
    lose(config, "ssh_key")
    await serve(config)
    lose(config, "queue.db*")
    await serve(config)


async def test_another_key_is_refused_while_there_are_instances(with_an_instance):
    config, _ = with_an_instance
    key = config.dispatch.state_dir / "ssh_key"
    right = key.read_bytes()
    key.unlink()
    with pytest.raises(InvalidInput, match="ssh_key: is not the SSH key"):
        await serve(config)
    key.write_bytes(right)
    await serve(config)


@pytest.mark.real
async def test_a_standby_with_another_key_neither_stands_by_nor_takes_over(postgres, tmp_path):
    url = postgres.new_database()
    leader, standby = config_in(tmp_path, url), config_in(tmp_path, url, "unshared")
    try:
        async with Service(leader) as service:
            await buy_an_instance(service)
            with pytest.raises(Occupied):
                await serve(leader)
            with pytest.raises(InvalidInput, match="is not the SSH key"):
                await serve(standby)
        with pytest.raises(InvalidInput, match="is not the SSH key"):
            await serve(standby)
    finally:
        await destroy_all(leader)


@pytest.mark.real
async def test_the_copy_that_a_move_leaves_behind_is_refused(postgres, tmp_path):
    before, after = config_in(tmp_path), config_in(tmp_path, postgres.new_database())
    await serve(before)
    back_up(before, tmp_path / "backup.zip")
    restore(after, tmp_path / "backup.zip")
    await serve(after)
    with pytest.raises(InvalidInput, match=r"old copy.*moved to PostgreSQL"):
        await serve(before)
    await serve(after)
