"""`--pull`: gets an image before any container needs it, or only looks, and gives its digest."""

from __future__ import annotations

import select
import sys
from collections.abc import Callable
from contextlib import suppress

from crunch_run import frames, image_names
from crunch_run.engines.client import find_client
from crunch_run.errors import EngineBroken, StartFailed
from crunch_run.images import Interrupted, Program, digest_of, ensure
from crunch_run.protocol import Json
from crunch_run.state.directory import Directory


def serve(directory: Directory) -> int:
    if (frame := frames.read(sys.stdin.buffer)) is None:
        return 0
    with suppress(Interrupted):
        frames.write(sys.stdout.buffer, answer(directory, frame.header, _hung_up))
    return 0


def answer(directory: Directory, request: Json, interrupted: Callable[[], bool]) -> Json:
    act = _pull if request.get("pull", True) else _find
    try:
        return {"digest": act(directory, request, interrupted)}
    except (StartFailed, EngineBroken, OSError) as error:
        return {"error": str(error)}


def _pull(directory: Directory, request: Json, interrupted: Callable[[], bool]) -> str | None:
    """None for an image that came from no registry, so that no other node could pull it."""
    name = request["image"]
    image = ensure(directory, _engine(request), name, request["registries"], interrupted)
    image.release()
    local = image.digest == image.reference or image_names.parse(name).host == "localhost"
    return None if local else image.digest


def _find(directory: Directory, request: Json, interrupted: Callable[[], bool]) -> str | None:
    try:
        engine = _engine(request)
    except StartFailed:
        return None  # With no engine there is no image.
    return digest_of(directory, engine, request["image"], request["registries"], interrupted)


def _engine(request: Json) -> Program:
    return Program(*find_client(request["engine"], request["engine_environment"]))


def _hung_up() -> bool:
    return bool(select.select([0], [], [], 0)[0])
