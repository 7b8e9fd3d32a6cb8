"""Only a worker changes its own fields, and so with a run and a fleet."""

import ast
import re
from pathlib import Path

import pytest

import dispatcher

SOURCE = Path(dispatcher.__file__).parent
MUTATORS = {"add", "append", "clear", "discard", "pop", "remove", "setdefault", "update"}


def fields_of(module, name):
    tree = ast.parse((SOURCE / "worker" / module).read_text())
    [found] = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name]
    return {node.attr for node in written(found) if ast.unparse(node.value) == "self"}


def written(tree):
    """Each `x.field` that is assigned, deleted, or changed in place."""
    for node in ast.walk(tree):
        stored = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        if isinstance(node, ast.Attribute) and stored:
            yield node
        elif (isinstance(node, ast.Subscript) and stored) or (
            isinstance(node, ast.Attribute) and node.attr in MUTATORS
        ):
            yield from [node.value] if isinstance(node.value, ast.Attribute) else []


@pytest.fixture(scope="module")
def writes():
    # The simulation has runs and fleets of its own, which are the cloud's and not ours.
    paths = [path for path in SOURCE.rglob("*.py") if path.parent.name != "simulation"]
    return [(path, node) for path in paths for node in written(ast.parse(path.read_text()))]


@pytest.mark.parametrize(
    ("module", "name", "called"),
    [
        ("worker.py", "Worker", r"worker|w|other|trial"),
        ("run.py", "Run", r"run|r|other"),
        ("fleet.py", "Fleet", r"fleet|f"),
    ],
)
def test_no_other_code_changes_its_fields(writes, module, name, called):
    """Objects are known by what the code calls them, as in `run.worker.problem = ...`."""
    fields = fields_of(module, name)
    assert len(fields) > 5
    assert not [
        f"{path}:{node.lineno}: {ast.unparse(node)}"
        for path, node in writes
        if node.attr in fields
        and re.search(rf"(^|[._])({called})(s\[.*\])?$", ast.unparse(node.value))
    ]
