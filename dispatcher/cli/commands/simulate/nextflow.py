"""Reads the trace file of a Nextflow run, with raw or readable units."""

import re
from dataclasses import replace
from datetime import UTC, datetime

from dispatcher.cli import describe
from dispatcher.cli.batch.sheet import SheetRecord, UnknownColumns
from dispatcher.cli.commands.simulate.cells import Line, Sheet, by_key, missing_columns
from dispatcher.cli.commands.simulate.workload import (
    BYTES_MAX,
    COUNT_MAX,
    RUNTIME_MAX_S,
    SUBMIT_MAX_S,
    VCPUS_MIN,
    Workload,
)
from dispatcher.model.errors import InvalidInput
from dispatcher.model.resources import CENTI, Resources
from dispatcher.model.units import parse_duration, parse_size
from dispatcher.simulation.replay import Task

NEEDED = ("task_id", "submit", "realtime", "cpus", "memory")
OPTIONAL = ("process", "name", "status", "accelerator")
UNSTATED_RAM_BYTES = 2**30
ADVICE = (
    "Nextflow's default trace has no cpus or memory. Put this in nextflow.config, and run again: "
    f"trace.fields = 'process,status,{','.join(NEEDED)}'"
)
_UNSET = ("-", "")


def wrote(header: SheetRecord) -> bool:
    return "runtime_s" not in header.keys and not {"task_id", "realtime"}.isdisjoint(header.keys)


def parse_trace(text: str, source: str) -> Workload:
    try:
        sheet = Sheet(text, source, NEEDED, OPTIONAL, ["cpus"])
    except UnknownColumns as error:
        raise missing_columns(error, source, ADVICE) from None
    lines = by_key(sheet, "task_id").values()
    # A cached task bears the times of an earlier run.
    ran = [
        line
        for line in lines
        if line.text("status").upper() != "CACHED" and line.text("realtime") != "-"
    ]
    if not ran:
        raise InvalidInput(f"{source}: every task was cached or never ran")
    tasks = sorted(map(_task, ran), key=lambda task: task.submit_s)
    notes = []
    if left_out := len(lines) - len(ran):
        notes.append(f"left out, as cached or never run: {describe.count(left_out, 'task')}")
    if unstated := sum(line.text("memory") in _UNSET for line in ran):
        notes.append(f"given 1GiB, for want of a memory: {describe.count(unstated, 'task')}")
    start_s = tasks[0].submit_s
    return Workload([replace(t, submit_s=round(t.submit_s - start_s, 3)) for t in tasks], notes)


def _task(line: Line) -> Task:
    ram_bytes, gpus = UNSTATED_RAM_BYTES, 0
    if line.text("memory") not in _UNSET:
        ram_bytes = int(line.number("memory", BYTES_MAX, parse=_bytes))
    if line.text("accelerator") not in _UNSET:
        gpus = line.whole("accelerator", COUNT_MAX)
    centi_cpus = round(line.number("cpus", COUNT_MAX, least=VCPUS_MIN) * CENTI)
    return Task(
        id=line.text("task_id"),
        # A task's name is that of its process, and then its tag or number in brackets.
        name=line.text("process") or re.split(r"\s\(", line.text("name"))[0],
        submit_s=line.number("submit", SUBMIT_MAX_S, parse=_moment_s),
        runtime_s=line.number("realtime", RUNTIME_MAX_S, parse=_duration_s),
        resources=Resources(centi_cpus, ram_bytes, gpus=gpus),
    )


def _moment_s(text: str) -> float:
    if text.isdecimal():
        return float(text) / 1000
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("is neither milliseconds nor a time such as 2025-03-01 14:05:09") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _duration_s(text: str) -> float:
    try:
        return float(text) / 1000 if text.isdecimal() else parse_duration(text)
    except ValueError:
        raise ValueError("is neither milliseconds nor a duration such as 1m 30s") from None


def _bytes(text: str) -> int:
    try:
        # Nextflow's GB is 1024 MB.
        return parse_size(re.sub(r"(?i)([KMGTPE])B$", r"\1iB", text))
    except ValueError:
        raise ValueError("is neither bytes nor a size such as 6 GB") from None
