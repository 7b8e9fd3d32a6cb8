import random
from collections import Counter

from dispatcher.api.status.counts import QueueCounts
from dispatcher.model.container import State
from test.queue.support import Store, run, spec


async def test_the_counts_agree_with_a_walk_of_the_queue(tmp_path):
    store, rng = await Store(tmp_path / "queue.db").open(), random.Random(1)
    queue = store.queue
    await queue.submit([spec(), spec()])
    counts = QueueCounts(queue)
    for _ in range(150):
        waiting = [c for c in queue.unfinished.values() if c.state is State.QUEUED]
        chosen = rng.choice(waiting) if waiting else None
        match rng.randrange(5) if chosen else 0:
            case 0:
                await queue.submit([spec("first"), spec("", "first")])
            case 1:
                await queue.update(chosen.uuid, priority=rng.randrange(2))
            case 2:
                await queue.update(chosen.uuid, ram_bytes=rng.randint(1, 3) * 2**30)
            case 3:
                await queue.cancel(chosen.uuid, "not wanted")
            case 4 if chosen.runnable:
                await run(queue, chosen)
        counted = Counter()
        for example, size in counts.groups():
            counted[example.state, example.spec.resources] += size
        live = queue.unfinished.values()
        assert counted == Counter((c.state, c.spec.resources) for c in live)
        could_start = (c.created_at for c in live if c.runnable or c.state is State.LOCKED)
        assert counts.oldest_waiting() == min(could_start, default=None)
    await store.close()
