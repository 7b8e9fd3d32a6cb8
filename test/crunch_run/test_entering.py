import subprocess

import psutil
import pytest

from crunch_run import frames
from crunch_run.engines.registry import enter
from crunch_run.errors import StartFailed
from crunch_run.state.directory import Directory
from test.crunch_run.client import alive
from test.support.polling import until


def open_session(node, role, **request):
    pipe = subprocess.PIPE
    process = subprocess.Popen([*node.argv, f"--{role}"], stdin=pipe, stdout=pipe)
    frames.write(process.stdin, {"attempt": "a", **request})
    assert frames.read(process.stdout).header == {"type": "taken", "total": 0}
    return process


def test_a_container_whose_image_is_not_yet_up_gives_no_shell_on_the_node(node, server, tmp_path):
    (tmp_path / "podman").write_text("#!/bin/sh\nexec /bin/sleep 600\n")
    (tmp_path / "podman").chmod(0o755)
    engine = {"engine": "podman", "engine_environment": {"PATH": str(tmp_path)}}
    server.start("a", "true", image="localhost/slow:1", **engine)
    until(psutil.Process(node.supervisor("a")).children)
    with pytest.raises(StartFailed, match="not running"):
        enter(Directory(str(node.path)), "a", ["sh"], False)


def test_an_exec_whose_runner_was_killed_still_ends_with_the_container(node, server):
    server.start("a", "exec sleep 600")
    command = ["sh", "-c", "echo $$; exec env -i sleep 600"]
    with open_session(node, "exec", command=command, tty=False, stdin=False) as runner:
        pid = int(frames.read(runner.stdout).body)
        runner.kill()
    assert alive(pid)
    server.ask("kill", attempt="a")
    assert server.result("a")["outcome"] == "cancelled"
    assert not alive(pid)


def test_stdin_whose_feeder_was_killed_is_not_taken_for_whole(node, server):
    server.start("a", "cat; echo whole", stdin_timeout_s=600)
    with open_session(node, "stdin") as feeder:
        feeder.kill()
    assert server.result("a")["message"] == "its stdin broke off"
    assert server.log("a") == b""
