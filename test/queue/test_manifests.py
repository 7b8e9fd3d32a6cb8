"""What the queue keeps of staged files."""

from dataclasses import replace
from functools import partial

from dispatcher.model.container import Outcome, Result
from dispatcher.model.files import Collected, OnFailure, Output, digest_of
from dispatcher.queue.sql import expiry, manifests
from test.queue.support import run, spec, start

FILES = {"": "directory", "caf\udce9\n": "1", **{f"f{number}": "2" for number in range(5)}}
DIGEST = digest_of(FILES)
MAKER = spec(outputs=(Output("d", "/d"),))


async def test_a_manifest_lasts_as_long_as_any_container_that_lists_it(store, monkeypatch):
    monkeypatch.setattr(manifests, "FILES_PER_ROW", 3)
    first, sharer = await store.queue.submit([MAKER, MAKER])
    for files in FILES, dict(reversed(FILES.items())):
        await store.queue.manifests.store(first, DIGEST, files)
    collected = Collected("d", "/d", 6, 0, version=DIGEST, is_directory=True)
    result = Result(Outcome.EXITED, 0, collected=(collected,))
    ended = [await run(store.queue, container, result) for container in (first, sharer)]
    queue = await store.restart()
    for container in ended:
        assert await queue.manifests.read([DIGEST, "other"]) == {DIGEST: FILES, "other": {}}
        await store.database.transact(partial(expiry.delete, expired=[container]))
    assert not await store.sql("SELECT * FROM manifests")
    assert not await store.sql("SELECT * FROM manifest_holders")


async def test_the_versions_of_a_running_attempts_inputs_survive_a_restart(store):
    [container] = await store.queue.submit([spec()])
    attempt = await start(store.queue, container)
    await store.queue.mark_running(container.uuid, attempt.id, 1001.0, ("one",))
    queue = await store.restart()
    assert queue.unfinished[container.uuid].open_attempt.input_versions == ("one",)


async def test_a_request_that_is_repeated_across_the_upgrade_matches_its_key(queue):
    today = replace(MAKER, outputs=(Output("d", "/d", on_failure=OnFailure.ASIDE),))
    first = await queue.submit([MAKER], idempotency_key="k")
    assert await queue.submit([today], idempotency_key="k") == first
