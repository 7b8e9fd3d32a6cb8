"""Real processes: the dispatcher dies, and the next one carries on."""

import signal

import pytest

from test.service.conftest import configure
from test.support.daemon import gate
from test.support.polling import until


def count(client, state):
    return client.page(state=state, limit=1)["total"]


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_fifty_running_containers_finish_once_after_a_restart(own_daemon, tmp_path, ending):
    daemon = own_daemon
    daemon.stop(signal.SIGTERM)
    configure(daemon, MaxInstances=4, TimeoutIdle="200ms")
    daemon.start()
    starts, ends = tmp_path / "starts", tmp_path / "ends"
    gates = [tmp_path / "while-down", tmp_path / "after-restart"]

    def job(n):
        wait = gate(gates[n % 2]).replace("0.05", "0.5")
        script = f"echo {n} >> {starts}; echo before {n}; {wait}; echo after {n}; echo e{n} >&2"
        script += f"; echo {n} >> {ends}; exit {n}"
        return {"command": ["sh", "-c", script], "vcpus": 0.5, "ram": "64MiB"}

    client = daemon.client
    uuids = [container["uuid"] for container in client.submit([job(n) for n in range(50)])]
    until(lambda: count(client, "Running") == 50)
    held = client.instances()[0]["id"]
    client.steer_instance(held, "hold")

    daemon.stop(ending)
    assert daemon.process.returncode == (0 if ending == signal.SIGTERM else -signal.SIGKILL)
    gates[0].touch()
    until(lambda: ends.exists() and len(ends.read_text().split()) == 25)
    daemon.start()
    client = daemon.client
    until(lambda: count(client, "Complete") == 25)
    assert count(client, "Running") == 25
    gates[1].touch()
    until(lambda: count(client, "Complete") == 50)

    assert sorted(map(int, starts.read_text().split())) == list(range(50))
    for n, uuid in enumerate(uuids):
        container = client.get(uuid)
        assert (container["exit_code"], len(container["attempts"])) == (n, 1)
        assert b"".join(client.log(uuid, "stdout", 1)) == f"before {n}\nafter {n}\n".encode()
        assert b"".join(client.log(uuid, "stderr", 1)) == f"e{n}\n".encode()
    until(lambda: [(i["id"], i["state"]) for i in client.instances()] == [(held, "hold")])
