import json
import signal

import pytest

from dispatcher.api.intake.requests import parse
from dispatcher.api.intake.specs import NewContainer
from dispatcher.cli.describe import container_page
from dispatcher.config.sections.dispatch import DispatchSettings
from dispatcher.config.validation import validate
from dispatcher.model.errors import InvalidInput
from test.crunch_run.engines.conftest import MIB
from test.service.conftest import configure, own_daemon  # noqa: F401
from test.support.polling import until


@pytest.mark.real
def test_ram_doubles_after_each_oom_until_it_is_enough(own_daemon, podman, images, tmp_path):  # noqa: F811
    (tmp_path / "reference").write_text("ACGT\n")
    configure(own_daemon)
    config = json.loads(own_daemon.config.read_text())
    config["Containers"]["RuntimeEngine"] = "podman"
    config["Dispatch"]["EngineEnvironment"] = podman.environment
    config["Dispatch"]["Mounts"] = [{"Source": str(tmp_path / "reference"), "Target": "/ref"}]
    own_daemon.config.write_text(json.dumps(config))
    own_daemon.stop(signal.SIGTERM)
    own_daemon.start()
    client = own_daemon.client
    script = (
        "grep ACGT /ref && [ $(ulimit -n) = 99 ] && dd if=/dev/zero of=/dev/null bs=300M count=1"
    )
    request = {"image": images.plain, "command": ["sh", "-c", script], "network": "none"}
    client.submit([{**request, "ram": "128MiB", "ram_max": "1GiB", "ulimits": {"nofile": 99}}])

    [container] = until(lambda: list(client.containers(state="Complete,Cancelled")))
    attempts = container["attempts"]
    endings = [(attempt["outcome"], attempt["ram"] // MIB) for attempt in attempts]
    assert endings == [("oom", 128), ("oom", 256), ("exited", 512)], container
    assert container["exit_code"] == 0
    assert 300 * MIB <= attempts[-1]["peak_ram"] < 350 * MIB
    assert attempts[-1]["cpu_seconds"] > 0
    page = "\n".join(container_page(container))
    assert attempts[-1]["image_digest"] in page
    assert f"{attempts[-1]['peak_ram'] / MIB:.0f}MiB" in page


@pytest.mark.parametrize(
    ("given", "pair"),
    [(64, (64, 64)), ("0:unlimited", (0, -1)), ({"soft": "1", "hard": -1}, (1, -1))],
)
def test_a_ulimit_is_a_soft_and_a_hard_limit(given, pair):
    spec = parse(NewContainer, {"command": ["true"], "ulimits": {"CORE": given}}).spec()
    assert spec.ulimits == {"core": pair}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"ulimits": {"locks": 1}}, "'locks' is not one of core"),
        ({"ulimits": {"core": "2:1"}}, "soft limit above"),
        ({"ulimits": {"core": True}}, "must be a whole number"),
        ({"ulimits": {"nofile": 3}}, "at least 32"),
        ({"network": "host"}, "network: must be default or none"),
    ],
)
def test_bad_confinement_is_refused(fields, words):
    with pytest.raises(InvalidInput, match=words):
        parse(NewContainer, {"command": ["true"], **fields})


@pytest.mark.parametrize(
    ("mounts", "words"),
    [
        (["data"], "must be an absolute path"),
        ([{"Source": "/a", "Target": "//x/../work/a"}], "/work/a is taken"),
        (["/a", {"Source": "/b", "Target": "/a/"}], "two mounts at /a"),
    ],
)
def test_bad_mounts_are_refused(mounts, words):
    with pytest.raises(InvalidInput, match=words):
        validate(DispatchSettings, {"Mounts": mounts}, "Dispatch")
