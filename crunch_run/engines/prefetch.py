"""`--pull`: gets an image before any container needs it, and says by which digest to name it."""

from __future__ import annotations

import select
import sys

from crunch_run import frames, image_names
from crunch_run.engines.client import find_client
from crunch_run.errors import EngineBroken, StartFailed
from crunch_run.images import Interrupted, Program, ensure
from crunch_run.protocol import Json
from crunch_run.state.directory import Directory


def serve(directory: Directory) -> int:
    if (frame := frames.read(sys.stdin.buffer)) is None:
        return 0
    try:
        reply: Json = {"digest": _pull(directory, frame.header)}
    except (StartFailed, EngineBroken, OSError) as error:
        reply = {"error": str(error)}
    except Interrupted:
        return 0
    frames.write(sys.stdout.buffer, reply)
    return 0


def _pull(directory: Directory, request: Json) -> str | None:
    """None for an image that came from no registry, so that no other node could pull it."""
    program = Program(*find_client(request["engine"], request["engine_environment"]))
    name = request["image"]
    image = ensure(directory, program, name, request["registries"], _hung_up)
    image.release()
    local = image.digest == image.reference or image_names.parse(name).host == "localhost"
    return None if local else image.digest


def _hung_up() -> bool:
    return bool(select.select([0], [], [], 0)[0])
