"""What a user sees of reuse, from a server and from one `run --local` to the next."""

import json
import os
import signal
from pathlib import Path

import pytest

from crunch_dispatch import Client
from dispatcher.model.container import Outcome, Result
from dispatcher.model.files import Output
from dispatcher.queue import reuse
from dispatcher.queue.sql import local_successes
from dispatcher.queue.sql.local_successes import LocalSuccesses
from test.queue.support import Store, run, spec
from test.reuse.conftest import Lab, step
from test.support.daemon import cli, start
from test.support.polling import until
from test.support.web_server import WebServer, reply

JOB = """
- name: split
  env: {PASSWORD: hunter2}
  inputs: [{url: in, path: in}]
  outputs: [{path: parts, url: out/parts}]
  command: [sh, -c, "echo printed-$((6*7)); mkdir parts; split -b1 in parts/"]
- name: join
  inputs: [{from: split, path: from}]
  outputs: [{path: joined, url: out/joined}]
  command: [sh, -c, "cat from/parts/* > joined"]
"""


def test_a_reused_container_gives_its_originals_logs_and_costs_nothing(lab):
    command = "--reuse", "--name", "logs", "--", "sh", "-c", "echo $$; echo oops >&2"
    first, second = lab.cli("run", *command), lab.cli("run", *command)
    assert (second.returncode, second.stdout) == (0, first.stdout)
    original, reused = lab.client.containers(name="logs")
    assert f"oops\nnot run again: it reuses {original['uuid']}".encode() in second.stderr
    assert (reused["state"], reused["cost"], reused["instance"]) == ("Complete", 0, None)
    for options in [], ["-f"], ["--attempt", "1"]:
        logs = lab.cli("logs", *options, reused["uuid"])
        assert (logs.stdout, logs.stderr) == (first.stdout, b"oops\n")
    assert b"".join(Client(config=lab.config).logs(reused["uuid"])) == first.stdout
    assert f"reused from {original['uuid']}".encode() in lab.cli("show", reused["uuid"]).stdout
    billed = {item["key"] for item in lab.json("cost", "--by", "container")["items"]}
    assert original["uuid"] in billed and reused["uuid"] not in billed


def test_show_says_what_differed_and_the_summary_what_was_trusted(lab):
    with WebServer() as web:
        web.script = [reply(200, b"text")]
        fetch = step("cat in", inputs=[{"url": f"{web.url}/in", "path": "in"}])

        def run_with(word):
            job = [fetch, step(f"echo {word}", name="greet")]
            return lab.cli("run", "-", input=json.dumps(job).encode())

        run_with("hi")
        again = run_with("hello")
    assert b"text" in again.stdout and len(web.requests) == 1
    assert again.stderr.decode().splitlines()[-2:] == [
        f"taken on trust as unchanged: the URL {web.url}/in",
        "2 containers succeeded: 1 reused, 1 ran",
    ]
    first, second = lab.client.containers(name="greet")
    shown = lab.cli("show", second["uuid"]).stdout.decode()
    assert f"it differs from {first['uuid']} in the command" in shown


def test_copies_that_a_strategy_places_all_run(lab):
    lab.run(step("echo copy"))
    assert all(c["attempts"] for c in lab.run_all([step("echo copy")], copies=2))


def test_reuse_outlives_retention_and_says_that_the_log_has_not(tmp_path):
    with Lab(tmp_path, Retention="4s") as lab:
        outputs = [{"path": "tree", "url": str(lab.data / "tree")}]
        entry = step("echo hi; mkdir tree; touch tree/a", outputs=outputs)
        first = lab.run(entry)
        # Retention spares what unfinished work refers to, however slow this machine is.
        [pin] = lab.client.submit([step("true", priority=0, after=[first["uuid"]])])
        second = lab.run(entry)
        lab.client.submit([step("true", priority=0, after=[second["uuid"]])])
        lab.client.cancel(pin["uuid"])
        until(lambda: first["uuid"] not in [c["uuid"] for c in lab.client.containers()])
        assert lab.run(entry)["reused_from"] == first["uuid"]
        assert b"whose stdout is no longer kept" in lab.cli("logs", second["uuid"]).stderr


@pytest.fixture
def home(tmp_path):
    (tmp_path / "job.yaml").write_text(JOB)
    (tmp_path / "in").write_text("ab")
    return tmp_path


def records():
    return Path(os.environ["XDG_STATE_HOME"], "crunch-dispatch/local", local_successes.FILE_NAME)


def summary(home, *options):
    done = cli("run", "--local", *options, "job.yaml", cwd=home)
    assert done.returncode == 0, done.stderr
    return done.stderr.decode()


def test_a_local_run_reuses_the_last_and_keeps_no_log_or_value(home):
    summary(home)
    told = summary(home, "--reuse")
    assert "2 reused, 0 ran" in told and "--local keeps no logs" in told
    # The directory's manifest must come from the records, for `from`.
    (home / "out/joined").unlink()
    assert "1 reused, 1 ran" in summary(home, "--reuse")
    assert (home / "out/joined").read_text() == "ab"
    (home / "in").write_text("cd")
    done = cli("run", "--local", "--reuse", "--json", "job.yaml", cwd=home)
    assert "in the input 'in'" in json.loads(done.stdout)["items"][0]["not_reused"]
    assert list(records().parent.iterdir()) == [records()]
    assert records().stat().st_mode & 0o777 == 0o600
    assert not any(word in records().read_bytes() for word in (b"hunter2", b"printed"))


def test_local_runs_at_once_keep_all_that_they_finished_though_killed(tmp_path):
    def job(number):
        return [step(f"touch {tmp_path}/ran{number}", name="a"), step("echo up", after=["a"])]

    runs = []
    for number in range(3):
        path = tmp_path / f"{number}.json"
        path.write_text(json.dumps([*job(number), step("sleep 600")]))
        runs.append(start("run", "--local", path))
    for process in runs:
        assert process.stdout.readline() == b"up\n"
        process.send_signal(signal.SIGKILL)
        process.communicate(timeout=60)
    firsts = json.dumps([job(number)[0] for number in range(3)]).encode()
    assert b"3 reused, 0 ran" in cli("run", "--local", "-", input=firsts).stderr


def test_damaged_records_are_begun_again(home):
    records().parent.mkdir(parents=True)
    records().write_bytes(b"not a database" * 100)
    assert "so some work may not be reused" in summary(home, "--reuse")
    assert "2 reused" in summary(home, "--reuse")


def test_a_state_directory_that_cannot_be_written_fails_no_run(home, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "in"))
    assert "cannot use" not in summary(home)
    assert "cannot use" in summary(home, "--reuse")


async def test_the_records_that_went_unused_for_longest_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(local_successes, "BYTES_MAX", 64 * 1024)
    store = await Store(tmp_path / "queue.db").open()
    kept = LocalSuccesses(tmp_path / "local", store.queue, pytest.fail)
    terms = []
    for number in range(100):
        [made] = await store.queue.submit([spec(outputs=(Output("a", f"/{number}"),))])
        done = await run(store.queue, made, Result(Outcome.EXITED, 0, "x" * 1000))
        terms.append(reuse.term(done, ()))
    await kept.close()
    found = await LocalSuccesses(tmp_path / "local", store.queue, pytest.fail).find(terms)
    await store.close()
    assert 10 < len(found) < 64 and list(found) == terms[-len(found) :]
