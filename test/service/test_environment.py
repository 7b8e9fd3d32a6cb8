import os
import signal

from dispatcher.client.replies import is_final
from test.support.polling import until


def test_a_process_gets_nothing_of_the_dispatchers_environment(own_daemon, monkeypatch):
    own_daemon.stop(signal.SIGTERM)
    for name in ("DOCKER_HOST", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS", "DB_PASSWORD"):
        monkeypatch.setenv(name, "/dispatchers-own")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/dispatchers-own")
    own_daemon.start()
    client = own_daemon.client
    uuid = client.submit({"command": ["env"]})[0]["uuid"]
    until(lambda: is_final(client.get(uuid)))
    printed = b"".join(client.log(uuid, "stdout", attempt=1)).decode()
    names = {line.partition("=")[0] for line in printed.splitlines()}
    assert {name for name in names if not name.startswith("CRUNCH_")} == {"HOME", "PATH", "TMPDIR"}
    assert "dispatchers-own" not in printed
