from pathlib import Path

import pytest

from dispatcher.config import schema
from dispatcher.config.fields import Section
from dispatcher.config.load import load_config
from dispatcher.config.sections import cloud, containers, dispatch, instance_types, server

MANUAL = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()

# The other sections have pages of their own.
MODULES = {part.__name__ for part in (schema, cloud, containers, dispatch, instance_types, server)}
SECTIONS = [kind for kind in Section.__subclasses__() if kind.__module__ in MODULES]


@pytest.mark.parametrize("section", SECTIONS)
def test_every_key_is_described_and_in_the_manual(section):
    for field in section.model_fields.values():
        assert field.description
        assert f"`{field.alias}`" in MANUAL or f"{field.alias}\n" in MANUAL


def test_the_example_in_the_manual_loads(tmp_path):
    (tmp_path / "c.yml").write_text(MANUAL.split("```")[1].removeprefix("yaml"))
    assert load_config(tmp_path / "c.yml").warnings == ()
