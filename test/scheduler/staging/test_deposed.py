from pathlib import Path
from types import SimpleNamespace

import pytest

from crunch_run.frames import Frame
from crunch_run.staging.listing import DRAFT_PREFIX
from dispatcher.config.load import parse_config
from dispatcher.model.container import ADMIN
from dispatcher.model.errors import Deposed
from dispatcher.queue.sql.term import Term
from dispatcher.storage.stores import Stores


async def test_a_deposed_leader_neither_publishes_nor_removes_its_successors_draft(tmp_path):
    config = parse_config({"Dispatch": {"StorageRoots": [str(tmp_path)]}}, Path("/"))
    term = Term(1)
    stores = Stores(lambda: config, term.require)
    ours = (await stores.locate(f"{tmp_path}/out", ADMIN, writing=True)).draft("attempt-0")
    frame = Frame({"entries": [["", 0o100644, 4, 0]]}, b"ours")
    await ours.fill(SimpleNamespace(count=1, size=4, archive=lambda take: take(frame)))
    term.yield_to_successor()
    theirs = tmp_path / f"{DRAFT_PREFIX}attempt-0"
    theirs.write_text("ha")
    with pytest.raises(Deposed):
        await ours.publish()
    await ours.discard()
    stores.close()
    assert list(tmp_path.iterdir()) == [theirs]
