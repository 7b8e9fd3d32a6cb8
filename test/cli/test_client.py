"""The client against a server that follows a script of raw replies."""

import json
import socket
import threading
from contextlib import contextmanager

import pytest

from dispatcher.client.api import ApiClient
from dispatcher.client.errors import Denied, Unreachable
from dispatcher.client.transport import ServerAddress
from dispatcher.client.watch import ContainerWatch
from dispatcher.model.errors import DispatchError

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def whole(value, status=200):
    body = value if isinstance(value, bytes) else json.dumps(value).encode()
    head = b"HTTP/1.1 %d X\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
    return head % (status, len(body)) + body


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


@contextmanager
def scripted(*replies, patience_s=20):
    """Each reply has a connection of its own, which is then closed."""
    requests = []

    def serve():
        with listener:
            for reply in replies:
                connection, _ = listener.accept()
                with connection, connection.makefile("rb") as reader:
                    line, *headers = (h.decode().strip() for h in iter(reader.readline, b"\r\n"))
                    fields = dict(header.split(": ", 1) for header in headers)
                    reader.read(int(fields.get("Content-Length", 0)))
                    requests.append((line, fields))
                    connection.sendall(reply)

    listener = socket.create_server(("127.0.0.1", 0))
    server = ServerAddress(f"http://127.0.0.1:{listener.getsockname()[1]}", "secret")
    threading.Thread(target=serve, daemon=True).start()
    yield ApiClient(lambda: server, patience_s), requests


def test_a_submit_with_no_whole_answer_is_repeated_under_the_same_key():
    done = whole({"items": [{"uuid": "a"}]})
    with scripted(b"", done[:-3], whole(b"", 503), done, done) as (client, requests):
        assert client.submit({"command": ["true"]}) == [{"uuid": "a"}]
        client.submit({"command": ["true"]})
    keys = [fields["Idempotency-Key"] for _, fields in requests]
    assert len(set(keys[:4])) == 1
    assert keys[4] != keys[0]


def test_a_log_that_breaks_off_resumes_at_the_next_byte():
    replies = (CHUNKED + chunk(b"abc") + b"5\r\nde", CHUNKED + chunk(b"fg") + chunk(b""))
    with scripted(*replies) as (client, requests):
        assert b"".join(client.log("u", "stdout", 1, follow=True)) == b"abcdefg"
    assert "offset=5" in requests[1][0]


def test_an_end_that_no_event_told_is_found_after_reconnecting():
    running = {"uuid": "a", "submission": "s", "state": "Running", "finished_at": None}
    ended = {**running, "state": "Complete"}
    with scripted(CHUNKED, whole(running), CHUNKED, whole(ended)) as (client, _):
        assert list(ContainerWatch(client, [running]).endings()) == [ended]


def test_patience_runs_out():
    with scripted(b"", patience_s=0.1) as (client, _), pytest.raises(Unreachable):
        client.get("a")


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        (whole(b"no", 403), Denied, "CRUNCH_DISPATCH_TOKEN"),
        (whole(b"<html>"), DispatchError, "not from crunch-dispatch"),
        (whole(b"<html>", 404), DispatchError, "answered 404"),
        (whole({"errors": ["disk full"]}, 507), DispatchError, "disk full"),
    ],
)
def test_refusals_are_explained(reply, kind, words):
    with scripted(reply) as (client, _), pytest.raises(kind, match=words):
        client.get("a")
