"""Where things are when no config says otherwise, and how a config is read."""

import os
import sys
from functools import cache
from pathlib import Path, PosixPath

from dispatcher.model.errors import InvalidInput

CONFIG_MAX_BYTES = 4 * 2**20
INIT_FILE = "crunch-dispatch.yml"


class ArvadosFile(PosixPath):
    """A config that the command line names as a cluster's, so its queue is Arvados's."""


def arvados_file(given: Path | None) -> ArvadosFile:
    return ArvadosFile(given or os.environ.get("ARVADOS_CONFIG") or "/etc/arvados/config.yml")


def default_state_dir(arvados_cluster: str = "") -> Path:
    """An Arvados cluster's records stay apart from those of a queue of our own."""
    home = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not home.is_absolute():  # The XDG specification says to ignore a relative one.
        home = Path.home() / ".local" / "state"
    return home / "crunch-dispatch" / (arvados_cluster and f"arvados-{arvados_cluster}")


def overlooked(given: Path | None) -> str | None:
    """What `init` wrote is never read unasked: any directory could then steer the commands."""
    if given or not os.path.isfile(INIT_FILE):
        return None
    return f"{INIT_FILE} is here, but is read only with `--config {INIT_FILE}`."


def read_config(path: Path) -> bytes:
    """Raises InvalidInput. As in Arvados, its file `-` is stdin."""
    try:
        if isinstance(path, ArvadosFile) and path.name == "-":
            raw = _stdin()
        else:
            with path.open("rb") as file:
                raw = file.read(CONFIG_MAX_BYTES + 1)
    except OSError as error:
        missing = isinstance(error, FileNotFoundError) and not isinstance(path, ArvadosFile)
        advice = "; check the path, or write one with `crunch-dispatch init`" if missing else ""
        if isinstance(error, PermissionError):
            advice = "; run this as its owner"
        raise InvalidInput(f"{path}: cannot read the config: {error.strerror}{advice}") from None
    if len(raw) > CONFIG_MAX_BYTES:
        raise InvalidInput(f"{path}: a config may be at most {CONFIG_MAX_BYTES // 2**20}MiB")
    return raw


@cache
def _stdin() -> bytes:
    """Kept, for a reload."""
    return sys.stdin.buffer.read(CONFIG_MAX_BYTES + 1)
