"""Keeps what `run` stores on both sides: python -m test.formats.freeze_own_files FOLDER.

Run it when one of these formats gets a new version, with a new folder, as `freeze.py` is run.
"""

import asyncio
import os
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from dispatcher.cli.submitting.workdir import _made_by_runs
from dispatcher.client.own_files.drafts import DraftNote
from dispatcher.client.own_files.records import Downloaded, Records, Run
from dispatcher.client.own_files.upload import output_key
from dispatcher.config.paths import default_state_dir
from dispatcher.model.container import Outcome, Result
from dispatcher.model.files import DIRECTORY, Collected, Output, digest_of
from dispatcher.queue.sql.local_successes import LocalSuccesses
from dispatcher.storage.areas import Areas
from dispatcher.trees.versions import token_of
from test.queue.support import Store, run, spec

HOME = "/nonexistent/project"
AREA = "a" * 32
OFFER = "home/in", "1f", 0o644, 0
RUN = Run(HOME, {f"{HOME}/out": "out"}, {output_key(f"{HOME}/out", "out")})
DOWNLOADED = Downloaded(f"{HOME}/out/a", "1-2-3-4", "2f")
MANIFEST = {"": DIRECTORY, "a": "1-2-3-4"}
MAKER = spec("maker", outputs=(Output("out", f"{HOME}/out"),))
STORED = Collected("out", f"{HOME}/out", 1, 1, version=digest_of(MANIFEST), is_directory=True)


def fill_an_area(state):
    area = Areas(state)[f"{AREA}-lab"]
    area.create()
    area.describe({f"{HOME}/out": "out"}, [token_of("/home/taken")])
    (area.versions / "1f").write_text("input")
    area.note_size(5)
    area.link([OFFER])
    area.note_submission("a-submission")
    area.mark("spare")


def fill_the_clients_records():
    with closing(Records()) as records:
        records.note_run(AREA, RUN)
        records.note_outputs([("a-container", 0, f"{HOME}/out", False)])
        records.note_files(*RUN.outputs, [DOWNLOADED])
    DraftNote().add(Path(HOME, "out"), "a-label")
    _made_by_runs(Path(HOME), {"out"})


async def succeed_locally(folder):
    store = await Store(folder / "queue.db").open()
    kept = LocalSuccesses(default_state_dir() / "local", store.queue, sys.exit)
    [made] = await store.queue.submit([MAKER])
    await store.queue.manifests.store(made, STORED.version, MANIFEST)
    await run(store.queue, made, Result(Outcome.EXITED, 0, collected=(STORED,)))
    await kept.close()
    await store.close()


def freeze(folder, target):
    os.environ["XDG_STATE_HOME"] = str(folder)
    fill_an_area(folder)
    fill_the_clients_records()
    asyncio.run(succeed_locally(folder))
    for path in filter(Path.is_file, default_state_dir().rglob("*")):
        kept = target / "user" / path.relative_to(default_state_dir())
        kept.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".sqlite":
            with closing(sqlite3.connect(path)) as database:
                kept.with_suffix(".sql").write_text("\n".join(database.iterdump()) + "\n")
        else:
            kept.write_bytes(path.read_bytes())
    # Git would not keep the hard links.
    with tarfile.open(target / "transfers.tar.gz", "w:gz") as archive:
        archive.add(folder / "transfers", "transfers")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        freeze(Path(scratch), Path(sys.argv[1]))
