"""No module imports itself by way of others, even inside a function or for its types alone."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest

PACKAGES = ["dispatcher", "crunch_run", "crunch_dispatch", "docgen", "bench"]


def with_parents(module):
    parts = module.split(".")
    return {".".join(parts[: n + 1]) for n in range(len(parts))}


def find_circle(*packages):
    """The modules of one circle, each importing the next, or an empty list."""
    graph = grimp.build_graph(*packages, cache_dir=None)
    imports = {}
    for module in graph.modules:
        named = graph.find_modules_directly_imported_by(module)
        # An import also runs the `__init__` of each package that it enters.
        entered = set().union(*map(with_parents, named)) - with_parents(module)
        imports[module] = named | entered
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def test_no_modules_import_each_other_in_a_circle():
    circle = find_circle(*PACKAGES)
    assert not circle, " imports ".join(circle)


@pytest.mark.parametrize(
    "closing",
    [
        "import sample.a",
        "from .. import a",
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from sample.a import A",
        "def later():\n    from sample import a",
    ],
)
@pytest.mark.parametrize("file", ["b.py", "__init__.py"])
def test_a_circle_is_found_however_it_is_written(closing, file, tmp_path, monkeypatch):
    root = tmp_path / "sample"
    (root / "inner").mkdir(parents=True)
    for name in ("__init__.py", "inner/__init__.py", "inner/b.py"):
        (root / name).touch()
    (root / "a.py").write_text("import sample.inner.b")
    monkeypatch.syspath_prepend(tmp_path)
    assert find_circle("sample") == []
    (root / "inner" / file).write_text(closing)
    assert "sample.a" in find_circle("sample")
