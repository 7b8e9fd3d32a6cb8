"""Real processes under `kill -9`. CHAOS_SCALE=0.1 is a tenth of it; CHAOS_SEED picks the kills."""

import fcntl
import json
import math
import os
import random
import secrets
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import psutil
import pytest

from dispatcher.client.api import ApiClient
from dispatcher.client.discovery import locator
from test.chaos.havoc import START_UP_SHARE, Havoc
from test.support.polling import until

SCALE = float(os.environ.get("CHAOS_SCALE", 1))
SEED = int(os.environ.get("CHAOS_SEED", 1))
CONTAINERS, KILLS = round(2000 * SCALE), round(30 * SCALE)
BATCH = 5
TOKEN = secrets.token_hex(16)

# `sleep` inherits the lock, so whatever is left of an attempt still holds it.
SCRIPT = """
exec 9>>"$0"
flock -n 9 || echo overlap >&9
echo start >&9; sleep "$1"; echo end >&9
echo "$0"
"""
SLEEPS_S = [0, 0, 0, 0.05, 0.2, 0.5, 3]


def write_config(folder):
    cloud = {"MaxInstances": 3, "TimeoutIdle": "2s", "SyncInterval": "1s", "ProbeInterval": "1s"}
    body = {
        "ManagementToken": TOKEN,
        "Dispatch": {"Listen": "127.0.0.1:0", "StateDir": "state", "KillGrace": "1s"},
        "Containers": {"RuntimeEngine": "process", "MaxDispatchAttempts": 50, "CloudVMs": cloud},
        "InstanceTypes": {"small": {"VCPUs": 16, "RAM": "64GiB", "Price": 0.08}},
    }
    (folder / "config.json").write_text(json.dumps(body))
    return folder / "config.json"


class Submitter:
    """Repeats a request until it is answered, and throws some answers away as if they were lost."""

    def __init__(self, state):
        self.tally = Counter()
        self.given_up = threading.Event()
        self._url = state / "url"
        self._opener = build_opener(ProxyHandler({}))

    def submit(self, batch, delay_s, copies):
        time.sleep(delay_s)
        answers = [self._until_answered(batch) for _ in range(copies)]
        assert all(answer == answers[0] for answer in answers), "one key, two sets of uuids"
        self.tally["repeated after an answer"] += copies - 1
        return answers[0]

    def _until_answered(self, batch):
        headers = {"Authorization": f"Bearer {TOKEN}", "Idempotency-Key": batch[0]["name"]}
        while not self.given_up.wait(0.01):
            try:
                url = self._url.read_text().strip().rstrip("/") + "/api/v1/containers"
                request = Request(url, json.dumps(batch).encode(), headers)
                with self._opener.open(request, timeout=60) as reply:
                    return {item["name"]: item["uuid"] for item in json.load(reply)["items"]}
            except HTTPError as error:
                assert error.code == 503, error.read()
            except FileNotFoundError:
                pass
            except Exception:
                self.tally["repeated after no answer"] += 1
        return {}


def run_under_fire(havoc, submitter, jobs, rng):
    """Work arrives in every life, so that no kill finds the dispatcher idle."""
    batches = [jobs[at : at + BATCH] for at in range(0, len(jobs), BATCH)]
    share = math.ceil(len(batches) / (KILLS - round(KILLS * START_UP_SHARE)))
    answers = []
    with ThreadPoolExecutor(8) as clients:
        try:
            for _ in havoc.lives(KILLS):
                for batch in batches[len(answers) :][:share]:
                    plan = rng.uniform(0, 0.5), rng.choice([1, 1, 2])
                    answers.append(clients.submit(submitter.submit, batch, *plan))
            return {name: uuid for answer in answers for name, uuid in answer.result(120).items()}
        finally:
            submitter.given_up.set()


def check_runs(container, path):
    lines, outcomes = path.read_text().split(), [a["outcome"] for a in container["attempts"]]
    story = f"{container['name']}: wrote {lines}, attempts {outcomes}"
    assert "overlap" not in lines, story
    assert (container["state"], container["exit_code"]) == ("Complete", 0), story
    assert lines[-2:] == ["start", "end"], story
    assert lines.count("start") <= len(outcomes), f"it ran unrecorded: {story}"
    # A supervisor that is killed as it is handed the attempt makes it `start_failed`.
    assert set(outcomes[:-1]) <= {"lost", "start_failed"}, story
    with path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def processes_naming(folder):
    commands = (" ".join(p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"]))
    return [command for command in commands if f"{folder}/" in command]


@pytest.mark.real
@pytest.mark.timeout(900)
def test_no_container_is_lost_doubled_or_overlapped_under_kill_9(tmp_path):
    rng, runs = random.Random(SEED), tmp_path / "runs"
    runs.mkdir()
    jobs = [
        {"name": str(n), "command": ["sh", "-c", SCRIPT, f"{runs}/{n}", str(rng.choice(SLEEPS_S))]}
        for n in range(CONTAINERS)
    ]
    havoc = Havoc(write_config(tmp_path), SEED)
    submitter, client = Submitter(havoc.state), ApiClient(locator(havoc.config))
    try:
        acknowledged = run_under_fire(havoc, submitter, jobs, rng)
        until(lambda: not client.page(state="Queued,Locked,Running", limit=1)["total"], 300)
        stored = list(client.containers())
        assert len(acknowledged) == CONTAINERS
        assert sorted((c["name"], c["uuid"]) for c in stored) == sorted(acknowledged.items())
        for container in stored:
            check_runs(container, runs / container["name"])
            stdout = b"".join(client.log(container["uuid"], "stdout", len(container["attempts"])))
            assert stdout.decode() == f"{runs / container['name']}\n"
        until(lambda: not client.instances())
        havoc.process.terminate()
        assert havoc.process.wait(60) == 0
        until(lambda: not processes_naming(tmp_path), 10)
    finally:
        havoc.clean_up()

    lost = sum(len(container["attempts"]) - 1 for container in stored)
    print(f"seed {SEED}: kills {dict(havoc.landed)}, {dict(submitter.tally)}, lost attempts {lost}")
    assert "Traceback" not in havoc.log.read_text()
    # Only a supervisor's death may cost an attempt, or a server's as it hands one over.
    assert lost <= havoc.landed["supervisor"] + havoc.landed["server"] + KILLS
    assert havoc.landed["dispatcher"] == KILLS
    assert all(havoc.landed[kind] >= KILLS // 10 for kind in ("start-up", "supervisor", "server"))
    assert lost >= KILLS // 10
