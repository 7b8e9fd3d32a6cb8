"""`cp`."""

import io
import os
import posixpath
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click
from pydantic import BaseModel, ValidationError

from crunch_run import frames
from crunch_run.inside import copying
from crunch_run.protocol import Refused
from dispatcher.cli import exit_codes, options
from dispatcher.cli.conversation import Conversation
from dispatcher.cli.selection import find_running
from dispatcher.cli.signals import Background
from dispatcher.cli.terminal import complain, print_json, print_lines
from dispatcher.client.api import ApiClient
from dispatcher.client.replies import Json
from dispatcher.model.errors import DispatchError, InvalidInput


class _Result(BaseModel):
    path: Any
    """Not `str`: pydantic refuses the surrogates that stand for bytes outside UTF-8."""
    kind: str | None
    size: int
    owner_kept: bool
    error: Any


@click.command()
@click.argument("source")
@click.argument("destination")
@options.common_options
def cp(source: str, destination: str, config: Path | None, as_json: bool) -> None:
    """Copy a file or a directory into or out of a running container's work directory.

    One of the two is CONTAINER:PATH. Write a local path that holds a colon as ./a:b.
    """
    (source_in, source_path), (destination_in, destination_path) = map(
        _split, (source, destination)
    )
    if (source_in is None) == (destination_in is None):
        raise click.UsageError("Give one local path, and one CONTAINER:PATH.")
    client = options.connect(config)
    uuid = find_running(client, source_in or destination_in or "")
    copy = _copy_out if source_in else _copy_in
    results = []
    try:
        for result in copy(client, uuid, source_path, destination_path):
            path = posixpath.join(source_path, result["path"]) if result["path"] else source_path
            results.append({**result, "path": path})
            if not as_json:
                _print(results[-1])
    except (Refused, ValidationError) as error:
        raise DispatchError(f"{source}: {error}") from None
    if as_json:
        print_json({"items": results})
    sys.exit(exit_codes.FAILED if any(result["error"] for result in results) else 0)


def _split(argument: str) -> tuple[str | None, str]:
    container, colon, path = argument.partition(":")
    if not argument:
        raise InvalidInput("a path cannot be empty")
    return (
        (container, path or ".")
        if colon and container and "/" not in container
        else (None, argument)
    )


def _print(result: Json) -> None:
    if result["error"]:
        complain(f"{result['path']}: not copied: {result['error']}")
    else:
        note = "" if result["owner_kept"] else " (owner not kept)"
        print_lines([f"copied {result['path']}{note}"])


def _own_name(path: str) -> str:
    """Empty if only what is in the directory is meant."""
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..") else name


def _copy_out(client: ApiClient, uuid: str, source: str, destination: str) -> Iterator[Json]:
    # The name is ours to choose: the node has no say in what appears here.
    if os.path.isdir(destination):
        parent, name = destination, _own_name(source)
    elif destination.endswith("/"):
        raise InvalidInput(f"{destination}: no such directory")
    else:
        parent, name = os.path.split(os.path.realpath(destination))
    opening = {"direction": "out", "path": source}
    with _directory(parent) as root, Conversation(client, uuid, "cp", opening) as conversation:
        yield from copying.receive(root, [name] if name else [], _reader(conversation))


def _copy_in(client: ApiClient, uuid: str, source: str, destination: str) -> Iterator[Json]:
    os.stat(source)
    parent, name = os.path.split(os.path.realpath(source))
    opening = {"direction": "in", "path": destination, "name": _own_name(source)}
    with _directory(parent) as root, Conversation(client, uuid, "cp", opening) as conversation:
        Background(partial(_send, root, name, conversation))
        reader = _reader(conversation)
        while frame := frames.read(reader):
            result = _Result.model_validate(frame.header)
            yield {**vars(result), "path": str(result.path)}


def _send(root: int, name: str, conversation: Conversation) -> None:
    try:
        copying.send(root, [name] if name else [], io.BufferedWriter(_Input(conversation)))
    finally:
        conversation.tell("eof")


@contextmanager
def _directory(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_PATH | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _reader(conversation: Conversation) -> io.BufferedReader:
    return io.BufferedReader(_Output(conversation))


class _Input(io.RawIOBase):
    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if not self._conversation.write(bytes(data)):
            raise BrokenPipeError
        return len(data)


class _Output(io.RawIOBase):
    """The node's stdout. Its stderr holds why the whole copy failed, if it did."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._pieces = conversation.outputs()
        self._rest = memoryview(b"")
        self._complaint = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._rest:
            stream, data = next(self._pieces, (0, b""))
            if stream == 1:
                self._rest = memoryview(data)
            elif stream == 2:
                self._complaint = (self._complaint + data)[-1000:]
            elif self._conversation.exit_code:
                raise Refused(self._complaint.decode(errors="replace") or "the copy broke off")
            else:
                return 0
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
