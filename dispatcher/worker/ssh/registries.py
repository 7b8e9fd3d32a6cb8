"""What a start request says of registries: only what its own images need."""

import hmac
import secrets
from contextlib import suppress

from crunch_run import image_names
from crunch_run.protocol import encode
from dispatcher.config.secret_files import Unreadable, read_secrets
from dispatcher.config.sections.dispatch import DispatchSettings
from dispatcher.config.sections.registries import RegistrySettings
from dispatcher.model.container import Spec
from dispatcher.worker.ssh.wire import Message

# A node stores the revision, from which nobody must be able to guess a password.
_REVISION_KEY = secrets.token_bytes(32)


async def describe_registries(spec: Spec, settings: DispatchSettings) -> Message:
    hosts: Message = {}
    for host in _hosts(spec):
        registry = settings.registries.get(host)
        if registry and registry.mirror:
            hosts.setdefault(host, {})["mirror"] = registry.mirror
            host = registry.mirror.partition("/")[0]
            registry = settings.registries.get(host)
        if registry:
            hosts.setdefault(host, {}).update(await _access(host, registry))
    described = {"hosts": hosts, "timeout_s": settings.pull_timeout_s}
    return described | {"revision": hmac.digest(_REVISION_KEY, encode(described), "sha256").hex()}


def _hosts(spec: Spec) -> set[str]:
    hosts = set()
    for step in spec.steps:
        # The node refuses a bad name, with a message for the container's owner.
        with suppress(ValueError):
            hosts.add(image_names.parse(step.image or "").host)
    return hosts


async def _access(host: str, registry: RegistrySettings) -> Message:
    if registry.password_file is None:
        return {"insecure": registry.insecure}
    name = f"for {host}"
    try:
        password = (await read_secrets([name], {name: registry.password_file}))[name]
    except Unreadable as error:
        # No failure yet: the node may have the image.
        return {"problem": str(error)}
    return {"insecure": registry.insecure, "username": registry.username, "password": password}
