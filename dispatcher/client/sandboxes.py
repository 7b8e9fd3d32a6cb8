"""Whether a container takes `exec` and `cp`, and waiting until a new sandbox does."""

import math
import time
from collections.abc import Callable
from contextlib import suppress

from dispatcher.client.api import ApiClient
from dispatcher.client.replies import Json, is_final
from dispatcher.model.errors import Conflict, DispatchError

PAUSE_MAX_S = 0.5


def require_running(container: Json) -> str:
    """Return its uuid."""
    if container["state"] != "Running":
        raise Conflict(_standing(container))
    return str(container["uuid"])


def await_ready(
    client: ApiClient,
    uuid: str,
    timeout_s: float | None = None,
    on_status: Callable[[str], None] = lambda status: None,
) -> list[Json]:
    """Return its ports. If we give up it is cancelled, since nobody else knows of it."""
    began = time.monotonic()
    try:
        while not is_final(container := client.get(uuid)):
            if container["state"] == "Running":
                with suppress(Conflict):
                    return client.ports(uuid)
            waited_s = time.monotonic() - began
            if waited_s >= (math.inf if timeout_s is None else timeout_s):
                raise TimeoutError(f"sandbox {uuid} is not up: {container['scheduling_status']}")
            if waited_s > 1 and container["scheduling_status"]:
                on_status(container["scheduling_status"])
            time.sleep(min(0.01 + waited_s / 10, PAUSE_MAX_S))
    except BaseException:
        with suppress(DispatchError):
            client.cancel(uuid)
        raise
    raise Conflict(_standing(container))


def _standing(container: Json) -> str:
    parts = [f"container {container['uuid']} is {container['state']}, not Running"]
    parts += (container.get(key, "") for key in ("scheduling_status", "end_reason", "message"))
    return ": ".join(filter(None, parts))
