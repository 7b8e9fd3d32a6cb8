import asyncio
from collections import Counter

from dispatcher.worker.ssh.streams import SessionLimits


async def test_interactive_sessions_that_never_end_leave_room_for_transfers():
    turns = SessionLimits()
    roles = ["stdin"] * 5 + ["exec"] * 5 + ["cp"] * 5 + ["stage", "collect"]
    takers = [(role, asyncio.create_task(turns.take(role))) for role in roles]
    await asyncio.sleep(0)
    admitted = Counter(role for role, taker in takers if taker.done())
    for _, taker in takers:
        taker.cancel()
    assert admitted == {"stdin": 4, "exec": 1, "stage": 1, "collect": 1}
