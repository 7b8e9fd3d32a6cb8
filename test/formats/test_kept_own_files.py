"""Today's code opens what `run` stored earlier. `freeze_own_files.py` made each folder."""

import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from crunch_run.staging.listing import look_at
from dispatcher.cli.submitting.workdir import _made_by_runs
from dispatcher.client.own_files.drafts import remove_dead_drafts
from dispatcher.client.own_files.records import Records
from dispatcher.config.paths import default_state_dir
from dispatcher.queue import reuse
from dispatcher.queue.sql.local_successes import LocalSuccesses
from dispatcher.storage.areas import Areas
from test.formats import freeze_own_files as frozen
from test.queue.support import Store


@pytest.fixture(params=sorted(Path(__file__).parent.glob("own_files*")), ids=lambda path: path.name)
def kept(request):
    return request.param


@pytest.fixture
def user(kept, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    folder = shutil.copytree(kept / "user", default_state_dir())
    for dump in folder.rglob("*.sql"):
        with closing(sqlite3.connect(dump.with_suffix(".sqlite"))) as database:
            database.executescript(dump.read_text())
    return folder


def test_an_area_keeps_its_versions_and_shares_them(kept, tmp_path):
    subprocess.run(["tar", "-xf", kept / "transfers.tar.gz", "-C", tmp_path], check=True)
    areas = Areas(tmp_path)
    [area] = (areas[name] for name in areas.names())
    assert area.version_of(look_at("", f"{area.files}/home/in")) == "1f"
    assert (area.places(), area.submissions()) == (frozen.RUN.places, {"a-submission"})
    assert area.is_taken(area.files / "home/taken") and area.is_marked("spare")
    assert area.uploaded_bytes() == 5

    later = areas[f"{'b' * 32}-lab"]
    later.create()
    later.describe({}, [])
    assert not later.link([frozen.OFFER])
    assert (later.files / "home/in").read_text() == "input"


def test_the_clients_records_are_read(user):
    with closing(Records(pytest.fail)) as records:
        assert records.run(frozen.AREA) == frozen.RUN
        assert records.outputs_of("a-container") == {0: (f"{frozen.HOME}/out", False)}
        assert records.files_of(*frozen.RUN.outputs) == [frozen.DOWNLOADED]
    assert _made_by_runs(Path(frozen.HOME), ()) == {"out"}


def test_a_noted_draft_is_removed(user, tmp_path):
    [note] = (user / "client/drafts").iterdir()
    note.write_text(note.read_text().replace(frozen.HOME, str(tmp_path)))
    (draft := tmp_path / ".crunch-draft-a-label").touch()
    remove_dead_drafts()
    assert not draft.exists()


async def test_a_local_success_is_found(user, tmp_path):
    store = await Store(tmp_path / "queue.db").open()
    [again] = await store.queue.submit([frozen.MAKER])
    successes = LocalSuccesses(user / "local", store.queue, pytest.fail)
    [found] = (await successes.find([reuse.term(again, ())])).values()
    await successes.close()
    await store.close()
    assert found.original.result.collected == (frozen.STORED,)
    assert found.manifests == {frozen.STORED.version: frozen.MANIFEST}
