from dataclasses import replace

import pytest

from dispatcher.model.errors import StorageFull
from test.queue.support import SUCCESS, Store, spec, start
from test.storage.tmpfs import run_on_small_disk


async def fill_and_free_the_disk(directory):
    store = await Store(directory / "queue.db").open()
    queue = store.queue
    [container] = await queue.submit([spec()])
    attempt = replace(await start(queue, container), result=SUCCESS)
    before = dict(queue.unfinished)

    with pytest.raises(OSError):
        (directory / "ballast").write_bytes(bytes(2**22))
    for write in (queue.submit([spec()] * 20_000), queue.finish(container.uuid, attempt)):
        with pytest.raises(StorageFull, match=r"queue\.db"):
            await write
    with pytest.raises(StorageFull):
        await Store(directory / "new.db").open()
    assert queue.unfinished == before
    assert (await queue.reader.search()).items == list(before.values())

    (directory / "ballast").unlink()
    await queue.finish(container.uuid, attempt)
    assert [c.state for c in (await (await store.restart()).reader.search()).items] == ["Complete"]
    await Store(directory / "new.db").open()


@pytest.mark.real
def test_a_full_disk_refuses_writes_until_there_is_room(tmp_path):
    run_on_small_disk(fill_and_free_the_disk, tmp_path)
