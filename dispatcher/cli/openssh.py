"""Logs in to a node with OpenSSH's client, trusting only what the dispatcher trusts."""

import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from dispatcher.cli import exit_codes
from dispatcher.client.replies import Json
from dispatcher.config.load import load_config
from dispatcher.model.errors import DispatchError, InvalidInput
from dispatcher.worker.ssh.keys import load_key

_FOR_EVERY_HOP = """Host *
IdentityFile key
IdentitiesOnly yes
IdentityAgent none
BatchMode yes
StrictHostKeyChecking yes
GlobalKnownHostsFile /dev/null
UpdateHostKeys no
CheckHostIP no
ConnectTimeout 30
ServerAliveInterval 30
"""


def private_key(config: Path | None, public_key: str) -> bytes:
    """It is read here, and never sent over the API."""
    key = load_key(load_config(config))
    if key is None or key.export_public_key().decode().split()[:2] != public_key.split()[:2]:
        raise InvalidInput(
            "the dispatcher's SSH key is not here. Run this on its host, as its user, "
            "with its config as --config."
        )
    return key.export_private_key()


def log_in(login: Json, key: bytes, command: Sequence[str], tty: bool) -> int:
    if (program := shutil.which("ssh")) is None:
        raise DispatchError("there is no `ssh` on the PATH. Install OpenSSH's client.")
    # Every file goes by a plain name in this private folder, so no path needs ssh's quoting.
    with TemporaryDirectory(prefix="crunch-dispatch-ssh-") as name:
        folder = Path(name)
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(key)
        settings = _hop("node", login, folder)
        if login["bastion"]:
            settings += "ProxyJump bastion\n" + _hop("bastion", login["bastion"], folder)
        (folder / "config").write_text(settings + _FOR_EVERY_HOP)
        words = [program, "-F", "config", *["-t"] * tty, "--", "node"]
        words += [shlex.join(command)] if command else []
        with subprocess.Popen(words, cwd=folder) as ssh:
            try:
                code = ssh.wait()
            finally:
                ssh.terminate()  # Unlike a kill, this lets it restore the terminal.
    return code if code >= 0 else exit_codes.SIGNALLED - code


def _hop(alias: str, hop: Json, folder: Path) -> str:
    for word in (hop["host"], hop["user"]):
        if not re.fullmatch(r"[\w:][\w.:@-]*", word):
            raise DispatchError(f"{word!r} is not safe to give to ssh. Log in by hand.")
    lines = [f"Host {alias}", f"HostName {hop['host']}", f"Port {hop['port']:d}"]
    lines += [f"User {hop['user']}", f"UserKnownHostsFile {alias}_keys"]
    if hop["known_hosts"]:
        shutil.copyfile(hop["known_hosts"], folder / f"{alias}_keys")
    else:
        (folder / f"{alias}_keys").write_text(
            " ".join([alias, *hop["host_key"].split()[:2]]) + "\n"
        )
        lines.append(f"HostKeyAlias {alias}")
    return "".join(f"{line}\n" for line in lines)
