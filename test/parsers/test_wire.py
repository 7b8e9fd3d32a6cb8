"""Whatever one of our programs hears from another gives a value or a clean error."""

import asyncio
import io
import json
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from crunch_run import bundle, frames, protocol
from crunch_run.job import Result, parse_job
from crunch_run.protocol import Refused
from crunch_run.staging import archive
from crunch_run.state import pidfile
from crunch_run.teardown import end_everything
from dispatcher.client.replies import parse_container_events
from dispatcher.config.sections.dispatch import DispatchSettings
from dispatcher.model.container import Spec, Step
from dispatcher.model.errors import DispatchError
from dispatcher.model.resources import Resources
from dispatcher.worker.node import Job, NodeError
from dispatcher.worker.ssh import wire
from dispatcher.worker.ssh.channel import RunnerChannel, StderrLog
from test.parsers.strategies import AWKWARD, VALUES, cut, damaged, texts

RESULT = Result("exited", "fine", False, 0, 1.5, cpu_s=1.0, steps=[(0, 0, 1.5, 0, 0)]).as_json()
STATUS = protocol.status("a", "c", "finished", RESULT)
REPLY = {"id": 1, "status": STATUS, "attempts": [STATUS], "broken": None, "ram_bytes": 1}
START = {
    "attempt": "a",
    "container": "c",
    "job": {
        "number": 1,
        "engine": "process",
        "kill_grace_s": 1,
        "timeout_s": 1,
        "resources": {},
        "steps": [{"command": ["true"], "env": {"A": "b"}, "image": None}],
        "secrets": {"A": "b"},
        "hooks": {"after_start": [{"command": ["true"], "timeout_s": 1}]},
        "network": "none",
        "ulimits": {"core": [0, 0]},
        "mounts": [["/a", "/b", True]],
        "max_log_bytes": 2**30,
        "registries": {},
    },
}
STEPS = st.integers(1, 40)
NOISE = st.binary(max_size=8) | st.sampled_from([b"\n", b"{}\n", b"[" * 5000, b"9" * 5000])


def streams(*messages):
    line = st.one_of(*map(damaged, messages), st.sampled_from(messages)).map(protocol.encode)
    return st.lists(line | NOISE, max_size=5).map(b"".join)


@given(streams({"bytes": 2}, {"end": True}), STEPS)
def test_both_readers_of_frames_agree_on_any_bytes(data, step):
    whole, piecemeal, file, decoder = [], [], io.BytesIO(data), frames.Decoder()
    try:
        while frame := frames.read(file):
            whole.append(frame)
        sound = True
    except Refused:
        sound = False
    try:
        for piece in cut(data, step):
            piecemeal += decoder.feed(piece)
    except Refused:
        assert not sound
    else:
        assert (repr(piecemeal), decoder.within_a_frame) == (repr(whole), not sound)


@given(damaged({"entries": [["", 0o40755, 0, 0], ["a", 0o100644, 1, 0]]}))
def test_a_damaged_archive_header_is_read_or_refused(header):
    with suppress(archive.Malformed):
        archive.read_entries(frames.Frame(header))


@given(damaged(REPLY))
def test_a_damaged_reply_is_a_node_error_or_safe_to_store(reply):
    readers = wire.read_report, wire.read_exit, wire.read_pull, lambda m: wire.read_status(m, "a")
    for read in readers:
        with suppress(NodeError):
            text = json.dumps(asdict(read(reply)), allow_nan=False, ensure_ascii=False).encode()
            assert b"\\u00" not in text


class QuietChannel(RunnerChannel):
    def write(self, data, last=False):
        pass


async def hear(pieces):
    exits = []
    channel = QuietChannel(StderrLog("i"), exits.append, lambda *grown: None, lambda: None)
    request = asyncio.create_task(channel.request("list", {}))
    await asyncio.sleep(0)
    for piece in pieces:
        if not channel.ended.is_set():
            channel._on_stdout(piece)
    channel.abort("the end")
    try:
        return repr((exits, await request))
    except NodeError as error:
        return repr((exits, error))


@given(streams(REPLY, {"id": 1, "bytes": 2}, {"event": "exit", "status": STATUS}), STEPS)
def test_the_dispatcher_hears_the_same_however_the_bytes_are_cut(data, step):
    data = b'{"event":"hello","protocol":1}\n' + data
    assert asyncio.run(hear(cut(data, step))) == asyncio.run(hear([data]))


@given(damaged(START))
def test_a_damaged_start_request_is_read_or_refused(request):
    with suppress(Refused):
        parse_job(request)


@given(st.lists(texts("a", "$x", '"'), min_size=1, max_size=3), texts("a", "="))
def test_the_runner_reads_the_job_that_the_dispatcher_wrote(command, value):
    spec = Spec((Step(tuple(command), {"A": value}),), Resources(100, 2**28))
    described = wire.describe_job(Job("a", 1, "c", spec, "process", 1), DispatchSettings(), None)
    [step] = parse_job(protocol.decode(protocol.encode(START | {"job": described}))).steps
    # JSON joins two surrogates that happen to make a pair; the API lets no such text in.
    if "\ud800" not in "".join([*command, value]):
        assert (step.command, step.env) == (command, {"A": value})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runner")
    (folder / "runner").write_bytes(bundle.build())
    command = [sys.executable, "-I", "-S", folder / "runner", "--dir", folder / "d", "--serve"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert b"hello" in server.stdout.readline()
        yield server
    end_everything(folder / "d")


@given(
    st.sampled_from(["revoke", "kill", "list", "read", "forget", "start"])
    .flatmap(
        lambda op: damaged({"id": 1, "op": op, "attempt": "a", "stream": "stdout", "offset": 0})
    )
    .map(protocol.encode)
    | NOISE.map(lambda noise: b"x" + noise.replace(b"\n", b"") + b"\n")
)
def test_the_runner_answers_each_line_once(server, line):
    server.stdin.write(line + b'{"id":"next","op":"list"}\n')
    server.stdin.flush()
    assert "the runner failed" not in frames.read(server.stdout).header.get("error", "")
    assert frames.read(server.stdout).header["id"] == "next"


@given(
    st.lists(st.tuples(st.sampled_from("abc"), VALUES, st.none() | st.integers(0, 8)), max_size=5)
)
def test_a_torn_line_of_a_pidfile_spoils_no_other(tmp_path_factory, writes):
    folder, expected = tmp_path_factory.getbasetemp(), {}
    (folder / pidfile.NAME).write_bytes(b"")
    with pidfile.Pidfile.open(str(folder)) as file:
        for name, value, torn_at in writes:
            if torn_at is None:
                file.add(**{name: value})
                expected[name] = value
            else:
                torn = protocol.encode({name: value})[:-2][:torn_at]
                pidfile.write_all(file.fd, b"\n" + torn + b"\0" * (torn_at % 2))
        assert repr(file.facts()) == repr(pidfile.read_facts(str(folder))) == repr(expected)


@given(
    st.lists(st.tuples(st.sampled_from(["container", "instance"]), st.sampled_from(AWKWARD))),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 4000),
)
def test_events_survive_any_cut(events, ending, step):
    text = "".join(f": hi\n\nevent: {k}\ndata: {json.dumps({'name': n})}\n\n" for k, n in events)
    heard = parse_container_events(iter(cut(text.replace("\n", ending).encode(), step)))
    assert list(heard) == [{"name": name} for kind, name in events if kind == "container"]


@given(st.lists(NOISE | st.just(b"event: container\ndata:"), max_size=6))
@example([b"event: container\ndata:", b"[" * 5000, b"\n"])
def test_garbled_events_are_a_clean_error(chunks):
    with suppress(DispatchError):
        assert all(isinstance(event, dict) for event in parse_container_events(iter(chunks)))
