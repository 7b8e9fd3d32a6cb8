"""TES listings and status reads, with a long history of tasks."""

import argparse
import asyncio
import sqlite3
import statistics
import time
from contextlib import closing
from pathlib import Path

import aiohttp

from bench.backlog import READS, Dispatcher, running, show, site
from bench.harness import cpu_s
from dispatcher.client.api import CONTAINERS
from dispatcher.queue.sql.task_index import BLOCK

TASKS = "/ga4gh/tes/v1/tasks"
ORIGINALS = 200
POLLS = 2000
LISTINGS = {
    "all": "",
    "2,047 of them": "page_size=2047",
    "FULL": "view=FULL",
    "a common name": "name_prefix=RNASEQ:",
    "the oldest, by name": "name_prefix=RNASEQ:FIRST",
    "the oldest, by state": "state=QUEUED",
    "the oldest, by a common and a rare tag": "tag_key=lab&tag_key=run&tag_value=&tag_value=first",
    "two common tags that never meet": "tag_key=lab&tag_value=0&tag_key=run&tag_value=1",
}


def connect(dispatcher: Dispatcher) -> aiohttp.ClientSession:
    server = dispatcher.client.server()
    return aiohttp.ClientSession(server.url, headers={"Authorization": f"Bearer {server.token}"})


async def make_originals(dispatcher: Dispatcher) -> list[str]:
    """They are held, so none runs. All but the first are then cancelled."""
    async with connect(dispatcher) as session:

        async def create(name: str, lab: str, run: str) -> str:
            task = {
                "name": f"RNASEQ:{name}",
                "tags": {"lab": lab, "run": run},
                "executors": [{"image": "busybox", "command": ["true"]}],
                "resources": {"backend_parameters": {"priority": "0"}},
            }
            async with session.post(TASKS, json=task, raise_for_status=True) as reply:
                return str((await reply.json())["id"])

        ids = [await create("FIRST", "0", "first")]
        for n in range(1, ORIGINALS):
            ids.append(await create(f"ALIGN ({n})", str(n % 2), str(n % 2)))
            dispatcher.client.cancel(ids[-1])
    return ids


def multiply(database: Path, size: int) -> None:
    """Copies all but the first, with their terms."""
    shifts = f"""WITH RECURSIVE shifts(n) AS (
        SELECT {ORIGINALS} UNION ALL SELECT n + {ORIGINALS - 1} FROM shifts WHERE n < {size})"""
    originals = f"sequence BETWEEN 2 AND {ORIGINALS}"
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("PRAGMA cache_size = -400000")
        connection.execute(
            f"""{shifts} INSERT INTO containers SELECT sequence + n, 'copy-' || (sequence + n),
            owner, submission, name, state, created_at, finished_at, progress, spec
            FROM shifts CROSS JOIN containers WHERE {originals}"""
        )
        connection.execute(
            f"""{shifts} INSERT INTO task_terms SELECT (sequence + n) / {BLOCK}, term, sequence + n
            FROM shifts CROSS JOIN task_terms WHERE {originals}"""
        )


async def cpu_per_read_s(dispatcher: Dispatcher, path: str) -> float:
    async with connect(dispatcher) as session:

        async def poll(times: int) -> None:
            for _ in range(times):
                async with session.get(path, raise_for_status=True) as reply:
                    await reply.read()

        before_s = cpu_s(dispatcher.process)
        await asyncio.gather(*(poll(POLLS // 10) for _ in range(10)))
        return (cpu_s(dispatcher.process) - before_s) / POLLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1_000_000, help="tasks in the history")
    size = parser.parse_args().size
    with site() as config:
        with running(config, leave_work=True) as dispatcher:
            ids = asyncio.run(make_originals(dispatcher))
        multiply(config.parent / "state" / "queue.db", size)
        with running(config) as dispatcher:
            print(f"A page of tasks, among {size:,}")
            for label, query in LISTINGS.items():
                began, times_s = time.perf_counter(), []
                while len(times_s) < READS and time.perf_counter() < began + 2:
                    times_s.append(dispatcher.get_s(f"{TASKS}?{query}"))
                show(label, f"{1000 * statistics.median(times_s):.0f} ms")
            print("The dispatcher's CPU time for a status read")
            for label, uuid in (("unfinished", ids[0]), ("finished", ids[1])):
                tes_s, native_s = (
                    asyncio.run(cpu_per_read_s(dispatcher, f"{path}/{uuid}"))
                    for path in (TASKS, CONTAINERS)
                )
                show(label, f"TES {1000 * tes_s:.2f} ms, native {1000 * native_s:.2f} ms")


if __name__ == "__main__":
    main()
