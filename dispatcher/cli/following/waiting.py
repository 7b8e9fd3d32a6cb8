"""Waits for containers, and says how they ended."""

from collections.abc import Sequence
from pathlib import Path

from dispatcher.cli import describe, exit_codes
from dispatcher.cli.following import failures
from dispatcher.cli.following.progress import showing_progress
from dispatcher.cli.selection import UNFINISHED
from dispatcher.cli.terminal import complain, print_json, print_lines
from dispatcher.client.api import ApiClient
from dispatcher.client.background import Background
from dispatcher.client.own_files.whereabouts import with_whereabouts
from dispatcher.client.replies import Json, is_final, succeeded
from dispatcher.client.watch import ContainerWatch

RECENT_SUBMISSIONS = 100


def wait_and_report(
    client: ApiClient,
    containers: Sequence[Json],
    timeout_s: float | None,
    config: Path | None,
    as_json: bool,
) -> int:
    """Return the exit code."""
    watch = ContainerWatch(client, containers)
    with showing_progress(watch):
        Background(watch.wait).join(timeout_s)
    latest = with_whereabouts(client, watch.containers)
    ended = list(filter(is_final, latest))
    all_well = all(map(succeeded, ended))
    if as_json:
        print_json({"items": latest})
    if left := len(latest) - len(ended):
        if not as_json and not all_well:
            print_lines(failures.summary(client, ended))
        complain(
            f"timed out with {describe.count(left)} unfinished; nothing was cancelled, "
            "so you can wait again"
        )
        return exit_codes.TIMED_OUT
    if not as_json:
        lines = failures.summary(client, ended) if ended else ["there is nothing to wait for"]
        print_lines(
            lines + failures.how_to_fetch(ended, config) + failures.how_to_rerun(ended, config)
        )
    return 0 if all_well else exit_codes.FAILED


def current_work(client: ApiClient) -> list[Json]:
    """The whole of every unfinished submission and of the newest, so no early failure hides."""
    ids = dict.fromkeys(c["submission"] for c in client.containers(state=UNFINISHED))
    recent = client.submission_page(limit=RECENT_SUBMISSIONS)["items"]
    ids |= dict.fromkeys(submission["id"] for submission in recent[:1])
    if earlier := [s for s in recent if s["failed"] and not s["rerun_as"] and s["id"] not in ids]:
        complain(
            f"not counting {describe.count(len(earlier), 'earlier submission')} with failures; "
            "see `crunch-dispatch ls --submissions`"
        )
    return [container for id_ in ids for container in client.containers(submission=id_)]
