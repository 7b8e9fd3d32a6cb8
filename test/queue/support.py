import random
from concurrent.futures import Executor, Future
from dataclasses import replace

from dispatcher.model.container import Attempt, Outcome, Result, Spec, Step
from dispatcher.model.resources import Resources
from dispatcher.queue.sql.database import Database
from dispatcher.queue.sql.queue import SqlQueue

SUCCESS = Result(Outcome.EXITED, 0)
LOST = Result(Outcome.LOST, message="the node is gone")


class InlineExecutor(Executor):
    """Runs work at once, or keeps it back between `hold` and `release`."""

    held = None

    def submit(self, work, /, *arguments):
        future = Future()
        if self.held is None:
            self._run(future, work, arguments)
        else:
            self.held.append((future, work, arguments))
        return future

    def hold(self):
        self.held = []

    def release(self):
        held, self.held = self.held, None
        for job in held:
            self._run(*job)

    def _run(self, future, work, arguments):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work(*arguments))
            except Exception as error:
                future.set_exception(error)


class Store:
    """A queue, its database, and each commit that its listeners heard of."""

    def __init__(self, path):
        self.path = path
        self.executor = InlineExecutor()
        self.now = 1000.0

    async def open(self):
        self.database = await Database.open(self.path, self.executor)
        self.queue = await self.second_queue()
        # Work on the inline executor keeps the loop from renewing a lease.
        await self.database.lead(lease_s=600)
        self.commits = []
        self.queue.subscribe(self.commits.append)
        return self

    async def second_queue(self):
        return await SqlQueue.open(
            self.database,
            cluster_id="zzzzz",
            max_attempts=3,
            clock=lambda: self.now,
            rng=random.Random(1),
        )

    async def close(self):
        await self.queue.close()
        await self.database.close()

    async def restart(self):
        await self.close()
        return (await self.open()).queue

    async def sql(self, statement):
        def execute(connection):
            result = connection.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None

        return await self.database.transact(execute)

    async def refuse_updates(self, table, when="true"):
        trigger = f"CREATE TRIGGER refuse BEFORE UPDATE ON {table} FOR EACH ROW WHEN ({when})"
        if isinstance(self.path, str):
            body = "$$ BEGIN RAISE 'no'; END $$ LANGUAGE plpgsql"
            await self.sql(f"CREATE FUNCTION refuse() RETURNS trigger AS {body}")
            await self.sql(f"{trigger} EXECUTE FUNCTION refuse()")
        else:
            await self.sql(f"{trigger} BEGIN SELECT RAISE(ABORT, 'no'); END")

    async def allow_updates(self):
        on_postgres = isinstance(self.path, str)
        await self.sql(f"DROP {'FUNCTION refuse CASCADE' if on_postgres else 'TRIGGER refuse'}")


def spec(name="", *after, **fields):
    return Spec((Step(("true",)),), Resources(100, 2**20), name=name, after=after, **fields)


def next_attempt(container):
    return Attempt(f"attempt-{len(container.attempts)}", "cloud", "i-1", "small", 0.5, 1000.0)


async def start(queue, container):
    current = queue.unfinished[container.uuid]
    attempt = next_attempt(current)
    assert await queue.lock(current, attempt)
    return attempt


async def run(queue, container, result=SUCCESS):
    attempt = await start(queue, container)
    await queue.finish(container.uuid, replace(attempt, result=result))
    return await queue.reader.get(container.uuid)
