"""Loopback instances on disk. Every method blocks, and may raise OSError.

A directory gets its name once it is whole, and loses it once nothing runs in it.
"""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import asyncssh
import structlog
from pydantic import BaseModel, Field

from crunch_run.teardown import end_everything
from dispatcher.durable import rename_durably, write_durably

INSTANCE_ID = re.compile(r"lo-[0-9a-f]+")
DESCRIPTION = "instance.json"
DESTROYING = "destroying"
INCOMPLETE = ".debris"

log = structlog.get_logger()


class Description(BaseModel):
    provider_type: str
    tags: dict[str, str]
    authorized_key: str
    host_private_key: str = Field(repr=False)


class InstanceStore:
    def __init__(self, root: Path) -> None:
        self.root = root.absolute()

    def runner_directory(self, instance_id: str) -> Path:
        return self.root / instance_id / "runner"

    def load(self) -> list[tuple[str, Description, bool]]:
        """Each instance, with whether its destruction has begun. Clears what a crash left."""
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        found = []
        for path in sorted(self.root.iterdir()):
            if path.suffix == INCOMPLETE:
                _remove_tree(path)
            elif INSTANCE_ID.fullmatch(path.name):
                try:
                    description = Description.model_validate_json((path / DESCRIPTION).read_bytes())
                    asyncssh.import_private_key(description.host_private_key)
                    asyncssh.import_public_key(description.authorized_key)
                except (FileNotFoundError, ValueError):
                    log.warning("ignoring a damaged loopback instance", path=str(path))
                else:
                    found.append((path.name, description, (path / DESTROYING).exists()))
        return found

    def create(self, instance_id: str, description: Description) -> None:
        draft = self.root / (instance_id + INCOMPLETE)
        draft.mkdir(0o700, parents=True)
        (draft / "runner").mkdir(0o700)
        write_durably(draft / DESCRIPTION, description.model_dump_json().encode())
        rename_durably(draft, self.root / instance_id)

    def update(self, instance_id: str, description: Description) -> None:
        write_durably(self.root / instance_id / DESCRIPTION, description.model_dump_json().encode())

    def destroy(self, instance_id: str) -> None:
        path = self.root / instance_id
        if not INSTANCE_ID.fullmatch(instance_id) or not path.exists():
            return
        # A full disk must not prevent the one thing that makes room.
        with suppress(OSError):
            (path / DESTROYING).touch()
        end_everything(self.runner_directory(instance_id))
        incomplete = path.with_suffix(INCOMPLETE)
        rename_durably(path, incomplete)
        _remove_tree(incomplete)


def _remove_tree(path: Path) -> None:
    # Containers may leave directories that even their owner cannot list or empty.
    for parent, names, _ in os.walk(path):
        for name in names:
            with suppress(OSError):
                if not (child := Path(parent, name)).is_symlink():
                    child.chmod(0o700)
    try:
        shutil.rmtree(path)
    except OSError as error:
        log.warning("cannot remove a loopback instance's files", path=str(path), error=str(error))
