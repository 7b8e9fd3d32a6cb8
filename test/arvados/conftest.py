import pytest

from test.arvados.world import ArvadosWorld


@pytest.fixture
def world():
    with ArvadosWorld() as world:
        yield world
        assert not world.api.mistakes
