"""Writes docs/reference/ from the code. A link in a description starts at docs/."""

from pathlib import Path

from docgen import api, cli, config, metrics
from docgen.markdown import page

FOLDER = Path(__file__).parents[1] / "docs/reference"
PAGES = {
    "config.md": config.keys,
    "drivers.md": config.driver_parameters,
    "cli.md": cli.commands,
    "api.md": api.routes,
    "metrics.md": metrics.families,
}


def render(name: str) -> str:
    return page(PAGES[name]())
