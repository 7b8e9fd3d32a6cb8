"""Polling a cloud's metadata service for a spot notice, in a detached process of its own."""

from __future__ import annotations

import json
import signal
import time
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

from crunch_run import processes
from crunch_run.signals import WAKE
from crunch_run.state import diagnostics, spot
from crunch_run.state.directory import Directory
from crunch_run.state.pidfile import read_facts, supervisor_in

POLL_INTERVAL_S = 1.0
TIMEOUT_S = 5.0
AZURE_FIRST_TIMEOUT_S = 130.0
"""The first request turns Scheduled Events on, which can take two minutes."""
REPLY_LIMIT = 1024 * 1024


def watch(directory: Directory) -> None:
    """Return once a notice is recorded, and every supervisor has been told to look."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    cloud, url = spot.source(directory)
    text = _await_notice(directory, _Ec2(url) if cloud == "ec2" else _Azure(url))
    spot.record(directory, text[:200])
    # A supervisor that this misses has yet to begin, and reads the notice when it does.
    for attempt in directory.attempt_ids():
        if supervisor := supervisor_in(read_facts(directory.attempt(attempt))):
            processes.send(supervisor, WAKE)


def _await_notice(directory: Directory, service: _Ec2 | _Azure) -> str:
    failing = False
    while True:
        try:
            if text := service.poll():
                return text
            failing = False
        except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
            if not failing:
                diagnostics.leave(directory, f"cannot ask for a spot notice: {error!r}")
            failing = True
        time.sleep(POLL_INTERVAL_S)


class _NotFound(HTTPException):
    pass


def _ask(method: str, url: str, headers: dict[str, str], timeout_s: float = TIMEOUT_S) -> str:
    # Unlike urllib, this uses no proxy and follows no redirect.
    parts = urlsplit(url)
    connection = HTTPConnection(parts.netloc, timeout=timeout_s)
    try:
        connection.request(method, url.partition(parts.netloc)[2], headers=headers)
        reply = connection.getresponse()
        if reply.status != 200:
            kind = _NotFound if reply.status == 404 else HTTPException
            raise kind(f"{parts.path} answered {reply.status}")
        return reply.read(REPLY_LIMIT).decode()
    finally:
        connection.close()


class _Ec2:
    def __init__(self, url: str) -> None:
        self._url = f"{url}/latest"

    def poll(self) -> str | None:
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
        headers = {"X-aws-ec2-metadata-token": _ask("PUT", f"{self._url}/api/token", lifetime)}
        try:
            plan = json.loads(_ask("GET", f"{self._url}/meta-data/spot/instance-action", headers))
        except _NotFound:
            return None
        return f"EC2 will {plan['action']} this spot instance at {plan['time']}"


class _Azure:
    def __init__(self, url: str) -> None:
        self._url = f"{url}/metadata"
        self._name = ""
        self._timeout_s = AZURE_FIRST_TIMEOUT_S

    def poll(self) -> str | None:
        if not self._name:
            self._name = self._get("instance/compute/name?api-version=2021-02-01&format=text")
        events = json.loads(self._get("scheduledevents?api-version=2020-07-01"))["Events"]
        self._timeout_s = TIMEOUT_S
        for event in events:
            # A VM also hears of its neighbours' events.
            ours = self._name.lower() in (str(name).lower() for name in event["Resources"])
            if ours and event["EventType"] == "Preempt":
                return f"Azure will evict this spot VM: {event.get('NotBefore') or 'now'}"
        return None

    def _get(self, path: str) -> str:
        return _ask("GET", f"{self._url}/{path}", {"Metadata": "true"}, self._timeout_s)
