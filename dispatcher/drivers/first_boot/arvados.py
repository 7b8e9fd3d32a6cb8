"""The user data for an Arvados compute image, which either dispatcher can then take over."""

import shlex
from dataclasses import replace

from dispatcher.drivers.protocol import Endpoint, Order

SECRET_PATH = "/var/run/arvados-instance-secret"

# Tests set CRUNCH_ROOT; on a VM it is empty. Arvados compares the file with the tag, byte for byte.
_WRITE_SECRET = """#!/bin/sh
ROOT=${{CRUNCH_ROOT:-}}
(umask 0177 && printf %s {secret} >"$ROOT{path}")
"""
_ADD_KEY = """(
set -e
login={user}
home=$(getent passwd -- "$login" | cut -d: -f6)
keys=$ROOT${{home:?the image has no user $login}}/.ssh
umask 077
mkdir -p "$keys"
printf '\\n%s\\n' {key} >>"$keys/authorized_keys"
chown -R -- "$login:" "$keys"
)
"""


def script(order: Order, user: str) -> str:
    """It installs nothing, and arms no power-off: Arvados's dispatcher would not put that off."""
    settings = order.settings
    text = _WRITE_SECRET.format(secret=shlex.quote(order.secret), path=SECRET_PATH)
    if settings.deploy_public_key:
        text += _ADD_KEY.format(user=shlex.quote(user), key=shlex.quote(order.public_key.strip()))
    return f"{text}{settings.instance_init_command}\n"


def adapt_endpoint(endpoint: Endpoint) -> Endpoint:
    """Drivers describe an instance as our own script leaves it."""
    return replace(
        endpoint,
        sudo=endpoint.sudo and endpoint.user != "root",
        secret_path=endpoint.secret_path and SECRET_PATH,
    )
