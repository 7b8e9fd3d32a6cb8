import pytest

from dispatcher.model.errors import Conflict, StorageError
from dispatcher.service.stores import open_database
from test.queue.support import Store, spec
from test.service.test_backup import back_up, config_in, old, restore, rows, saved  # noqa: F401

pytestmark = pytest.mark.real


async def test_a_queue_moves_to_postgres_and_back(postgres, old, saved, tmp_path):  # noqa: F811
    url = postgres.new_database()
    config = config_in(tmp_path / "old", url)
    restore(config, saved)
    assert rows(config) == rows(old)
    store = await Store(url).open()
    assert store.queue.restoration == "unsurveyed"
    await store.queue.submit([spec("on PostgreSQL")])
    back_up(config, tmp_path / "second.zip")
    with pytest.raises(Conflict, match="a dispatcher is using the database"):
        restore(config, saved, overwrite=True)
    await store.close()

    back = config_in(tmp_path / "back")
    restore(back, tmp_path / "second.zip")
    with pytest.raises(Conflict, match="--force"):
        restore(config, saved)
    assert rows(back) == rows(config) != rows(old)
    restore(config, tmp_path / "second.zip", overwrite=True)
    async with open_database(config) as database:
        await database.lead()


def test_another_programs_database_is_never_replaced(postgres, saved, tmp_path):  # noqa: F811
    url = postgres.new_database()
    with postgres.connect(url.rpartition("/")[2]) as connection:
        connection.execute("CREATE TABLE settings (theirs int)")
        with pytest.raises(StorageError, match="not a crunch-dispatch database"):
            restore(config_in(tmp_path / "new", url), saved, overwrite=True)
        connection.execute("SELECT theirs FROM settings")
