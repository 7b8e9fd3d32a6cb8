"""`catalog`. Its imports are slow, so they wait until `--help` is ruled out."""

import json
from pathlib import Path
from typing import Any

import click

from dispatcher.cli import describe, options
from dispatcher.cli.terminal import STDOUT, complain, tell, write
from dispatcher.model.errors import InvalidInput
from dispatcher.model.units import parse_size

COUNT = click.IntRange(min=0)


def _ram(text: str) -> int:
    if 0 < (size_bytes := parse_size(text)) < 2**20:
        raise ValueError(f"{text!r} is below 1MiB: give a unit, as in 8GiB")
    return size_bytes


@click.command()
@options.common_options
@click.option("--cloud", metavar="NAME", help="Only this cloud.")
@click.option(
    "--family",
    multiple=True,
    metavar="GLOB",
    help="Keep names that match in any case: whole, up to the first dot, or without Standard_. "
    "Such as m7i, 'c*.large' or 'D*s_v5'; commas list several.",
)
@click.option(
    "--arch",
    type=click.Choice(["amd64", "arm64"], case_sensitive=False),
    help="Keep one architecture; an image fits only one.",
)
@click.option("--min-vcpus", type=COUNT, metavar="N", help="At least so many vCPUs.")
@click.option("--max-vcpus", type=COUNT, metavar="N", help="At most so many vCPUs.")
@click.option("--min-ram", type=_ram, metavar="SIZE", help="At least so much RAM.")
@click.option("--max-ram", type=_ram, metavar="SIZE", help="At most so much RAM.")
@click.option("--min-gpus", type=COUNT, metavar="N", help="At least so many GPUs.")
@click.option("--max-gpus", type=COUNT, metavar="N", help="At most so many GPUs; may be 0.")
@click.option("--spot", is_flag=True, help="Add NAME.preemptible for each type, at its spot price.")
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write it here; never over the config.",
)
def catalog(
    config: Path | None,
    as_json: bool,
    cloud: str | None,
    family: tuple[str, ...],
    spot: bool,
    output: Path | None,
    **limits: Any,
) -> None:
    """Print what a cloud sells, with prices, as InstanceTypes for the config."""
    import asyncio

    from dispatcher.config.load import load_config
    from dispatcher.service import configure_logging
    from dispatcher.service.catalog import CatalogFilter, read_catalog

    configure_logging("warn", "plain")
    loaded = load_config(config)
    if output and config and output.exists() and output.samefile(config):
        raise InvalidInput(
            "--output: is the config, whose other keys would be lost; name another file"
        )
    wanted = CatalogFilter(
        [glob.strip() for globs in family for glob in globs.split(",")], **limits
    )
    found = asyncio.run(read_catalog(loaded, cloud, wanted, spot))
    text = (
        json.dumps({"InstanceTypes": found.types}, indent=2) + "\n" if as_json else found.as_yaml()
    )
    if output:
        output.write_text(text)
        tell(f"wrote {describe.count(len(found.types), 'instance type')} to {output}")
    else:
        write(STDOUT, text.encode())
    complain(*(f"warning: {warning}" for warning in found.warnings))
