"""A start request, checked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from crunch_run import log_cap
from crunch_run.errors import StartFailed
from crunch_run.protocol import Json, Refused, id_field

PIDS_MAX = 16384
STEPS_MAX = 256


class Mount(NamedTuple):
    source: str
    target: str
    read_only: bool


class Hook(NamedTuple):
    command: list[str]
    mandatory: bool
    timeout_s: float


class Step(NamedTuple):
    command: list[str]
    env: dict[str, str]
    image: str | None
    ignore_error: bool = False
    workdir: str | None = None
    """None for the work directory, and "" for the image's own."""
    stdin: str | None = None
    stdout: str | None = None
    stderr: str | None = None


class Mirror(NamedTuple):
    """The absolute paths that a job names, beside those of its inputs and steps."""

    volumes: list[str]
    outputs: list[tuple[str, str]]
    """A path, and "file", "directory" or "pattern"."""


class Job(NamedTuple):
    attempt: str
    container: str
    number: int
    engine: str
    kill_grace_s: float
    timeout_s: float | None
    resources: Json
    steps: list[Step]
    secrets: Mapping[str, str] = {}
    stdin: str | None = None
    """The path of the FIFO or file that is the command's stdin."""
    stdin_timeout_s: float | None = None
    """Set if a client feeds stdin: how long it may stay away."""
    hooks: Mapping[str, Sequence[Hook]] = {}
    inactivity_s: float = 0.0
    """How long it may go without an exec or a cp, or 0 for ever."""
    network: str = "default"
    ports: Sequence[str] = ()
    """Such as 8080/tcp, to publish on the node's `port_address`."""
    port_address: str = "127.0.0.1"
    ulimits: Mapping[str, Sequence[int]] = {}
    """By name: soft and hard, with -1 for no limit."""
    pids_max: int = PIDS_MAX
    mounts: Sequence[Mount] = ()
    engine_environment: Mapping[str, str] = {}
    broken_node_hook: str = ""
    enforce_limits: bool = True
    max_log_bytes: int = log_cap.DEFAULT_BYTES
    registries: Json | None = None
    mirror: Mirror | None = None
    cores: Sequence[Sequence[int]] = ()
    """Those that it binds: a core's number, and how many of its hundredths."""
    cpus: tuple[int, ...] = ()
    """Where it may run, as its supervisor works out. Empty for anywhere."""


def parse_job(request: Json) -> Job:
    attempt, container = id_field(request, "attempt"), id_field(request, "container")
    job = request.get("job")
    if not isinstance(job, dict):
        raise Refused("job: must be an object")
    number, engine = job.get("number", 1), job.get("engine", "process")
    resources, steps = job.get("resources", {}), job.get("steps")
    timeout = job.get("timeout_s")
    patience = job.get("stdin_timeout_s")
    _require(isinstance(number, int), "number", "a whole number")
    _require(isinstance(engine, str), "engine", "text")
    _require(isinstance(resources, dict), "resources", "an object")
    if not isinstance(steps, list) or not 0 < len(steps) <= STEPS_MAX:
        raise Refused(f"job.steps: must be a list of 1 to {STEPS_MAX} steps")
    parsed = Job(
        attempt,
        container,
        number,
        engine,
        _seconds(job.get("kill_grace_s", 10), "kill_grace_s"),
        None if timeout is None else _seconds(timeout, "timeout_s"),
        resources,
        [_step(step, f"steps[{index}]") for index, step in enumerate(steps)],
        secrets=_strings(job, "secrets"),
        stdin_timeout_s=None if patience is None else _seconds(patience, "stdin_timeout_s"),
        inactivity_s=_seconds(job.get("inactivity_s", 0), "inactivity_s"),
        hooks=_hooks(job.get("hooks", {})),
        max_log_bytes=_log_cap(job.get("max_log_bytes", log_cap.DEFAULT_BYTES)),
        registries=_registries(job.get("registries", {})),
        cores=parse_cores(job["cores"]) if "cores" in job else (),
        **_confinement(job),
    )
    return _with_mirror(parsed, job["mirror"], steps) if "mirror" in job else parsed


def _with_mirror(job: Job, mirror: Json, steps: list[Json]) -> Job:
    _require(isinstance(mirror, dict), "mirror", "an object")
    volumes, outputs = mirror.get("volumes", []), mirror.get("outputs", [])
    _require(isinstance(volumes, list), "mirror.volumes", "a list")
    _require(
        isinstance(outputs, list) and all(_is_row(output, str, str) for output in outputs),
        "mirror.outputs",
        "a list of [path, kind]",
    )
    fields = ("workdir", "stdin", "stdout", "stderr")
    named = [{name: step[name] for name in fields if step.get(name) is not None} for step in steps]
    paths = [*volumes, *(path for path, _ in outputs)]
    paths += [path for step in named for path in step.values() if path != ""]
    for path in paths:
        absolute = isinstance(path, str) and path.startswith("/") and "\0" not in path
        _require(absolute and ".." not in path.split("/"), "mirror", "of absolute paths only")
    return job._replace(
        steps=[step._replace(**own) for step, own in zip(job.steps, named)],
        mirror=Mirror(volumes, [(path, kind) for path, kind in outputs]),
    )


def _confinement(job: Json) -> Json:
    network, ulimits = job.get("network", "default"), job.get("ulimits", {})
    pids_max, mounts = job.get("pids_max", PIDS_MAX), job.get("mounts", [])
    hook = job.get("broken_node_hook", "")
    ports, address = job.get("ports", []), job.get("port_address", "127.0.0.1")
    _require(network in ("default", "none", "isolated"), "network", "default, none or isolated")
    _require(
        isinstance(ports, list) and all(isinstance(port, str) for port in ports),
        "ports",
        "a list of strings",
    )
    _require(isinstance(address, str), "port_address", "text")
    _require(
        isinstance(ulimits, dict) and all(_is_row(pair, int, int) for pair in ulimits.values()),
        "ulimits",
        "an object of [soft, hard]",
    )
    _require(isinstance(pids_max, int) and pids_max > 0, "pids_max", "a number above 0")
    _require(
        isinstance(mounts, list) and all(_is_row(mount, str, str, bool) for mount in mounts),
        "mounts",
        "a list of [source, target, read_only]",
    )
    _require(isinstance(hook, str), "broken_node_hook", "text")
    return {
        "network": network,
        "ports": ports if network == "isolated" else [],
        "port_address": address,
        "ulimits": ulimits,
        "pids_max": pids_max,
        "mounts": [Mount(*mount) for mount in mounts],
        "engine_environment": _strings(job, "engine_environment"),
        "broken_node_hook": hook,
        "enforce_limits": job.get("enforce_limits") is not False,
    }


def parse_cores(cores: list[list[int]]) -> list[list[int]]:
    holds = isinstance(cores, list) and all(
        _is_row(row, int, int) and row[0] >= 0 and 0 < row[1] <= 100 for row in cores
    )
    _require(holds, "cores", "a list of [core, hundredths]")
    return cores


def _log_cap(cap: int) -> int:
    least = log_cap.LEAST_BYTES
    _require(isinstance(cap, int) and cap >= least, "max_log_bytes", f"{least} or more")
    return cap


def _registries(settings: Json) -> Json:
    _require(isinstance(settings, dict), "registries", "an object")
    return settings


def _hooks(hooks: Json) -> dict[str, list[Hook]]:
    holds = isinstance(hooks, dict) and all(isinstance(some, list) for some in hooks.values())
    _require(holds, "hooks", "an object of lists")
    return {when: [_hook(hook, f"hooks.{when}") for hook in some] for when, some in hooks.items()}


def _hook(hook: Json, place: str) -> Hook:
    command = _step(hook, place).command
    timeout_s = _seconds(hook.get("timeout_s", -1), f"{place}.timeout_s")
    return Hook(command, hook.get("mandatory") is True, timeout_s)


def _is_row(row: object, *kinds: type) -> bool:
    return isinstance(row, list) and tuple(map(type, row)) == kinds


def _strings(job: Json, name: str) -> dict[str, str]:
    found: dict[str, str] = job.get(name, {})
    holds = isinstance(found, dict) and all(isinstance(value, str) for value in found.values())
    _require(holds, name, "an object of strings")
    return found


def _step(step: Json, place: str) -> Step:
    _require(isinstance(step, dict), place, "an object")
    command, env, image = step.get("command", []), step.get("env", {}), step.get("image")
    _require(
        isinstance(command, list) and bool(command) and all(isinstance(a, str) for a in command),
        f"{place}.command",
        "a list of one or more strings",
    )
    _require(
        isinstance(env, dict) and all(isinstance(value, str) for value in env.values()),
        f"{place}.env",
        "an object of strings",
    )
    _require(image is None or isinstance(image, str), f"{place}.image", "text or null")
    return Step(command, env, image, step.get("ignore_error") is True)


def _seconds(value: float, place: str) -> float:
    _require(isinstance(value, (int, float)) and 0 <= value < 1e300, place, "a number of seconds")
    return float(value)


def _require(holds: bool, place: str, expected: str) -> None:
    if not holds:
        raise Refused(f"job.{place}: must be {expected}")


def to_bytes(text: str) -> bytes:
    # Not os.fsencode: the node's locale must not change a user's bytes.
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise StartFailed("the command or its environment is not valid Unicode") from None
