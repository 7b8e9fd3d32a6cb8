"""`fetch`."""

import os
import sys
from contextlib import closing
from pathlib import Path

import click

from dispatcher.cli import describe, exit_codes, options
from dispatcher.cli.following import failures
from dispatcher.cli.following.progress import showing_progress
from dispatcher.cli.terminal import complain, print_json, print_lines
from dispatcher.client.background import Background
from dispatcher.client.own_files.download import Downloader, whole_result
from dispatcher.client.own_files.drafts import remove_dead_drafts
from dispatcher.client.own_files.whereabouts import with_whereabouts
from dispatcher.client.replies import Json, is_final, succeeded
from dispatcher.client.watch import ContainerWatch
from dispatcher.model.errors import NotFound


@click.command()
@click.argument("submission")
@click.option("--wait", is_flag=True, help="Wait for the rest, and download each as it ends.")
@options.patience_option
@options.common_options
def fetch(submission: str, wait: bool, patience: float, config: Path | None, as_json: bool) -> None:
    """Download the outputs of a `run` that was detached or cut off.

    SUBMISSION is its id, or the uuid of any of its containers. Relative outputs go below the
    current folder. Exits with 1 if a container or a download has failed.
    """
    remove_dead_drafts()
    client = options.connect(config, patience)
    try:
        watch = ContainerWatch(client, whole_result(client, submission))
    except NotFound as error:
        raise NotFound(f"{error}. `ls --submissions` lists them.") from None
    with closing(Downloader(client, os.getcwd(), complain)) as downloader, showing_progress(watch):
        downloader.follow(watch, Background(watch.wait) if wait else Background())
    containers = with_whereabouts(client, watch.containers, downloader.downloaded_to)
    ended = list(filter(is_final, containers))
    if as_json:
        print_json({"items": containers})
    elif ended:
        summary = failures.summary(client, ended)
        again = [] if watch.unfinished else failures.how_to_rerun(ended, config)
        print_lines([*_where(ended), *summary, *again])
    if left := len(watch.unfinished):
        command = failures.command_line(config, "fetch", "--wait", submission)
        complain(f"{describe.count(left)} still unfinished; to wait for the rest: {command}")
    downloader.raise_problems()
    sys.exit(0 if all(map(succeeded, ended)) else exit_codes.FAILED)


def _where(containers: list[Json]) -> list[str]:
    """The summary names the outputs of those that failed."""
    stored = [output for c in containers if succeeded(c) for output in c["collected"]]
    lines = []
    for heading, places in (
        ("downloaded:", [o["downloaded_to"] for o in stored if "downloaded_to" in o]),
        (
            "stored by the server itself, and not downloaded:",
            [o["url"] for o in stored if not o.keys() & {"downloaded_to", "on_server"}],
        ),
    ):
        if places := list(dict.fromkeys(places)):
            lines += [heading, *(f"  {place}" for place in places[: failures.OUTPUTS_SHOWN])]
        if hidden := len(places[failures.OUTPUTS_SHOWN :]):
            lines.append(f"  and {hidden:,} more; --json lists them all, as `collected`")
    return lines
