"""`network: isolated` on docker and podman: a bridge for one container, and its published ports."""

from __future__ import annotations

import ipaddress
import random
import re
import shutil

from crunch_run.engines.client import Client
from crunch_run.engines.protocol import StartFailed
from crunch_run.protocol import Json

# Set aside by RFC 2544, so no cloud's network has it. Docker's own pools hold only 30 bridges.
POOL = ipaddress.IPv4Network("198.18.0.0/16")
PREFIX = 29
TRIES = 8

_TAKEN = re.compile(r"overlap|already (being )?used", re.IGNORECASE)


def create(client: Client, name: str) -> str:
    """Return its subnet."""
    # Docker keeps its bridges apart unasked.
    options = ["--opt=isolate=true", "--disable-dns"] if client.name == "podman" else []
    for _ in range(TRIES):
        offset = random.SystemRandom().randrange(0, POOL.num_addresses, 2 ** (32 - PREFIX))
        subnet = f"{POOL[offset]}/{PREFIX}"
        answer = client.ask(
            "network", "create", "--driver=bridge", f"--subnet={subnet}", *options, name
        )
        if not answer.code:
            return subnet
        if not _TAKEN.search(answer.complaint):
            break
    raise StartFailed(f"{client.name} cannot make an isolated network: {answer.complaint}")


def fence(client: Client, subnet: str) -> None:
    """Root's podman lets containers of its default network reach every port of other bridges."""
    if complaint := _change_fence(client, "--append", subnet):
        raise StartFailed(f"podman needs iptables for an isolated network: {complaint}")


def remove(client: Client, name: str, fenced: str | None) -> None:
    """An empty bridge that stays behind harms no other container, so this raises nothing."""
    client.ask("network", "rm", name)
    if fenced:
        _change_fence(client, "--delete", fenced)


def published(bindings: Json) -> list[Json]:
    return [
        {"port": port, "address": bound[0]["HostIp"], "node_port": int(bound[0]["HostPort"])}
        for port, bound in bindings.items()
        if bound
    ]


def _change_fence(client: Client, verb: str, subnet: str) -> str:
    program = shutil.which("iptables", path=client.env["PATH"])
    if program is None:
        return "it is not installed"
    # The mangle table comes before the rules by which the engine accepts packets.
    rule = ["--wait", "-t", "mangle", verb, "FORWARD", "-d", subnet, "-m", "conntrack"]
    rule += ["!", "--ctstate", "DNAT,ESTABLISHED,RELATED", "-j", "DROP"]
    answer = client._replace(name="iptables", program=program).ask(*rule)
    return answer.complaint if answer.code else ""
