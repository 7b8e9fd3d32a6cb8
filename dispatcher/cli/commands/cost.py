"""`cost`."""

import os
from contextlib import suppress
from pathlib import Path

import click

from dispatcher.cli import cost_report, options
from dispatcher.cli.terminal import STDOUT, complain, print_json, print_lines, write
from dispatcher.model.errors import NotFound


@click.command()
@click.option(
    "--by",
    default="name",
    show_default=True,
    metavar="WHAT",
    help="container, name, label:KEY, user, day or submission.",
)
@click.option("--since", metavar="TIME", help="Such as 2026-03-01 (UTC), or 7d for that long ago.")
@click.option("--until", metavar="TIME", help="Up to, and without, this moment.")
@click.option("--user", metavar="NAME", help="Only this user's containers, for the admin.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, whose costs add up to the bill.")
@options.common_options
def cost(
    by: str,
    since: str | None,
    until: str | None,
    user: str | None,
    as_csv: bool,
    config: Path | None,
    as_json: bool,
) -> None:
    """Show where the VMs' bill went, and which requests are too large."""
    if as_csv and as_json:
        raise click.UsageError("give --csv or --json, not both")
    query = {"by": by, "since": since, "until": until, "user": user}
    api = options.connect(config)
    report = api.call("GET", "/api/v1/cost", query)
    if gaps_end := report["deleted_until"]:
        complain(f"warning: history up to {gaps_end} has been deleted, so the bill may lack VMs")
    if as_json:
        print_json(report)
    elif as_csv:
        write(STDOUT, cost_report.as_csv(report, os.isatty(STDOUT)).encode())
    else:
        print_lines(cost_report.as_lines(report))
        # A dispatcher of an earlier release has no limits.
        with suppress(NotFound):
            print_lines(cost_report.limit_lines(api.call("GET", "/api/v1/limits"), user))
