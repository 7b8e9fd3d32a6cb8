"""Drives the real commands against a cloud that the caller provides.

`config_body` needs only the cloud and its types. `env` is added to our own environment.
"""

import json
import os
import subprocess
import tempfile
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from dispatcher.client.api import ApiClient
from dispatcher.client.discovery import locator
from dispatcher.client.replies import is_final
from test.drivers.forked import finish, fork
from test.support.polling import until

TOKEN = "0123456789abcdef0123456789abcdef"
SMALL = {"vcpus": 1, "ram": "64MiB"}


def write_config(config_body, folder):
    """An idle instance goes at once, unless the body says otherwise."""
    body = {"ManagementToken": TOKEN, **json.loads(json.dumps(config_body, default=os.fspath))}
    body["Dispatch"] = {"Listen": "127.0.0.1:0", "StateDir": "state", **body.get("Dispatch", {})}
    clouds = [
        body.get("Containers", {}).get("CloudVMs"),
        *body["Dispatch"].get("Clouds", {}).values(),
    ]
    for cloud in filter(None, clouds):
        for key in ("TimeoutIdle", "SyncInterval", "TimeoutShutdown"):
            cloud.setdefault(key, "1s" if key == "SyncInterval" else "0.3s")
    path = Path(folder) / "config.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(body))
    return path


def command(name, config_body, folder, env, *args):
    return run(name, "--config", write_config(config_body, folder), *args, env=env)


def run(*args, env=None):
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        code = finish(fork(args, env or {}, stdout.name, stderr.name), 150)
        return subprocess.CompletedProcess(args, code, stdout.read(), stderr.read())


def cloudtest(config_body, folder, env, *args):
    """Steps, errors and advice are on stdout, as text."""
    return command("cloudtest", config_body, folder, env, *args)


@contextmanager
def serving(config_body, folder, env):
    config = write_config(config_body, folder)
    url, log = Path(folder) / "state" / "url", Path(folder) / "serve.log"
    log.touch()
    process = fork(["serve", "--config", config], env, log, log)
    try:
        until(lambda: url.exists() or not process.is_alive())
        assert process.is_alive(), "serve did not start"
        yield ApiClient(locator(config))
    except BaseException as error:
        error.add_note(f"The log of serve:\n{log.read_text()[-6000:]}")
        raise
    finally:
        process.terminate()
        finish(process, 30)


def run_one_container(config_body, folder, env):
    """Returns the finished container, once the pool is empty again."""
    with serving(config_body, folder, env) as client:
        [submitted] = client.submit({"command": ["sh", "-c", "echo $((6 * 7))"], **SMALL})
        uuid = submitted["uuid"]
        try:
            until(lambda: is_final(client.get(uuid)), within_s=90)
        except AssertionError:
            raise AssertionError(f"never ended: {client.get(uuid)}\n{client.instances()}") from None
        container = client.get(uuid)
        assert (container["outcome"], container["exit_code"]) == ("exited", 0), container
        assert b"".join(client.log(uuid, "stdout", len(container["attempts"]))) == b"42\n"
        until(lambda: not client.instances())
        return container


def health_and_status(config_body, folder, env):
    """Waits until health has an error, and the container's status tells of the same cause."""
    with serving(config_body, folder, env) as client:
        [submitted] = client.submit({"command": ["true"], **SMALL})
        url = (Path(folder) / "state" / "url").read_text().strip()
        seen = ["", ""]

        def agree():
            seen[:] = _health_error(url), client.get(submitted["uuid"])["scheduling_status"] or ""
            health, status = seen
            return any(health[at : at + 30] in status for at in range(len(health) - 29))

        try:
            until(agree)
        except AssertionError:
            raise AssertionError(f"health and status never gave one cause: {seen}") from None
        client.cancel(submitted["uuid"])
        return tuple(seen)


def _health_error(url):
    request = urllib.request.Request(
        f"{url}/_health/ping", headers={"Authorization": f"Bearer {TOKEN}"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply).get("error", "")
