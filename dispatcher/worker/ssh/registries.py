"""What a node is told of registries, for a start or for a pull: only what its images need."""

import asyncio
import hmac
import secrets
from contextlib import closing, suppress

from crunch_run import image_names
from crunch_run.image_names import DIGEST
from crunch_run.protocol import encode
from dispatcher.config.schema import Config
from dispatcher.config.secret_files import Unreadable, read_secrets
from dispatcher.config.sections.dispatch import DispatchSettings
from dispatcher.config.sections.registries import RegistrySettings
from dispatcher.model.container import Spec, Step
from dispatcher.model.resources import Resources
from dispatcher.worker.framed import Framed
from dispatcher.worker.node import Node, NodeError
from dispatcher.worker.ssh.wire import Message, printable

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


async def pull(node: Node, image: str, config: Config) -> str | None:
    """Have a node pull an image before any container needs it."""
    settings, request = config.dispatch, await image_request(image, config, pull=True)
    # It may first have to wait for a container's own pull.
    timeout_s = 2 * settings.pull_timeout_s + settings.timeout_request_s
    return await _ask(node, request, timeout_s, f"the pull of {image}")


async def find(node: Node, image: str, config: Config) -> str | None:
    request = await image_request(image, config, pull=False)
    return await _ask(node, request, config.dispatch.timeout_request_s, f"the look at {image}")


async def image_request(image: str, config: Config, pull: bool) -> Message:
    spec = Spec((Step((), image=image),), Resources())
    registries = await describe_registries(spec, config.dispatch)
    if not pull:
        # A look needs only the name under which a mirror's image is kept, and no login.
        mirrors = {
            h: {"mirror": s["mirror"]} for h, s in registries["hosts"].items() if "mirror" in s
        }
        registries = {"hosts": mirrors}
    return {
        "image": image,
        "pull": pull,
        "engine": config.containers.runtime_engine or "",
        "engine_environment": config.dispatch.engine_environment,
        "registries": registries,
    }


def digest_in(reply: Message) -> str | None:
    if "error" in reply:
        raise NodeError(printable(str(reply["error"])))
    digest = reply.get("digest")
    return digest if isinstance(digest, str) and DIGEST.fullmatch(digest) else None


async def _ask(node: Node, request: Message, timeout_s: float, subject: str) -> str | None:
    try:
        async with asyncio.timeout(timeout_s):
            with closing(await node.open_stream("pull")) as duplex:
                stream = Framed(duplex)
                await stream.send(request)
                frame = await stream.receive()
    except TimeoutError:
        raise NodeError(f"{subject} did not end in time") from None
    if frame is None:
        raise NodeError(f"{subject} broke off")
    return digest_in(frame.header)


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
