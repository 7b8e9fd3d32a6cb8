import os
import signal

import psutil
import pytest

from crunch_run.state import spot
from test.crunch_run.client import alive
from test.support.metadata import VM_NAME, Metadata
from test.support.polling import until


@pytest.fixture
def metadata():
    service = Metadata()
    yield service
    service.close()


def spot_server(node, metadata, cloud="ec2"):
    node.path.mkdir(exist_ok=True)
    (node.path / "spot").write_text(f"{cloud} {metadata.url}\n")
    return node.serve()


def give_notice_unheard(node):
    with (node.path / "spot").open("a") as file:
        file.write("the notice\n")


def runner_pids(node):
    return {int(name.split(".")[0]) for name in os.listdir(node.path / "runners")}


@pytest.mark.parametrize("cloud", ["ec2", "azure"])
def test_a_notice_ends_what_runs_and_revokes_what_comes(node, metadata, cloud, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    metadata.schedule("Preempt", "a-neighbour")
    metadata.schedule("Freeze", VM_NAME)
    server = spot_server(node, metadata, cloud)
    server.run("before", "true")
    server.start("a", "trap 'echo saved; exit 0' TERM; echo $$; sleep 600 & wait")
    server.pids("a", 1)
    until(lambda: metadata.polls >= 2)
    assert server.ask("list")["preempted"] is None
    metadata.preempt()
    ended = server.result("a")
    assert ended["outcome"] == "preempted"
    assert server.log("a").endswith(b"saved\n")
    assert server.start("b", "true")["phase"] == "revoked"
    report = server.ask("list")
    assert report["preempted"] == ended["message"]
    assert "08:22:00" in report["preempted"]
    assert [status["result"]["outcome"] for status in report["attempts"]] == ["preempted", "exited"]


def test_the_notice_is_heard_with_no_server(node, metadata):
    server = spot_server(node, metadata)
    server.start("a", "sleep 600")
    server.close()
    metadata.preempt()
    assert until(lambda: node.facts("a").get("result"))["outcome"] == "preempted"


def test_a_command_that_ignores_term_is_killed_within_the_notice(node, metadata):
    # A cloud that the runner does not know has no grace, which keeps this quick.
    server = spot_server(node, metadata, "other")
    server.start("a", "trap '' TERM; echo $$; sleep 600", kill_grace_s=3600)
    server.pids("a", 1)
    give_notice_unheard(node)
    os.kill(node.supervisor("a"), signal.SIGCONT)
    ended = server.result("a")
    assert (ended["outcome"], ended["exit_code"]) == ("preempted", 137)
    assert spot.GRACE_S["ec2"] < 120 and spot.GRACE_S["azure"] < 30


@pytest.mark.parametrize("cut", [signal.SIGTERM, signal.SIGKILL])
def test_an_attempt_cut_off_after_a_notice_is_preempted(node, metadata, cut):
    server = spot_server(node, metadata)
    server.start("a", "echo $$; sleep 600")
    server.pids("a", 1)
    give_notice_unheard(node)
    os.kill(node.supervisor("a"), cut)
    assert server.result("a")["outcome"] == "preempted"


def test_an_attempt_of_an_earlier_boot_is_preempted_after_a_notice(node, metadata):
    node.pidfile("a").parent.mkdir(parents=True)
    node.pidfile("a").write_text('{"container": "c", "boot": "earlier"}\n')
    (node.path / "spot").write_text(f"ec2 {metadata.url}\nthe notice\n")
    assert node.serve().result("a")["outcome"] == "preempted"


def test_a_silent_metadata_service_holds_nothing_up(node, metadata):
    metadata.answering.clear()
    server = spot_server(node, metadata, "azure")
    assert server.run("a", "true")["outcome"] == "exited"


def test_servers_share_one_watcher_and_replace_a_dead_one(node, metadata):
    servers = {spot_server(node, metadata).process.pid, node.serve().process.pid}
    until(lambda: metadata.polls >= 2)
    (watcher,) = runner_pids(node) - servers
    os.kill(watcher, signal.SIGKILL)
    until(lambda: not alive(watcher))
    metadata.preempt()
    until(lambda: node.servers[0].ask("list")["preempted"])


def test_an_ordinary_node_watches_nothing_and_records_no_contact(node, server):
    report = server.ask("list", held=True)
    assert (report["preempted"], report["ram_bytes"]) == (None, psutil.virtual_memory().total)
    assert runner_pids(node) == {server.process.pid}
    assert not (node.path / "contact").exists()
