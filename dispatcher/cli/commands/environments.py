"""`environments`."""

from pathlib import Path

import click

from dispatcher.cli import options
from dispatcher.cli.terminal import print_json, print_lines, table
from dispatcher.model.units import format_size

HEADINGS = ("NAME", "VCPUS", "RAM", "NETWORK", "WARM", "IMAGE", "STATUS")


@click.command()
@options.common_options
def environments(config: Path | None, as_json: bool) -> None:
    """List the environments, and how warm each is."""
    reply = options.connect(config).call("GET", "/api/v1/environments")
    if as_json:
        print_json(reply)
        return
    rows = [
        (
            item["name"],
            item["vcpus"],
            format_size(item["ram"]),
            item["network"],
            f"{item['ready']}/{item['warm']}",
            item["pinned_image"] or item["image"],
            item["shortfall"] or ("ready" if item["warm"] else "not kept warm"),
        )
        for item in reply["items"]
    ]
    print_lines(table([HEADINGS, *rows]) if rows else ["no environments"])
