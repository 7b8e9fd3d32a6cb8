import pytest

from dispatcher.model.errors import Deposed
from dispatcher.queue.sql.term import Term
from dispatcher.scheduler.staging.means import Means
from dispatcher.scheduler.staging.outputs import Harvest
from dispatcher.storage.local_outputs import DRAFT_PREFIX, Draft
from test.support.world import sleeper


async def test_a_deposed_leader_neither_publishes_nor_removes_its_successors_draft(tmp_path):
    term = Term(1)
    means = Means(lambda: None, term.require)
    harvest = Harvest(means, "attempt", sleeper(0))
    harvest._drafts[0] = ours = Draft(tmp_path / "out", "attempt-0")
    await means.on_disk(ours.begin, 1, 4)
    term.yield_to_successor()
    theirs = tmp_path / f"{DRAFT_PREFIX}attempt-0"
    theirs.write_text("ha")
    with pytest.raises(Deposed):
        await means.on_disk(ours.publish)
    await harvest.discard_drafts()
    means.close()
    assert list(tmp_path.iterdir()) == [theirs]
