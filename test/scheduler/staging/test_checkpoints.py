"""Checkpoints on a real dispatcher, with real runners on loopback."""

import asyncio
import json
import shutil
import signal
from datetime import timedelta
from pathlib import Path
from unittest.mock import Mock

import pytest

from crunch_dispatch import Client
from dispatcher.model.errors import InvalidInput
from dispatcher.model.files import Checkpoint
from dispatcher.scheduler.staging.checkpoints import Checkpointing
from dispatcher.worker.run import Stage
from test.scheduler.staging.conftest import entry, files, job
from test.support.daemon import cli, gate
from test.support.polling import until

EVERY_SECOND = {"path": "ckpt", "every": 1}
RARELY = {"path": "ckpt", "every": "1h"}
COUNT = "n=$(($(cat ckpt 2>/dev/null || echo 0) + 1)); echo $n > ckpt; echo $n; "


def printed(site, container):
    numbers = range(1, len(container["attempts"]) + 1)
    logs = (site.client.log(container["uuid"], "stdout", attempt=n) for n in numbers)
    return [b"".join(log).decode().strip() for log in logs]


def checkpoint_of(site, uuid):
    return site.client.get(uuid)["checkpoint"]


def kept(site, uuid):
    return site.folder / "state/checkpoints" / uuid


def contents(folder):
    return sorted(data for name, data in files(folder).items() if not name.endswith(".json"))


def at(url, **more):
    return RARELY | {"url": str(url), **more}


def reconfigure(site, **dispatch):
    site.stop(signal.SIGTERM)
    body = json.loads(site.config.read_text())
    body["Dispatch"] |= dispatch
    site.config.write_text(json.dumps(body))
    site.start()


def test_a_retry_resumes_and_a_success_deletes_what_the_dispatcher_kept(site):
    done = site.run(COUNT + "[ $n = 3 ]", checkpoint=RARELY, retries=5)
    assert printed(site, done) == ["1", "2", "3"]
    restored = done["checkpoint"]["restored"]
    assert (restored["container"], restored["attempt"]) == (done["uuid"], 2)
    until(lambda: not kept(site, done["uuid"]).exists())


def test_a_url_outlasts_a_success_and_show_names_whose_save_was_restored(site, data):
    first = site.run(COUNT, checkpoint=at(data))
    second = site.run(COUNT, checkpoint=at(f"file://{data}/"))
    assert printed(site, second) == ["2"]
    assert contents(data) == [b"2\n"]
    page = site.cli("show", second["uuid"]).stdout.decode()
    [line] = [line for line in page.splitlines() if line.startswith("restored")]
    assert f"attempt 1 of {first['uuid']}" in line
    assert line.endswith("(1 file, 2B)")


def test_show_points_to_a_path_that_the_command_never_wrote(site):
    slow = site.run("sleep 2.5", checkpoint=EVERY_SECOND)
    hint = b"none; does the command write 'ckpt'?"
    assert hint in site.cli("show", slow["uuid"]).stdout
    early = site.run("true", checkpoint=RARELY)
    assert hint not in site.cli("show", early["uuid"]).stdout


def test_no_save_is_tried_before_the_node_has_answered(monkeypatch):
    """As after a restart, when a save is due at once."""
    saves = []

    async def follow():
        over = asyncio.Event()
        worker = Mock(answered_at=None)
        run = Mock(stage=Stage.RUNNING, pulling=False, worker=worker, wait=over.wait)
        container = Mock()
        container.spec.checkpoint = Checkpoint("ckpt", 0.01)
        records, context = Mock(unfinished={}), Mock(clock=lambda: 99)
        attempt = Mock(started_at=1)
        saving = Checkpointing(Mock(), records, context, Mock(), Mock(), run, container, attempt)

        async def save(interrupted_by):
            saves.append(worker.answered_at)
            over.set()

        monkeypatch.setattr(saving, "_save", save)
        asyncio.get_running_loop().call_later(0.1, setattr, worker, "answered_at", 1.0)
        await saving._save_at_intervals()

    monkeypatch.setattr("dispatcher.scheduler.staging.checkpoints.Saver", Mock())
    asyncio.run(follow())
    assert set(saves) == {1.0}


def test_a_folder_comes_back_exactly_and_in_place_of_an_input(site, data):
    make = (
        "mkdir -p a/ckpt/empty a/ckpt/sub; cd a/ckpt; echo same | tee x > sub/y; : > none; "
        "echo odd > \"$(printf 'a\\nb\\377')\"; ln -s x link; chmod 751 x; chmod 555 sub; "
        "touch -d @1000 x; head -c 17000000 /dev/urandom > large; cd ../..; "
    )
    show = "cd a; find -L ckpt -printf '%p %m %s %T@\\n' -type f -exec md5sum {} + | sort | md5sum"
    checkpoint = at(data, path="a/ckpt")
    first = site.run(make + show, checkpoint=checkpoint)
    second = site.run(show, checkpoint=checkpoint, inputs=[{"path": "a/ckpt/in", "content": "x"}])
    assert second["checkpoint"]["restored"]["files"] == 6
    assert printed(site, second) == printed(site, first)
    assert second["checkpoint"]["saved"] is None, "nothing had changed"


def test_only_the_files_that_changed_are_sent(site, data):
    site.run("mkdir ckpt; echo a > ckpt/a; echo b > ckpt/b; echo c > ckpt/c", checkpoint=at(data))
    [held] = (path for path in data.glob("*/*") if path.read_bytes() == b"a\n")
    before = held.stat()
    site.run("mv ckpt/a ckpt/moved; echo B > ckpt/b; rm ckpt/c", checkpoint=at(data))
    assert contents(data) == [b"B\n", b"a\n"]
    assert held.stat().st_ctime_ns == before.st_ctime_ns
    assert printed(site, site.run("cat ckpt/*", checkpoint=at(data))) == ["B\na"]


@pytest.mark.parametrize("ending", ["timeout", "cancel"])
def test_what_is_written_at_term_is_saved(site, data, ending):
    script = f"trap 'echo last > ckpt; exit 1' TERM; touch {data}/up; sleep 99 & wait"
    limit = {"timeout": 2} if ending == "timeout" else {}
    uuid = site.submit(script, checkpoint=at(data / "c"), **limit)
    if ending == "cancel":
        until((data / "up").exists)
        site.client.cancel(uuid)
    site.finished(uuid)
    assert contents(data / "c") == [b"last\n"]


def test_after_a_kill_the_previous_save_stands(own):
    reconfigure(own, KillGrace="100ms")
    own.run("echo good > ckpt", checkpoint=at(own.data))
    for script, more in (
        ("echo torn > ckpt; kill -9 $$", {}),
        ("trap '' TERM; echo torn > ckpt; sleep 99", {"timeout": 1}),
        ("(trap '' TERM; echo torn > ckpt; sleep 99) & wait", {"timeout": 1}),
    ):
        done = own.run(script, checkpoint=at(own.data), **more)
        assert "killed" in done["checkpoint"]["error"]
        assert contents(own.data) == [b"good\n"]


def test_a_file_that_is_being_written_is_not_saved(site, data):
    write = f"(echo first; until [ -e {data}/go ]; do sleep 0.2; printf .; done; echo last) > ckpt"
    uuid = site.submit(f"{write}; {gate(data / 'end')}", checkpoint=at(data / "c", every=1))
    error = until(lambda: checkpoint_of(site, uuid)["error"])
    assert "still being written: write it under another name" in error
    assert not (data / "c").exists()
    (data / "go").touch()
    until(lambda: checkpoint_of(site, uuid)["saved"])
    assert contents(data / "c")[0].endswith(b"last\n")
    assert checkpoint_of(site, uuid)["error"] == ""
    (data / "end").touch()
    site.finished(uuid)


def test_a_failed_save_ends_nothing_and_shows(own):
    reconfigure(own, MaxCheckpointSize="1KiB")
    data = own.data
    script = f"echo good > ckpt; {gate(data / 'go')}; seq 9999 > t; mv t ckpt; {gate(data / 'end')}"
    uuid = own.submit(script, checkpoint=EVERY_SECOND)
    until(lambda: checkpoint_of(own, uuid)["saved"])
    (data / "go").touch()
    until(lambda: checkpoint_of(own, uuid)["error"])
    assert contents(kept(own, uuid)) == [b"good\n"]
    assert b"MaxCheckpointSize (1KiB)" in own.cli("show", uuid).stdout
    [problem] = until(lambda: own.json("status")["problems"])
    assert problem["kind"] == "checkpoint_failed"
    assert uuid in problem["cause"]
    (data / "end").touch()
    assert own.finished(uuid)["exit_code"] == 0
    until(lambda: not own.json("status")["problems"])


def test_the_hook_is_asked_before_each_save_and_before_a_stop(site, data):
    hook = {"command": ["sh", "-c", f"cp {data}/state ckpt && echo asked >&2"], "mandatory": True}
    hooks = {"before_checkpoint": [hook]}
    uuid = site.submit("sleep 99", checkpoint=at(data / "c", every=1), hooks=hooks)
    assert "hooks.before_checkpoint[0]" in until(lambda: checkpoint_of(site, uuid)["error"])
    (data / "state").write_text("one")
    until(lambda: checkpoint_of(site, uuid)["saved"])
    assert contents(data / "c") == [b"one"]
    site.client.cancel(uuid)
    assert site.finished(uuid)["outcome"] == "cancelled"
    assert b"asked" in b"".join(site.client.log(uuid, "stderr", attempt=1))

    (data / "state").write_text("two")
    hooks["before_stop"] = [{"command": ["sh", "-c", "printf ', then stop' >> ckpt"]}]
    site.run("sleep 99", checkpoint=at(data / "c"), hooks=hooks, timeout=1)
    assert contents(data / "c") == [b"two, then stop"]


def test_a_url_has_one_writer_at_a_time_across_a_restart(own):
    first = own.submit(COUNT + gate(own.data / "go"), checkpoint=at(own.data / "c"))
    until(lambda: own.client.get(first)["state"] == "Running")
    others = [own.submit(COUNT, checkpoint=at(f"{own.data}/./c/")) for _ in range(3)]
    reconfigure(own)
    for uuid in others:
        assert f"waiting for {first}" in own.client.get(uuid)["scheduling_status"]
    own.client.cancel(others.pop(0))
    (own.data / "go").touch()
    assert [printed(own, own.finished(uuid)) for uuid in others] == [["2"], ["3"]]


def test_reruns_resume_and_retention_deletes_the_checkpoint_with_the_last(own):
    done = first = own.run(COUNT + "false", checkpoint=RARELY)
    for expected in "23":
        done = own.finished(own.client.rerun(done["submission"], {})[0]["uuid"])
        assert printed(own, done) == [expected]
    assert contents(kept(own, first["uuid"])) == [b"3\n"]
    reconfigure(own, Retention="1s")
    until(lambda: not kept(own, first["uuid"]).exists())


@pytest.mark.parametrize("victim", ["*/*", "*.json"])
def test_a_damaged_save_is_never_restored(site, data, victim):
    site.run("echo good > ckpt", checkpoint=at(data))
    next(data.glob(victim)).write_text("evil\n")
    done = site.run("cat ckpt", checkpoint=at(data))
    assert done["outcome"] == "staging_failed"
    assert "the save is damaged" in done["message"]


def test_other_files_at_the_url_are_left_alone(site, data):
    (data / "notes").mkdir()
    (data / "notes/a.json").write_text("mine")
    for _ in range(2):
        site.run(COUNT, checkpoint=at(data), outputs=[entry("ckpt", data / "out")])
    assert (data / "notes/a.json").read_text() == "mine"
    assert (data / "out").read_text() == "2\n"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"checkpoint": {"path": "c", "every": "500ms"}}, "checkpoint.every"),
        ({"checkpoint": {"path": "../c"}}, "checkpoint.path"),
        ({"checkpoint": {"path": "."}}, "not all of it"),
        ({"checkpoint": {"path": ""}}, "path: must not be empty$"),
        ({"checkpoint": at("/etc/ckpt")}, "checkpoint.url: .*StorageRoots"),
        ({"checkpoint": at("http://127.0.0.1:1/c")}, "checkpoint.url: .*absolute path"),
        ({"hooks": {"before_checkpoint": [{"command": ["true"]}]}}, "would never run"),
    ],
)
def test_a_bad_checkpoint_is_refused(site, fields, words):
    with pytest.raises(InvalidInput, match=words):
        site.client.submit([job("true", **fields)])


def test_an_output_to_the_checkpoints_own_url_is_refused_before_the_work_is_done(site, data):
    saves = at(data)
    with pytest.raises(InvalidInput, match=r"outputs\[0\].url: is the folder of the checkpoint"):
        site.client.submit([job("true", checkpoint=saves, outputs=[entry("ckpt", saves["url"])])])


def test_the_options_and_a_relative_url(site, tmp_path):
    options = "--checkpoint", "ckpt", "--retries", "1"
    ran = site.cli("run", *options, "--", "sh", "-c", COUNT + "[ $n = 2 ]")
    assert (ran.returncode, ran.stdout.split()[-1]) == (0, b"2")
    refused = site.cli("run", *options, "--checkpoint-every", "0", "--", "true")
    assert b"--checkpoint-every: " in refused.stderr
    refused = site.cli("run", "--checkpoint-every", "5s", "--", "true")
    assert b"--checkpoint-every: only goes with --checkpoint" in refused.stderr

    (tmp_path / "job.json").write_text(json.dumps(job(COUNT, checkpoint=at("saves"))))
    arguments = "run", "--local", "--checkpoint-every", "5s", tmp_path / "job.json"
    assert [cli(*arguments).stdout.split()[-1] for _ in range(2)] == [b"1", b"2"]
    assert contents(tmp_path / "saves") == [b"2\n"]


def test_a_lost_attempts_late_write_does_not_replace_its_successors_save(own):
    saves, late = own.data / "c", own.folder / "late"
    script = f"[ -e ckpt ] || {{ echo 1 > ckpt; sleep 99; }}; {COUNT}"
    uuid = own.submit(script, checkpoint=at(saves, every=1))
    until(lambda: checkpoint_of(own, uuid)["saved"])
    shutil.copytree(saves, late)
    own.client.steer_instance(own.client.get(uuid)["instance"], "kill")
    assert printed(own, own.finished(uuid))[-1] == "2"

    # What the first attempt would have written as its thousandth save.
    [path] = late.glob("*.json")
    generation, _, token = path.stem.split("-")
    record = json.loads(path.read_text())
    record["save"]["id"] = f"{generation}-001000-{token}"
    path.with_stem(record["save"]["id"]).write_text(json.dumps(record))
    shutil.copytree(late, saves, dirs_exist_ok=True)
    assert printed(own, own.run(COUNT, checkpoint=at(saves))) == ["3"]
    assert contents(saves) == [b"3\n"]


def test_an_earlier_writer_that_we_cannot_hold_back_loses_the_url(site, data):
    (data / "link").symlink_to("c")
    script = f"{gate(data / 'go')}; echo earlier > ckpt"
    earlier = site.submit(script, checkpoint=at(data / "link"))
    until(lambda: site.client.get(earlier)["state"] == "Running")
    later = site.run("echo later > ckpt", checkpoint=at(data / "c"))
    (data / "go").touch()
    assert f"{later['uuid']} has taken it over" in site.finished(earlier)["checkpoint"]["error"]
    assert contents(data / "c") == [b"later\n"]


def test_a_save_of_format_1_is_restored(site, data):
    shutil.copytree(Path(__file__).parents[2] / "formats/checkpoint-v1", data / "c")
    done = site.run("cat ckpt/a ckpt/sub/b; stat -c %a ckpt/a", checkpoint=at(data / "c"))
    assert printed(site, done) == ["first\nsecond\n750"]


def test_a_save_during_which_files_change_is_not_used(site, data):
    checkpoint = at(data / "c", every=1)
    # The large file makes each copy last over several changes of the small one.
    churn = f"until [ -e {data}/end ]; do echo $((n+=1)) > ckpt/n; touch ckpt/large; done"
    script = f"mkdir new; head -c 30000000 /dev/zero > new/large; mv new ckpt; {churn}"
    uuid = site.submit(script, checkpoint=checkpoint)
    error = until(lambda: checkpoint_of(site, uuid)["error"])
    (data / "end").touch()
    site.finished(uuid)
    assert "changed while it was saved" in error or "still being written" in error


def test_the_python_client_takes_paths_and_durations(site, data):
    checkpoint = {"path": Path("ckpt"), "every": timedelta(minutes=2), "url": data}
    client = Client(config=site.config)
    [container] = client.submit([job(COUNT, checkpoint=checkpoint)])
    assert site.finished(container.uuid)["checkpoint"]["every"] == 120
    assert contents(data) == [b"1\n"]
