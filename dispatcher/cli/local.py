"""The dispatcher that `run --local` brings along, seen from the command.

It is a child in a session of its own, and lives until its stdin ends. So Ctrl-C does not reach
it, and it cleans up however the command ends, SIGKILL included.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dispatcher.cli.signals import first_signal_deferred
from dispatcher.cli.terminal import complain
from dispatcher.client.api import ApiClient
from dispatcher.client.transport import ServerAddress
from dispatcher.model.errors import DispatchError, InvalidInput


@contextmanager
def local_dispatcher(config: Path | None) -> Iterator[ApiClient]:
    # -P keeps a folder named `dispatcher` in the user's directory from being imported.
    argv = [sys.executable, "-P", "-m", "dispatcher.cli.local_service"]
    child = subprocess.Popen(
        [*argv, str(config)] if config else argv,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert child.stdout
    try:
        greeting = json.loads(child.stdout.readline() or "{}")
        if "url" not in greeting:
            kind = InvalidInput if greeting.get("bad_input") else DispatchError
            raise kind(*greeting.get("errors", ["the local dispatcher did not start"]))
        yield ApiClient(lambda: ServerAddress(greeting["url"], greeting["token"]), patience_s=0)
    finally:
        with first_signal_deferred():
            for line in child.communicate()[0].splitlines():
                complain(*json.loads(line).get("errors", ()))
