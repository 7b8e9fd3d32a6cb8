"""The commands, in the hands of a user who is not Trusted."""

import json
import os
import signal

import pytest

from test.scheduler.staging.conftest import Site
from test.support.daemon import cli
from test.support.polling import until

pytestmark = pytest.mark.real

TOKEN = "bob-" * 10


@pytest.fixture
def shared(engine, tmp_path):
    site = Site(tmp_path)
    body = json.loads(site.config.read_text())
    body["Containers"]["RuntimeEngine"] = engine.name
    body["Dispatch"] |= {
        "EngineEnvironment": engine.environment,
        "Users": {"ann": {"Token": "ann-" * 10}, "bob": {"Token": TOKEN}},
        "Mounts": [
            {"Source": str(site.data), "Target": f"/lab/{user}", "Users": [user]}
            for user in ("ann", "bob")
        ],
    }
    site.config.write_text(json.dumps(body))
    site.process.send_signal(signal.SIGHUP)
    until(lambda: "config reloaded" in (tmp_path / "log").read_text())
    yield site
    site.close()


@pytest.mark.parametrize("engine", ["podman"], indirect=True)
def test_run_carries_their_files_and_mounts_what_is_theirs(shared, images, tmp_path):
    url = (tmp_path / "state/url").read_text().strip()
    env = os.environ | {"CRUNCH_DISPATCH_URL": url, "CRUNCH_DISPATCH_TOKEN": TOKEN}
    (home := tmp_path / "home").mkdir()
    (home / "in").write_text("mounts: ")

    def bob(*args):
        return cli(*args, env=env, cwd=home, text=True)

    files = "--input", "in", "--output", "out"
    done = bob("run", "--image", images.user, *files, "--", "sh", "-c", "ls /lab | cat in - >out")
    assert done.returncode == 0, done.stderr
    assert (home / "out").read_text() == "mounts: bob\n"

    refused = bob("run", *files, "--", "true")
    assert refused.returncode and "bob is not Trusted" in refused.stderr
    assert all((area / "spare").exists() for area in tmp_path.glob("state/transfers/*-bob"))
    assert "only the admin may do this, and you are bob" in bob("instance", "list").stderr
    heading, row = shared.cli("ls", "--user", "bob", text=True).stdout.splitlines()
    assert (heading.split()[1], row.split()[1]) == ("USER", "bob")

    shared.submit("true", priority=0)
    assert not bob("submit", "--image", images.user, "--priority", "0", "--", "true").returncode
    assert [c["user"] for c in shared.json("cancel", "--all", "--user", "bob")["items"]] == ["bob"]
