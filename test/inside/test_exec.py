import fcntl
import os
import random
import select
import signal
import struct
import subprocess
import termios

import aiohttp
import psutil
import pytest

from dispatcher.client.exec_socket import ExecSocket
from test.inside.conftest import TOKEN, odd_sleep, sleepers
from test.support.polling import until


@pytest.fixture(scope="module")
def box(site):
    return site.running(env={"GREETING": "hello"})


def open_exec(site, uuid, *command, **opening):
    return ExecSocket(site.client, uuid, "exec", {"command": command, **opening})


def gather(session):
    streams = {1: b"", 2: b""}
    for stream, data in session.outputs():
        streams[stream] += data
    return session.exit_code, streams[1], streams[2]


def test_exec_keeps_the_streams_apart_and_passes_any_bytes_and_the_exit_code(site, box):
    data = random.Random(1).randbytes(3 * 2**20)
    script = 'cat; printf "%s|" "$GREETING" "$@" >&2; exit 7'
    done = site.cli("exec", box, "-i", "--", "sh", "-c", script, "sh", "a 'b'", "", input=data)
    assert (done.returncode, done.stderr) == (7, b"hello|a 'b'||")
    assert done.stdout == data


def test_exec_runs_inside_the_container_and_without_stdin_reads_nothing(site, box):
    with open_exec(site, box, "sh", "-c", 'cat; echo "$FROM_IMAGE" > made') as session:
        assert gather(session) == (0, b"", b"")
    assert (site.work(box) / "made").read_text() == ("yes\n" if site.image else "\n")


def test_a_missing_program_is_named(site, box):
    with open_exec(site, box, "no-such-program") as session:
        code, stdout, stderr = gather(session)
    assert code in ((255,) if site.engine_name == "apptainer" else (126, 127))
    assert b"no-such-program" in stdout + stderr


def test_a_terminal_merges_the_streams_follows_resizes_and_is_restored(site, box):
    ours, theirs = os.openpty()
    seen = bytearray()

    def resize(rows, columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 65536))
        return text in seen

    resize(30, 100)
    before = termios.tcgetattr(theirs)
    script = "trap 'exit 9' INT; while :; do stty size >&2; sleep 0.1; done"
    client = site.background(
        "exec", box, "-it", "--", "sh", "-c", script, stdin=theirs, stdout=theirs
    )
    until(lambda: shows(b"30 100\r\n"))
    resize(41, 77)
    client.send_signal(signal.SIGWINCH)
    until(lambda: shows(b"41 77\r\n"))
    os.write(ours, b"\x03")
    assert client.communicate(timeout=60)[1] == b""
    # Apptainer's own process shares the terminal, and Ctrl-C ends it.
    assert client.returncode == (130 if site.engine_name == "apptainer" else 9)
    assert termios.tcgetattr(theirs) == before
    os.close(ours), os.close(theirs)


def test_what_exec_started_ends_with_its_client(site, box):
    seconds = odd_sleep()
    script = "trap '' HUP TERM; (setsid sleep $0 &); env -i sleep $0; :"
    with open_exec(site, box, "sh", "-c", script, seconds):
        until(lambda: len(sleepers(seconds)) >= 2)
    until(lambda: not sleepers(seconds))
    assert site.client.get(box)["state"] == "Running"


def test_what_exec_started_ends_with_the_container(site):
    uuid, seconds = site.running(), odd_sleep()
    client = site.background("exec", uuid, "--", "sh", "-c", "sleep $0; :", seconds)
    until(lambda: sleepers(seconds))
    site.client.cancel(uuid)
    site.ended(uuid)
    assert not sleepers(seconds)
    client.communicate(timeout=60)
    assert client.returncode in (125, 137, 143)


def test_a_reader_that_stalls_holds_the_command_back_and_loses_nothing(plain):
    uuid, size = plain.running(), 96 * 2**20
    with open_exec(plain, uuid, "head", "-c", str(size), "/dev/zero") as session:
        wanted = ["head", "-c", str(size), "/dev/zero"]
        [writer] = [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == wanted]
        written = []

        def stalled():
            written.append(writer.io_counters().write_chars)
            return written[-1] and written[-20:] == written[-1:] * 20

        until(stalled)
        assert written[-1] < size / 2
        assert sum(len(data) for _, data in session.outputs()) == size


def test_a_command_that_never_reads_still_ends_with_a_client_that_floods_it(plain):
    uuid, seconds = plain.running(), odd_sleep()
    with open("/dev/zero", "rb") as zeros:
        script = "head -c 1 >/dev/null; sleep $0; :"
        client = plain.background(
            "exec", uuid, "-i", "--", "sh", "-c", script, seconds, stdin=zeros
        )
    until(lambda: sleepers(seconds))
    client.kill()
    client.communicate()
    until(lambda: not sleepers(seconds))


def test_exec_in_a_container_that_does_not_run_says_why(plain):
    done = plain.cli(
        "exec", plain.submit("true", priority=0), "--", "true", stdin=subprocess.DEVNULL
    )
    assert done.returncode == 125 and b"is Queued, not Running: held" in done.stderr


async def test_the_route_gives_the_exit_code_as_a_field_and_refuses_what_is_wrong(plain):
    url = f"{plain.client.server().url}/api/v1/containers/{plain.running()}"
    async with aiohttp.ClientSession() as anonymous:
        with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
            await anonymous.ws_connect(f"{url}/exec")
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {TOKEN}"}) as session:

        async def replies(opening, count):
            async with session.ws_connect(f"{url}/exec") as socket:
                await socket.send_str(opening)
                return [await socket.receive_json() for _ in range(count)]

        assert (await replies('{"command": ["sh", "-c", "exit 3"]}', 2))[1] == {
            "type": "exit",
            "exit_code": 3,
        }
        assert "command: must be a list" in (await replies('{"command": "ls"}', 1))[0]["message"]
        assert "not JSON" in (await replies("{", 1))[0]["message"]
        async with session.get(f"{url}/exec") as response:
            assert response.status == 400
        with pytest.raises(aiohttp.WSServerHandshakeError, match="409"):
            await session.ws_connect(f"{url}/stdin")
