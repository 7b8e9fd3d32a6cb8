import os
import random
import re
import signal
import tempfile
from pathlib import Path

from hypothesis import example, given
from hypothesis import strategies as st

from crunch_run import log_cap
from crunch_run.state import logs
from test.support.polling import until

CAP = 1024


def assert_capped(log, written, cap=CAP):
    if len(written) <= cap:
        assert log == written
        return
    head, cut, tail = re.split(rb"\n\[crunch-dispatch: (\d+) bytes cut here; .*?\]\n", log)
    assert len(log) <= cap and len(head) >= cap // 2 and len(tail) >= cap // 8
    assert written.startswith(head) and written.endswith(tail)
    assert len(head) + int(cut) + len(tail) == len(written)


@given(st.lists(st.integers(1, 900), min_size=1, max_size=8))
@example([CAP])
@example([CAP, 1])
@example([768, 256, 256])
def test_a_log_is_whole_or_cut_and_no_byte_read_ever_changes(sizes):
    with tempfile.TemporaryDirectory() as folder:
        capture = logs.Capture(f"{folder}/stdout", CAP)
        written = b""
        for size in sizes:
            data = random.Random(len(written)).randbytes(size)
            os.write(capture.sink, data)
            written += data
            capture.pump()
            live = logs.read(folder, "stdout", 0)
            assert live == written[: log_cap.head_bytes(CAP)]
            assert sum(path.stat().st_size for path in Path(folder).iterdir()) <= CAP * 1.25
        capture.close()
        log = logs.read(folder, "stdout", 0)
        assert os.listdir(folder) == ["stdout"]
    assert log.startswith(live)
    assert_capped(log, written)


def test_the_tail_outlives_a_killed_supervisor(node, server):
    written = b"".join(b"%d\n" % number for number in range(1, 2001))
    server.start("a", "seq 2000; sleep 600", max_log_bytes=CAP, kill_grace_s=0)
    last = node.path / f"attempts/a/stdout.end-{CAP}-{(len(written) - 768) // 256}"
    until(lambda: last.exists() and last.read_bytes().endswith(b"2000\n"))
    os.kill(node.supervisor("a"), signal.SIGKILL)
    result = server.result("a")
    assert (result["outcome"], result["stdout_bytes"]) == ("lost", len(server.log("a")))
    assert_capped(server.log("a"), written)


def test_a_new_server_announces_the_logs_that_are_not_empty(node, server):
    server.start("quiet", "sleep 600")
    server.start("a", "echo out; echo e >&2; sleep 600")
    until(lambda: server.log("a") and server.log("a", "stderr"))
    later = node.serve()
    later.ask("list")
    assert later.receive() == {"event": "logs", "sizes": {"a": [4, 2]}}
