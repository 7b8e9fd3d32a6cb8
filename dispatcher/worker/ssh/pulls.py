"""Has a node pull an image before any container needs it."""

import asyncio
from contextlib import closing

from crunch_run.image_names import DIGEST
from dispatcher.config.schema import Config
from dispatcher.model.container import Spec, Step
from dispatcher.model.resources import Resources
from dispatcher.worker.framed import Framed
from dispatcher.worker.node import Node, NodeError
from dispatcher.worker.ssh.registries import describe_registries
from dispatcher.worker.ssh.wire import printable


async def pull(node: Node, image: str, config: Config) -> str | None:
    settings = config.dispatch
    user = Spec((Step((), image=image),), Resources())
    request = {
        "image": image,
        "engine": config.containers.runtime_engine or "",
        "engine_environment": settings.engine_environment,
        "registries": await describe_registries(user, settings),
    }
    try:
        # It may first have to wait for a container's own pull.
        async with asyncio.timeout(2 * settings.pull_timeout_s + settings.timeout_request_s):
            with closing(await node.open_stream("pull")) as duplex:
                stream = Framed(duplex)
                await stream.send(request)
                frame = await stream.receive()
    except TimeoutError:
        raise NodeError(f"the pull of {image} did not end in time") from None
    if frame is None or "error" in frame.header:
        raise NodeError(printable(str(frame.header["error"])) if frame else "the pull broke off")
    digest = frame.header.get("digest")
    return digest if isinstance(digest, str) and DIGEST.fullmatch(digest) else None
