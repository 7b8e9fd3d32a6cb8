import os
import signal
import subprocess

import pytest

from crunch_run import processes
from crunch_run.teardown import end_everything
from test.crunch_run.client import alive, job
from test.support.polling import until

ESCAPEE = "(env -i setsid sh -c 'echo $$; exec sleep 300' &)"
DEAF_ESCAPEE = "(env -i setsid sh -c 'trap \"\" TERM; echo $$; touch deaf; exec sleep 300' &)"


def test_cancel_sends_term_to_everything_and_allows_cleanup(server):
    handler = "trap 'sleep 0.1 && echo tidy >&2; exit 5' TERM"
    server.start("a", f"{handler}; {ESCAPEE}; echo $$; sleep 300 & wait", kill_grace_s=300)
    pids = server.pids("a", 2)
    server.ask("kill", attempt="a")
    result = server.result("a")
    assert (result["outcome"], result["exit_code"]) == ("cancelled", 5)
    assert server.log("a", "stderr") == b"tidy\n"
    assert not any(map(alive, pids))


def test_kill_follows_when_term_is_ignored(server):
    server.start("a", f"{DEAF_ESCAPEE}; trap '' TERM; echo $$; sleep 300", kill_grace_s=0.1)
    pids = server.pids("a", 2)
    server.ask("kill", attempt="a")
    assert server.result("a")["exit_code"] == 137
    assert not any(map(alive, pids))


def test_nothing_outlives_a_normal_exit(server):
    script = f"{DEAF_ESCAPEE}; until [ -e deaf ]; do sleep 0.01; done"
    result = server.run("a", script, kill_grace_s=0.3)
    assert (result["outcome"], result["exit_code"]) == ("exited", 0)
    assert not alive(*server.pids("a", 1))


def test_timeout_needs_no_server_and_holds_under_endless_output(node, server):
    server.start("a", "while :; do echo; done", timeout_s=0.3)
    supervisor = node.supervisor("a")
    server.close()
    until(lambda: not alive(supervisor))
    result = node.serve().result("a")
    assert (result["outcome"], result["exit_code"]) == ("timeout", 143)


def test_kill_right_behind_its_start_is_not_missed(server):
    for index in range(20):
        server.send("start", **job(f"a{index}", ["sleep", "300"]))
        server.send("kill", attempt=f"a{index}")
        assert server.result(f"a{index}")["outcome"] == "cancelled"


def test_late_kill_spares_the_supervisors_next_attempt(node, server, tmp_path):
    server.run("old", ["true"])
    server.start("new", f"echo $$; until [ -e {tmp_path}/go ]; do sleep 0.01; done")
    server.pids("new", 1)
    assert node.supervisor("new") == node.supervisor("old")
    server.ask("kill", attempt="old")
    os.kill(node.supervisor("new"), signal.SIGCONT)
    (tmp_path / "go").touch()
    assert server.result("new")["outcome"] == "exited"


def test_kill_reaches_a_stopped_supervisor(node, server):
    server.start("a", "echo $$; kill -STOP $$")
    server.pids("a", 1)
    os.kill(node.supervisor("a"), signal.SIGSTOP)
    server.ask("kill", attempt="a")
    assert server.result("a")["outcome"] == "cancelled"


@pytest.mark.parametrize("adopted", [False, True])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_killed_supervisor_means_lost_once_its_processes_are_ended(node, server, adopted, number):
    server.start("bystander", "echo $$; exec sleep 300")
    server.start("a", f"{DEAF_ESCAPEE}; echo $$; exec sleep 300", kill_grace_s=0.1)
    pids = server.pids("a", 2)
    if adopted:
        server.close()
        server = node.serve()
    os.kill(node.supervisor("a"), number)
    result = server.result("a")
    assert not any(map(alive, pids))
    assert (result["outcome"], result["stdout_bytes"]) == ("lost", len(server.log("a")))
    assert alive(*server.pids("bystander", 1))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")
def test_process_that_kill_will_not_end_makes_the_attempt_stale(node):
    server = node.serve(["setpriv", "--bounding-set=-kill"])
    script = "echo $$; exec sleep 300"
    server.start("a", ["setpriv", "--reuid=65534", "sh", "-c", script], kill_grace_s=0)
    (pid,) = server.pids("a", 1)
    server.ask("kill", attempt="a")
    until(lambda: server.phases() == {"a": "stale"})
    assert "error" in server.ask("forget", attempt="a")
    os.kill(pid, signal.SIGKILL)
    assert server.result("a")["outcome"] == "cancelled"


@pytest.mark.parametrize("pidfds", [True, False])
def test_a_reused_pid_is_not_signalled(monkeypatch, pidfds):
    if not pidfds:
        monkeypatch.delattr(os, "pidfd_open")
    with subprocess.Popen(["sleep", "30"]) as child:
        process = processes.identify(child.pid)
        processes.send(process._replace(start_ticks=process.start_ticks - 1), signal.SIGKILL)
        processes.send(process, signal.SIGTERM)
        assert child.wait() == -signal.SIGTERM


def test_teardown_ends_everything_and_lets_nothing_start(node, server):
    pids = [server.process.pid]
    for attempt in ("a", "orphaned"):
        server.start(attempt, f"{DEAF_ESCAPEE}; echo $$; exec sleep 300")
        pids += [*server.pids(attempt, 2), node.supervisor(attempt)]
    server.run("done", ["true"])
    pids.append(node.supervisor("done"))
    server.process.send_signal(signal.SIGSTOP)
    os.kill(node.supervisor("orphaned"), signal.SIGKILL)
    end_everything(node.path)
    assert not any(map(alive, pids))
    assert "result" not in node.facts("a")
    refused = node.command("--serve")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "shut down" in refused.stderr
