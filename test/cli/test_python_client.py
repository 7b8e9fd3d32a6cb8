"""The public client, against a real service."""

import inspect
import os
import re
import subprocess
import sys
from datetime import UTC, timedelta
from pathlib import Path
from unittest.mock import Mock

import pytest

import crunch_dispatch
from crunch_dispatch import Client, Conflict, Denied, InvalidInput, NotFound, Unreachable
from dispatcher.api.intake.specs import NewContainer
from dispatcher.client.following import await_ready
from test.cli.test_client import scripted, whole
from test.support.daemon import gate

PAGE = (Path(__file__).parents[2] / "docs/python.md").read_text()
HELD = {"command": ["true"], "priority": 0}


@pytest.fixture
def client(daemon):
    return Client(config=daemon.config)


def test_the_example_prints_what_the_page_says(daemon):
    code, printed, _ = re.findall(r"```\w+\n(.*?)```", PAGE, re.S)
    server = daemon.client.server()
    found = {"CRUNCH_DISPATCH_URL": server.url, "CRUNCH_DISPATCH_TOKEN": server.token}
    command = [sys.executable, "-X", "dev", "-c", code]
    done = subprocess.run(command, env=os.environ | found, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (printed, "")


def test_the_page_names_the_whole_surface():
    members = [*dir(Client), *dir(crunch_dispatch.Container)]
    members += inspect.get_annotations(crunch_dispatch.Container)
    public = [name for name in [*crunch_dispatch.__all__, *members] if name[0] != "_"]
    assert [name for name in public if not re.search(rf"`{name}\b", PAGE)] == []


def test_a_request_is_typed_with_the_servers_fields():
    # This client cannot feed a stdin.
    fields = set(NewContainer.model_fields) - {"stdin"}
    assert set(inspect.get_annotations(crunch_dispatch.NewContainer)) == fields


def test_a_wait_that_times_out_cancels_nothing(client, tmp_path):
    script = f"echo early >&2; {gate(tmp_path / 'gate')}"
    running = client.submit({"command": [Path("/bin/sh"), "-c", script]})
    assert next(client.logs(running, "stderr", follow=True)) == b"early\n"
    with pytest.raises(TimeoutError, match=f"{running.uuid} is still Running"):
        client.wait([running], timeout=0.05)
    assert not client.get(running.uuid).final

    client.cancel(running)
    ended = client.wait(running.uuid)
    assert (ended.state, ended.outcome, ended.succeeded) == ("Cancelled", "cancelled", False)
    assert ended.created_at < ended.finished_at and ended.finished_at.tzinfo is UTC


def test_a_followed_log_runs_through_retries_and_a_plain_one_is_the_latest(client):
    script = "echo $CRUNCH_ATTEMPT; exit 1"
    held = client.submit({**HELD, "command": ["sh", "-c", script], "retries": 1})
    assert list(client.logs(held)) == []
    followed = client.logs(held, follow=True)
    client._api.update(held.uuid, {"priority": 1})
    assert b"".join(followed) == b"1\n2\n"
    assert b"".join(client.logs(held)) == b"2\n"


def test_a_key_stores_its_containers_once(client, tmp_path):
    key = name = tmp_path.name
    first = client.submit([{**HELD, "name": name}] * 2, idempotency_key=key)
    again = client.submit([{**HELD, "name": name}] * 2, idempotency_key=key)
    listed = client.containers(name=name, state="Queued")
    assert [c.uuid for c in first] == [c.uuid for c in again] == [c.uuid for c in listed]
    with pytest.raises(Conflict):
        client.submit(HELD, idempotency_key=key)
    assert all(client.cancel(container).final for container in first)
    assert client.submit([]) == client.wait([]) == []


def test_a_lost_answer_is_asked_for_again_under_the_same_key(client):
    reply = whole({"items": [dict(client.cancel(client.submit(HELD)).reply)]})
    with scripted(b"", reply) as (api, requests):
        assert Client(api.server().url, "secret").submit(HELD).final
    assert len(requests) == 2
    assert len({fields["Idempotency-Key"] for _, fields in requests}) == 1


def test_each_error_names_its_cause(client, daemon, tmp_path):
    with pytest.raises(InvalidInput, match=r"\[1\]\.ram: 'lots'"):
        client.submit([HELD, {**HELD, "ram": "lots"}])
    with pytest.raises(InvalidInput, match="idempotency_key"):
        client.submit(HELD, idempotency_key="a\nb")
    with pytest.raises(InvalidInput, match="stdout or stderr"):
        client.logs("nobody", "both")
    with pytest.raises(InvalidInput, match="url: must look like"):
        Client("localhost:9006", "token")
    for method in (client.get, client.wait, client.logs, client.cancel):
        with pytest.raises(NotFound, match="nobody"):
            method("nobody")
    with pytest.raises(Denied, match="refused the token"):
        Client(daemon.client.server().url, "wrong").get("nobody")
    (config := tmp_path / "config.yaml").write_text(daemon.config.read_text())
    with pytest.raises(Unreachable, match="no server is running"):
        Client(config=config).get("nobody")


def test_a_forked_child_does_not_take_its_parents_connection(client, monkeypatch):
    uuid = client.cancel(client.submit(HELD)).uuid
    connections, connect = [], client._api._connect
    monkeypatch.setattr(client._api, "_connect", lambda: connections.append(1) or connect())
    client.get(uuid)
    assert not connections
    monkeypatch.setattr(os, "getpid", lambda: -1)
    client.get(uuid)
    assert connections


def test_a_container_may_come_after_a_container(client):
    first = client.submit(HELD)
    one = client.submit({**HELD, "after": [first]})
    [other] = client.submit([{**HELD, "after_any": (first, one.uuid)}])
    assert one.reply["after"] == [first.uuid]
    assert set(other.reply["after_any"]) == {first.uuid, one.uuid}
    for container in (other, one, first):
        client.cancel(container)


def test_an_argument_of_the_wrong_kind_is_named(client):
    with pytest.raises(InvalidInput, match="a container is a dict"):
        client.submit("echo hi")
    with pytest.raises(TypeError, match="a Container or a uuid, not list"):
        client.cancel(["nobody"])
    with pytest.raises(InvalidInput, match="command: must be a list"):
        client.exec("nobody", "ls -l")
    with pytest.raises(TypeError, match="bytes-like"):
        client.exec("nobody", ["cat"], input=sys.stdin)


def test_a_timedelta_is_a_duration_and_other_objects_are_refused(client):
    minute = timedelta(minutes=1)
    box = client.sandbox({"timeout": 2 * minute, "inactivity_timeout": minute}, timeout=minute)
    assert (box.reply["timeout"], box.reply["inactivity_timeout"]) == (120, 60)
    assert client.exec(box, ["sleep", "60"], timeout=minute / 1000).end_reason == "timeout"
    assert client.wait(client.cancel(box), timeout=minute).final
    with pytest.raises(InvalidInput, match="type set cannot be sent"):
        client.submit({**HELD, "secrets": {"KEY"}})


def test_a_slow_sandbox_reports_no_empty_status(monkeypatch):
    statuses = ["", "booting", ""]
    replies = [{"state": "Locked", "scheduling_status": status} for status in statuses]
    api, told = Mock(get=Mock(side_effect=[*replies, {"state": "Running"}])), []
    monkeypatch.setattr("dispatcher.client.following.time", Mock(monotonic=[9, 9, 9, 0].pop))
    await_ready(api, "box", on_status=told.append)
    assert told == ["booting"]
