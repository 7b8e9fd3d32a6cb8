"""`status`."""

import shutil
import sys
import textwrap
from datetime import UTC, datetime
from pathlib import Path

import click

from dispatcher.cli import describe, exit_codes, options
from dispatcher.cli.terminal import print_json, print_lines, safe
from dispatcher.client.replies import Json
from dispatcher.model.units import format_size

GROUPS_SHOWN = 6
PROBLEMS_SHOWN = 5
NARROWEST = 40
ANSWER_WITHIN_S = 15
"""A frozen dispatcher still takes connections, and whoever asks is in a hurry."""


@click.command()
@options.common_options
def status(config: Path | None, as_json: bool) -> None:
    """Show what runs, what waits and why, the price, and what is wrong.

    Exits with 1 if a problem is an error, and with 0 if there are only warnings.
    """
    client = options.connect(config)
    client.read_timeout_s = ANSWER_WITHIN_S
    reply = client.call("GET", "/api/v1/status")
    if as_json:
        print_json(reply)
    else:
        print_lines(screen(reply, max(shutil.get_terminal_size((100, 24)).columns, NARROWEST)))
    if not reply["ok"]:
        sys.exit(exit_codes.FAILED)


def screen(reply: Json, width: int) -> list[str]:
    rows = [*_totals(reply), *_waiting(reply), ("", ""), *_problems(reply["problems"])]
    return [line for head, text in rows for line in _wrapped(head, text, width)]


def _totals(reply: Json) -> list[tuple[str, str]]:
    running = reply["running"]
    vcpus = f"{running['vcpus']:g} vCPU{'s' * (running['vcpus'] != 1)}"
    size = f", with {vcpus} and {format_size(running['ram'])}"
    rows = [("Running", describe.count(running["containers"]) + size * bool(running["containers"]))]
    if (states := reply["instances"]) is not None:
        counts = ", ".join(f"{number:,} {state}" for state, number in sorted(states.items()))
        rows.append(("Instances", counts or "none"))
    price = f"{reply['price_per_hour']:,.4f} an hour"
    if cap := reply["max_price_per_hour"]:
        price += f"; MaxPricePerHour is {cap:g}"
    if user := reply["user"]:
        price += f", for {user}'s containers"
    return [*rows, ("Price", price)]


def _waiting(reply: Json) -> list[tuple[str, str]]:
    left = reply["waiting_containers"]
    rows = [("Waiting", describe.count(left))]
    for group in reply["waiting"][:GROUPS_SHOWN]:
        left -= group["containers"]
        rows.append((f"{group['containers']:9,}", group["reason"] + _age(group["since"])))
    return [*rows, (f"{left:9,}", "for other reasons, which --json lists")] if left else rows


def _age(since: str | None) -> str:
    if since is None:
        return ""
    age_s = (datetime.now(UTC) - datetime.fromisoformat(since)).total_seconds()
    return f" (the oldest: {describe.elapsed(age_s)})"


def _problems(problems: list[Json]) -> list[tuple[str, str]]:
    rows = []
    for problem in problems[:PROBLEMS_SHOWN]:
        where = f" in cloud {problem['cloud']}" if problem["cloud"] else ""
        rows.append((problem["severity"].upper(), f"{problem['kind']}{where}: {problem['cause']}"))
        rows.append(("  to fix", problem["remedy"]))
    if rest := problems[PROBLEMS_SHOWN:]:
        kinds = ", ".join(dict.fromkeys(problem["kind"] for problem in rest))
        rows.append(("More", f"{len(rest)}, which --json lists: {kinds}"))
    return rows or [("Problems", "none")]


def _wrapped(head: str, text: str, width: int) -> list[str]:
    """Words stay whole: people copy ids from them."""
    lead = f"{head:9}  "
    lines = textwrap.wrap(
        safe(text),
        width,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines or [""]
