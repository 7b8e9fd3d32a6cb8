import os
import signal

import pytest

from test.support.polling import until

CPUS = sorted(os.sched_getaffinity(0))
STAY = "echo $$; exec sleep 600"
SIZE = {"centi_cpus": 100, "ram_bytes": 2**30}
WHOLE = [[0, 100]]

pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="it takes two cores")


def resize(server, name, **size):
    def verdict():
        reply = server.ask("resize", attempt="a", resize=name, size=SIZE | size)
        return reply["settled"] and reply

    return until(verdict)["refusal"]


def test_a_dead_supervisors_cores_are_released(node):
    server = node.serve()
    server.start("a", STAY)
    [pid] = server.pids("a", 1)
    assert not (node.path / "bindings").exists()
    server.start("b", STAY, cores=WHOLE)
    until(lambda: os.sched_getaffinity(pid) == set(CPUS[1:]))
    assert "another container has bound" in server.run("c", "true", cores=[[0, 1]])["message"]
    os.kill(node.supervisor("b"), signal.SIGKILL)
    assert server.result("b")["outcome"] == "lost"
    until(lambda: os.sched_getaffinity(pid) == set(CPUS))


def test_a_resize_that_comes_again_does_nothing(node):
    server = node.serve()
    server.start("a", STAY)
    [pid] = server.pids("a", 1)
    assert resize(server, "bind", cores=WHOLE) is None
    assert resize(server, "unbind") is None
    assert resize(server, "bind", cores=WHOLE) is None
    assert "fewer than its type's" in resize(server, "far", cores=[[len(CPUS), 100]])
    assert os.sched_getaffinity(pid) == set(CPUS)


def test_an_earlier_runners_attempt_is_neither_resized_nor_bound_over(node):
    server = node.serve()
    server.start("a", STAY)
    server.pids("a", 1)
    node.pidfile("a").write_text(node.pidfile("a").read_text().replace(',"sizable":true', ""))
    assert "an earlier release" in resize(server, "r")
    result = server.run("b", "true", cores=WHOLE)
    assert result["node_fault"] and "an earlier release" in result["message"]
