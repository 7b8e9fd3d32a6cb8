"""The messages of the WebSocket routes, and their relay between a client and a node."""

import asyncio
import json
from contextlib import suppress
from typing import Annotated, Literal

from aiohttp import WSMsgType, web
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from crunch_run import frames
from crunch_run.inside.peer import CHUNK_BYTES, SILENCE_S
from crunch_run.protocol import Refused
from dispatcher.api.intake import fields, requests
from dispatcher.model.errors import Conflict, InvalidInput
from dispatcher.model.network import PORTS_MAX
from dispatcher.worker.node import Duplex, NodeError
from dispatcher.worker.ssh.wire import Count, Text

PING_S = SILENCE_S / 4

Extent = Annotated[int, Field(strict=True, ge=0, lt=2**16)]


class Exec(requests.Request):
    command: fields.Command
    timeout: fields.Timeout | None = None
    stdin: fields.Flag = False
    tty: fields.Flag = False
    term: fields.Name = "xterm"
    rows: Extent = 24
    columns: Extent = 80


class Copy(requests.Request):
    direction: Literal["in", "out"]
    path: fields.Argument
    name: fields.Argument = ""
    """Going in: what to call it if `path` is a directory."""


class Feed(requests.Request):
    pass


class _Control(requests.Request):
    type: Literal["eof", "resize"]
    rows: Extent = 24
    columns: Extent = 80


class _Output(BaseModel):
    type: Literal["output"]
    stream: Literal[1, 2]


class _Taken(BaseModel):
    type: Literal["taken"]
    total: Count


class _Exit(BaseModel):
    type: Literal["exit"]
    exit_code: Annotated[int, Field(strict=True, ge=0, le=255)]
    end_reason: Literal["timeout", "oom"] | None = None


class _Error(BaseModel):
    type: Literal["error"]
    message: Text
    transient: bool = False


class Port(BaseModel):
    port: Text
    address: Text
    node_port: Extent


class _Ports(BaseModel):
    type: Literal["ports"]
    items: Annotated[list[Port], Field(max_length=PORTS_MAX)]


_News = _Output | _Taken | _Exit | _Error
_NEWS: TypeAdapter[_News] = TypeAdapter(Annotated[_News, Field(discriminator="type")])


class ClientGone(Exception):
    pass


async def receive(socket: web.WebSocketResponse) -> object:
    """Bytes, or parsed JSON. A ping or a pong counts as a sign of life."""
    while True:
        try:
            message = await socket.receive(SILENCE_S)
        except TimeoutError:
            raise ClientGone from None
        if message.type is WSMsgType.BINARY:
            return message.data
        if message.type is WSMsgType.TEXT:
            try:
                return json.loads(message.data)
            except (ValueError, RecursionError):
                raise InvalidInput("message: is not JSON") from None
        if message.type is WSMsgType.PING:
            await socket.pong(message.data)
        elif message.type is not WSMsgType.PONG:
            raise ClientGone


async def read_ports(node: Duplex) -> list[Port]:
    decoder = frames.Decoder()
    while data := await node.read():
        try:
            for header, _ in decoder.feed(data):
                if header.get("type") == "error":
                    raise Conflict(_Error.model_validate(header).message)
                return _Ports.model_validate(header).items
        except (Refused, ValidationError):
            raise NodeError("the runner sent a bad message") from None
    raise NodeError("the runner hung up")


async def relay(socket: web.WebSocketResponse, node: Duplex) -> None:
    """Until the node's last word. Each direction waits for its reader, so neither piles up."""
    legs = [asyncio.create_task(leg(socket, node)) for leg in (_to_client, _to_node, _keep_alive)]
    try:
        done, _ = await asyncio.wait(legs, return_when=asyncio.FIRST_COMPLETED)
        next(leg for leg in legs if leg in done).result()
    finally:
        for leg in legs:
            leg.cancel()
        await asyncio.gather(*legs, return_exceptions=True)


async def _to_node(socket: web.WebSocketResponse, node: Duplex) -> None:
    while True:
        message = await receive(socket)
        if isinstance(message, bytes):
            for at in range(0, len(message), CHUNK_BYTES):
                await _tell(node, frames.pack({"type": "input"}, message[at : at + CHUNK_BYTES]))
        else:
            control = requests.parse(_Control, message, "message")
            await _tell(node, frames.pack(control.model_dump()))


async def _keep_alive(socket: web.WebSocketResponse, node: Duplex) -> None:
    while True:
        await asyncio.sleep(PING_S)
        await _tell(node, frames.pack({"type": "alive"}))
        # A client that is behind with its reading must not hold up the node's next sign of life.
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(socket.ping()), 1)


async def _tell(node: Duplex, frame: bytes) -> None:
    # A node that takes no more may have left last words, which are still to be read.
    with suppress(NodeError):
        await node.write(frame)


async def _to_client(socket: web.WebSocketResponse, node: Duplex) -> None:
    decoder = frames.Decoder()
    while data := await node.read():
        try:
            told = [(_NEWS.validate_python(header), body) for header, body in decoder.feed(data)]
        except (Refused, ValidationError):
            raise NodeError("the runner sent a bad message") from None
        for news, body in told:
            if isinstance(news, _Output):
                await socket.send_bytes(bytes([news.stream]) + body)
                continue
            await socket.send_json(news.model_dump(exclude_none=True))
            if not isinstance(news, _Taken):
                return
    raise NodeError("the runner hung up")
