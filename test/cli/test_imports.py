"""Start-up time is mostly imports, so these guard it without a clock."""

import subprocess
import sys

import pytest

SERVER_LIBRARIES = {"aiohttp", "asyncio", "asyncssh", "pydantic", "sqlalchemy", "structlog"}


def packages_after(script):
    report = "import sys; print(*sys.modules)"
    names = subprocess.check_output([sys.executable, "-c", f"{script}\n{report}"], text=True)
    return {name.partition(".")[0] for name in names.split()}


@pytest.mark.parametrize("module", ["containers", "ls", "run"])
def test_a_client_loads_no_library_of_the_servers(module):
    loaded = packages_after(f"import dispatcher.cli.main, dispatcher.cli.commands.{module}")
    assert "click" in loaded
    assert not loaded & (SERVER_LIBRARIES | {"rich"})


def test_ls_loads_nothing_that_only_other_commands_need():
    loaded = packages_after("import dispatcher.cli.main, dispatcher.cli.commands.ls")
    assert not loaded & {"concurrent", "csv", "hmac", "logging"}


def test_the_python_client_loads_no_library():
    assert not packages_after("import crunch_dispatch") & (SERVER_LIBRARIES | {"click", "yaml"})


def test_a_local_dispatcher_loads_only_what_it_uses():
    loaded = packages_after(
        "import gc, os\n"
        "path = os.environ['PATH']\n"
        "import dispatcher.cli.local_service\n"
        "from dispatcher.queue.sql.sqlite import SqliteSession\n"
        "SqliteSession(None).close()\n"
        "assert gc.isenabled() and os.environ['PATH'] == path"
    )
    assert loaded >= SERVER_LIBRARIES
    assert not loaded & {"alembic", "boto3", "psycopg", "pygments", "rich"}
