"""The key with which we log in to nodes."""

import asyncssh

from dispatcher.config.schema import Config
from dispatcher.durable import write_durably
from dispatcher.model.errors import InvalidInput

SETTING = "Containers.DispatchPrivateKey"
FILE_NAME = "ssh_key"


def load_key(config: Config) -> asyncssh.SSHKey | None:
    if configured := config.containers.dispatch_private_key:
        return _parse(configured.encode(), SETTING)
    path = config.dispatch.state_dir / FILE_NAME
    try:
        return _parse(path.read_bytes(), str(path)) if path.exists() else None
    except OSError as error:
        raise InvalidInput(f"{path}: {error.strerror}; run this as the dispatcher's user") from None


def load_or_create_key(config: Config) -> asyncssh.SSHKey:
    """The configured key, or else one of our own that lasts as long as the state directory."""
    if key := load_key(config):
        return key
    path, key = config.dispatch.state_dir / FILE_NAME, asyncssh.generate_private_key("ssh-ed25519")
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_durably(path, key.export_private_key())
    except OSError as error:
        raise InvalidInput(f"{path}: {error.strerror}") from None
    return key


def _parse(data: bytes, place: str) -> asyncssh.SSHKey:
    try:
        return asyncssh.import_private_key(data)
    except ValueError:
        raise InvalidInput(
            f"{place}: must be an SSH private key with no passphrase, in OpenSSH or PEM format"
        ) from None
