import pytest

from dispatcher.config.sections.cloud import CloudSettings
from dispatcher.drivers.blocking import Threads
from dispatcher.model.errors import Deposed
from dispatcher.model.stats import PoolStats
from dispatcher.queue.sql.term import Term
from dispatcher.worker.calls import Calls, Operation


async def test_no_cloud_call_follows_the_end_of_a_term_even_within_one_operation():
    term, threads, made = Term(1), Threads("cloud"), []
    calls = Calls(CloudSettings, PoolStats(), term.require)

    async def create_in_two_steps():
        await threads.run(made.append, "network")
        term.yield_to_successor()
        await threads.run(made.append, "machine")

    async def destroy():
        made.append("destroyed")

    for call in (create_in_two_steps, destroy):
        with pytest.raises(Deposed):
            await calls.make(Operation.CREATE, call)
    assert made == ["network"]
