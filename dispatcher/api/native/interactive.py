"""The routes that reach into a running container: its ports, and exec, cp and stdin."""

import asyncio
from contextlib import closing, suppress

from aiohttp import web

from crunch_run import frames
from crunch_run.inside.peer import WINDOW_BYTES
from dispatcher.api.intake import requests
from dispatcher.api.native import conversation
from dispatcher.api.parts import PARTS
from dispatcher.api.wire.streams import STREAMS
from dispatcher.config.sections.dispatch import DispatchSettings
from dispatcher.model.container import Container, State
from dispatcher.model.errors import Conflict, DispatchError, InvalidInput
from dispatcher.worker.node import NodeError
from dispatcher.worker.run import Run

OPENINGS: dict[str, type[requests.Request]] = {
    "exec": conversation.Exec,
    "cp": conversation.Copy,
    "stdin": conversation.Feed,
}

PORTS_WAIT_S = 25.0

routes = web.RouteTableDef()


@routes.get("/api/v1/containers/{uuid}/{action:exec|cp|stdin}", allow_head=False)
async def converse(request: web.Request) -> web.StreamResponse:
    parts, action = request.app[PARTS], request.match_info["action"]
    container = await parts.queue.get(requests.container_uuid(request))
    socket = web.WebSocketResponse(autoping=False, compress=False, max_msg_size=2 * WINDOW_BYTES)
    if not socket.can_prepare(request):
        raise InvalidInput(f"{action}: this route takes only a WebSocket")
    if action == "stdin" and not container.spec.stdin:
        raise Conflict(f"container {container.uuid} was not submitted with `stdin: true`")
    run = _running(container, parts.scheduler.run_of(container.uuid))
    async with request.app[STREAMS].open(request, socket):
        with suppress(conversation.ClientGone):
            try:
                await _carry_out(action, socket, run, parts.config().dispatch)
            except DispatchError as error:
                transient = isinstance(error, NodeError)
                place = f"instance {run.worker.record.instance_id}: " if transient else ""
                message = place + "; ".join(error.problems)
                await socket.send_json(
                    {"type": "error", "message": message, "transient": transient}
                )
            # Closing with the client's bytes unread would reset it, and lose it our last ones.
            with suppress(InvalidInput):
                while True:
                    await conversation.receive(socket)
    return socket


@routes.get("/api/v1/containers/{uuid}/ports", allow_head=False)
async def list_ports(request: web.Request) -> web.Response:
    parts = request.app[PARTS]
    container = await parts.queue.get(requests.container_uuid(request))
    run = _running(container, parts.scheduler.run_of(container.uuid))
    try:
        async with asyncio.timeout(PORTS_WAIT_S):
            with closing(await run.worker.node.open_stream("ports")) as node:
                await node.write(frames.pack({"attempt": run.attempt_id}))
                ports = await conversation.read_ports(node)
    except TimeoutError:
        raise NodeError(f"its instance did not answer within {PORTS_WAIT_S:g} s") from None
    return web.json_response({"items": [port.model_dump() for port in ports]})


def _running(container: Container, run: Run | None) -> Run:
    if container.state is not State.RUNNING or run is None:
        raise Conflict(f"container {container.uuid} is {container.state}, not Running")
    return run


async def _carry_out(
    action: str, socket: web.WebSocketResponse, run: Run, settings: DispatchSettings
) -> None:
    opening = requests.parse(OPENINGS[action], await conversation.receive(socket), "message")
    ours = {"attempt": run.attempt_id, "kill_grace_s": settings.kill_grace_s}
    first, wait_s = frames.pack(opening.model_dump() | ours), settings.timeout_request_s
    if len(first) > frames.HEADER_LIMIT:
        raise InvalidInput("message: is longer than the limit of 1 MiB")
    try:
        async with asyncio.timeout(wait_s):
            node = await run.worker.node.open_stream(action)
    except TimeoutError:
        raise NodeError(f"no SSH session came free within {wait_s:g} s") from None
    with closing(node):
        await node.write(first)
        await conversation.relay(socket, node)
