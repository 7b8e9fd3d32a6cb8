"""Our values as the runner's JSON, and back. Nothing that a node says is taken on trust."""

import json
from dataclasses import asdict, replace
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    model_validator,
)

from crunch_run.job import STEPS_MAX
from dispatcher.model.container import Outcome, Result, Spec, StepResult
from dispatcher.model.files import Output
from dispatcher.model.mirror import absolute, needs_mirror
from dispatcher.worker.node import AttemptStatus, Job, NodeError, Phase, Report, Verdict

Message = dict[str, Any]
Model = TypeVar("Model", bound=BaseModel)

TEXT_MAX = 2000


def printable(text: str) -> str:
    """One short line that is safe for a terminal, a log or a database."""
    line = " ".join(text[:TEXT_MAX].split())
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def last_words(output: bytes) -> str:
    return printable(output[-500:].decode(errors="replace"))


Text = Annotated[str, BeforeValidator(lambda v: printable(v) if isinstance(v, str) else v)]
Count = Annotated[int, Field(strict=True, ge=0, lt=2**63)]
_ExitCode = Annotated[int, Field(strict=True, ge=0, le=255)]
_Seconds = Annotated[float, Field(ge=0, le=1e10)]
_StepRow = Annotated[
    tuple[_ExitCode | None, _Seconds, _Seconds, Count, Count],
    AfterValidator(lambda row: StepResult(*row)),
]


class _Result(BaseModel):
    outcome: Outcome
    exit_code: _ExitCode | None = None
    message: Text = ""
    node_fault: bool = False
    inactive: bool = False
    runtime_s: _Seconds | None = None
    stdout_bytes: Count = 0
    stderr_bytes: Count = 0
    peak_ram_bytes: Count | None = None
    cpu_s: Annotated[float, Field(ge=0, le=1e15)] | None = None
    image_digest: Annotated[str, Field(pattern=r"^[a-z0-9]{1,16}:[0-9a-f]{1,128}$")] | None = None
    steps: Annotated[tuple[_StepRow, ...], Field(max_length=STEPS_MAX)] = ()

    @model_validator(mode="after")
    def _an_exit_has_a_code(self) -> Self:
        if self.outcome is Outcome.EXITED and self.exit_code is None:
            raise ValueError("an exit must have an exit code")
        return self


class _Status(BaseModel):
    attempt: Annotated[str, Field(pattern=r"^[A-Za-z0-9-]{1,64}$")]
    container: Annotated[str, Field(pattern=r"^[A-Za-z0-9-]{0,64}$")] = ""
    phase: Phase
    result: _Result | None = None
    pulling: bool = False

    @model_validator(mode="after")
    def _finished_has_a_result(self) -> Self:
        if (self.phase is Phase.FINISHED) != (self.result is not None):
            raise ValueError("a result goes with the phase 'finished', and with no other")
        return self

    def value(self) -> AttemptStatus:
        result = Result(**vars(self.result)) if self.result else None
        return AttemptStatus(self.attempt, self.container, self.phase, result, self.pulling)


class _Listing(BaseModel):
    attempts: Annotated[list[_Status], Field(fail_fast=True)]
    broken: Text | None = None
    preempted: Text | None = None
    low_disk: Text | None = None
    ram_bytes: Annotated[Count, Field(gt=0)] | None = None


class _Verdict(BaseModel):
    settled: bool
    refusal: Text | None = None


def decode(line: bytes | bytearray) -> Message | None:
    """None unless the line is a JSON object."""
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return message if isinstance(message, dict) else None


def describe_job(job: Job) -> Message:
    described = {
        "number": job.attempt_number,
        "engine": job.engine,
        "kill_grace_s": job.kill_grace_s,
        "timeout_s": job.spec.timeout_s,
        "staged": bool(job.spec.inputs),
        "secrets": dict(job.secrets),
        "stdin_timeout_s": job.stdin_timeout_s if job.spec.stdin else None,
        "hooks": asdict(job.spec.hooks) if job.spec.hooks else {},
        "resources": job.spec.resources._asdict(),
        "steps": [
            {
                "command": step.command,
                "env": dict(step.env),
                "image": step.image,
                "ignore_error": step.ignore_error,
            }
            for step in job.spec.steps
        ],
    }
    if job.cores:
        described["cores"] = job.cores
    return described | _describe_mirror(job.spec) if needs_mirror(job.spec) else described


def _describe_mirror(spec: Spec) -> Message:
    outputs = [[absolute(output.path), _kind(output)] for output in spec.outputs]
    return {
        "steps": [asdict(replace(step, env=dict(step.env))) for step in spec.steps],
        "mirror": {"volumes": spec.volumes, "outputs": outputs},
    }


def _kind(output: Output) -> str:
    if output.path_prefix is not None:
        return "pattern"
    return "directory" if output.directory else "file"


def read_status(message: Message, attempt_id: str) -> AttemptStatus:
    status = _validate(_Status, message.get("status")).value()
    if status.attempt_id != attempt_id:
        raise NodeError(f"the runner spoke of attempt {status.attempt_id}, not {attempt_id}")
    return status


def read_exit(message: Message) -> AttemptStatus:
    status = _validate(_Status, message.get("status")).value()
    if status.phase is not Phase.FINISHED:
        raise NodeError("the runner reported an exit with no result")
    return status


def read_pull(message: Message) -> AttemptStatus:
    status = _validate(_Status, message.get("status")).value()
    if status.phase is not Phase.RUNNING:
        raise NodeError("the runner reported a pull for an attempt that is not running")
    return status


def read_verdict(message: Message) -> Verdict | None:
    verdict = _validate(_Verdict, message)
    return Verdict(verdict.refusal) if verdict.settled else None


def read_report(message: Message) -> Report:
    listing = _validate(_Listing, message)
    attempts = [status.value() for status in listing.attempts]
    return Report(attempts, listing.broken, listing.preempted, listing.ram_bytes, listing.low_disk)


def _validate(model: type[Model], data: object) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "status"
        raise NodeError(f"the runner sent a bad message: {place}: {first['msg']}") from None
