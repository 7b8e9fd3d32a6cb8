"""`rerun`, and what `cancel` does with whole submissions."""

import sys
from contextlib import suppress
from pathlib import Path

import click

from dispatcher.cli import describe, options
from dispatcher.cli.following import failures
from dispatcher.cli.following.waiting import wait_and_report
from dispatcher.cli.submitting.jobs import with_option_names
from dispatcher.cli.terminal import print_json, print_lines, tell
from dispatcher.client.api import ApiClient
from dispatcher.client.replies import Json
from dispatcher.model.errors import DispatchError, InvalidInput, NotFound

MISFITS_SHOWN = 5


@click.command()
@click.argument("submission")
@click.option("--wait", is_flag=True, help="Wait for them, and exit with 0 if all succeed.")
@options.resource_options
@click.option("--timeout", metavar="DURATION", help="End each command after this long.")
@options.limit_options
@options.patience_option
@options.common_options
def rerun(
    submission: str,
    wait: bool,
    patience: float,
    config: Path | None,
    as_json: bool,
    **fields: str | None,
) -> None:
    """Run again what did not succeed in a submission.

    That makes a new submission. Resources and --timeout apply to the containers that failed by
    themselves, and not to those that they took down.
    """
    client = options.connect(config, patience)
    try:
        copies = client.rerun(submission, fields)
    except InvalidInput as error:
        raise InvalidInput(*map(with_option_names, error.problems)) from None
    except NotFound as error:
        raise NotFound(f"{error}. `ls --submissions` lists them.") from None
    if not copies:
        tell("all of its containers succeeded, so there is nothing to run again")
    elif wait:
        tell(f"submission {copies[0]['submission']}: {describe.count(len(copies))}")
        sys.exit(wait_and_report(client, copies, None, config, as_json))
    announce(client, copies, config, as_json)


def announce(client: ApiClient, containers: list[Json], config: Path | None, as_json: bool) -> None:
    """Stdout has only the uuids, for scripts."""
    if as_json:
        print_json({"items": containers})
    elif containers:
        print_lines(container["uuid"] for container in containers)
        hint = failures.how_to_follow(containers, config)
        tell(f"submitted {describe.count(len(containers))}; {hint}")
    if containers:
        tell_misfits(client, containers[0]["submission"])


def tell_misfits(client: ApiClient, submission: str) -> None:
    """They end just after the reply. The work is stored, so a failure to ask is no failure."""
    with suppress(DispatchError):
        ended = client.page(submission=submission, state="Cancelled")["items"]
        misfits = [c for c in ended if c["outcome"] == "unsatisfiable"]
        for container in misfits[:MISFITS_SHOWN]:
            tell(f"{describe.label(container)} will not run: {describe.ending(container)}")
        if len(misfits) > MISFITS_SHOWN:
            tell("more of them fit no type; `ls` lists them")


def cancel_submission(client: ApiClient, submission: str, as_json: bool) -> None:
    now = client.cancel_submission(submission)
    if as_json:
        print_json({"items": list(client.containers(submission=submission))})
        return
    words = {"running": "being stopped"}
    kinds = [kind for kind in ("cancelled", "running", "succeeded", "failed") if now[kind]]
    counts = ", ".join(f"{now[kind]:,} {words.get(kind, kind)}" for kind in kinds)
    print_lines([f"{submission}: {counts}"])
