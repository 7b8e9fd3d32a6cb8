"""`init`: a first config."""

import json
import os
import secrets
import shlex
from importlib.resources import files
from pathlib import Path
from string import Template

import click

from dispatcher.cli.terminal import print_json, print_lines
from dispatcher.config.paths import INIT_FILE
from dispatcher.model.errors import InvalidInput

CLOUDS = ("loopback", "static", "ec2", "azure", "openstack")
MARK = "# FILL IN: "


@click.command()
@click.argument("cloud", type=click.Choice(CLOUDS, case_sensitive=False))
@click.option(
    "-o",
    "--output",
    "--config",
    "path",
    type=click.Path(path_type=Path),
    default=INIT_FILE,
    show_default=True,
    metavar="FILE",
    help="Where to write it. The file must not exist.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def init(cloud: str, path: Path, as_json: bool) -> None:
    """Write a commented config for a cloud, with fresh tokens."""
    text = Template(_template("common")).substitute(
        token=secrets.token_hex(32),
        user_token=secrets.token_hex(32),
        state_dir=json.dumps(f"./{path.stem}-state", ensure_ascii=False),
    )
    text += _template(cloud)
    _create(path, text)
    gaps = [
        {"line": number, "what": line.partition(MARK)[2]}
        for number, line in enumerate(text.split("\n"), 1)
        if MARK in line
    ]
    option = shlex.join(["--config", str(path)])
    steps = [f"crunch-dispatch {step} {option}" for step in ("config check", "cloudtest", "serve")]
    if as_json:
        print_json({"path": str(path), "cloud": cloud, "fill_in": gaps, "next": steps})
        return
    lines = [f"Wrote {path}. Only you can read it, since it holds the admin's token."]
    if gaps:
        lines += ["", "Fill in:", *(f"  {path}:{gap['line']}: {gap['what']}" for gap in gaps)]
    cost = "" if cloud in ("loopback", "static") else " (cloudtest buys one VM for a few minutes)"
    print_lines([*lines, "", f"Then{cost}:", *(f"  {step}" for step in steps)])


def _template(name: str) -> str:
    return files("dispatcher.config").joinpath("templates", f"{name}.yml").read_text()


def _create(path: Path, text: str) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise InvalidInput(f"{path}: exists, and is kept. Name another with --output.") from None
    except OSError as error:
        raise InvalidInput(f"{path}: {error.strerror}. Name another with --output.") from None
    try:
        with open(descriptor, "w", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError:
        path.unlink()  # Or half a config would be in the way of the next try.
        raise
