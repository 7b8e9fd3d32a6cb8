import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest
from pydantic import Field

import docgen
from dispatcher.api.native import limits
from dispatcher.cli.commands.ls import ls
from dispatcher.config.load import load_config
from dispatcher.config.sections.users import UserSettings
from dispatcher.model.stats import Family
from dispatcher.worker.states import diagram
from docgen.markdown import Undescribed, anchor

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "bench/README.md", *sorted(DOCS.rglob("*.md"))]


@pytest.mark.parametrize("name", docgen.PAGES)
def test_the_reference_is_what_make_docs_writes(name):
    assert (docgen.FOLDER / name).read_text() == docgen.render(name), "run `make docs`"


def test_a_key_flag_route_or_metric_with_no_description_is_refused(monkeypatch):
    monkeypatch.setitem(UserSettings.model_fields, "hat", Field(default="", alias="Hat"))
    monkeypatch.setattr(ls, "params", [click.Option(["--hat"])])
    monkeypatch.setattr(limits.show, "summary", "")
    monkeypatch.setattr(limits, "families", lambda app: [Family("hats", "gauge", "", (), {})])
    for name, what in {
        "config.md": "Dispatch.Users.NAME.Hat",
        "cli.md": "ls --hat",
        "api.md": "GET /api/v1/limits",
        "metrics.md": "hats",
    }.items():
        with pytest.raises(Undescribed, match=f"{what} has no description"):
            docgen.render(name)


def test_the_first_example_of_a_config_gives_no_warning(tmp_path):
    example = (DOCS / "configuration.md").read_text().split("```")[1].removeprefix("yaml")
    (tmp_path / "c.yml").write_text(example)
    assert load_config(tmp_path / "c.yml").warnings == ()


@pytest.mark.parametrize("page", ["containers.md", "batches.md", "data.md"])
def test_the_first_example_prints_what_the_page_shows(page, tmp_path):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)
    first = dict(reversed(blocks))
    (tmp_path / "job.yaml").write_text(first["yaml"])
    (tmp_path / "samples.csv").write_text(first.get("csv", ""))
    lines = first["console"].splitlines()
    typed = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    done = subprocess.run(
        ["bash", "-ec", "\n".join(['crunch-dispatch() { "$PY" -m dispatcher "$@"; }', *typed])],
        cwd=tmp_path,
        env=os.environ | {"PY": sys.executable},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.stdout.splitlines() == [line for line in lines if not line.startswith("$ ")]


def test_the_state_diagram_is_drawn_from_the_table():
    assert f"```mermaid\n{diagram()}\n```" in (DOCS / "architecture.md").read_text()


def test_ci_runs_the_readmes_commands():
    commands = re.findall(r"^```sh\n(.*?)\n```", (ROOT / "README.md").read_text(), re.M | re.S)
    assert len(commands) == 2
    assert set(commands) <= set((ROOT / ".ci/run").read_text().splitlines())


def links(page):
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, heading


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def test_links_lead_to_a_file_and_a_heading():
    headings = {p: {*map(anchor, re.findall(r"^#+ (.*)", prose(p), re.M))} for p in PAGES}
    broken = [
        f"{page.relative_to(ROOT)}: {target.name}#{heading}"
        for page in PAGES
        for target, heading in links(page)
        if not target.exists() or (heading and heading not in headings.get(target, [heading]))
    ]
    assert broken == []


def test_the_index_has_every_page():
    listed = {target for target, _ in links(DOCS / "README.md")}
    assert set(PAGES) - listed == {ROOT / "README.md", DOCS / "README.md"}


def test_the_tour_names_code_that_exists_and_is_as_long_as_it_says():
    page, lines = (DOCS / "architecture.md").read_text(), set()
    assert "about 2,500 lines" in page
    for path, names in re.findall(r"^ +- \[`\S+`\]\((\S+\.py)\)(.*)", page, re.MULTILINE):
        text = (DOCS / path).read_text()
        spans = {
            node.name: range(node.lineno, node.end_lineno + 2)
            for node in ast.walk(ast.parse(text))
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        }
        named = [spans[name] for name in re.findall(r"`(\w+)`", names)]
        lines |= {(path, line) for span in named or [range(text.count("\n"))] for line in span}
    assert 2250 < len(lines) < 2750
