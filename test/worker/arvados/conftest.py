from contextlib import closing

import pytest

from test.worker.arvados.support import Nodes


@pytest.fixture
async def nodes():
    with closing(Nodes()) as made:
        yield made
