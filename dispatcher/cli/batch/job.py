"""From the arguments of `submit` and `run` to the containers that they mean."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dispatcher.cli.batch.copies import make_copies, refuse_shared_outputs
from dispatcher.cli.submitting.file_urls import with_files
from dispatcher.cli.submitting.jobs import Job, read_job
from dispatcher.model.errors import InvalidInput

_LIMITS = ("max_running", "max_failures", "copies", "strategy", "node_limit")
_INPUT, _OUTPUT = "--input", "--output"


def prepare_job(file: str | None, command: Sequence[str], options: Mapping[str, Any]) -> Job:
    fields = dict(options)
    each, array, only = (fields.pop(name) for name in ("each", "array", "rows"))
    inputs, outputs = fields.pop("inputs", ()), fields.pop("outputs", ())
    limits = {name: fields.pop(name, None) for name in _LIMITS}
    if each == "-" and (file == "-" or fields.get("stdin")):
        raise InvalidInput("--each: stdin is already in use; put the sheet in a file")
    job = replace(read_job(file, command, fields), limits=limits)
    if each is None and array is None and only is None:
        return with_files(job, file, inputs, outputs)

    # What a path means is known only once its cells are in, so these options ride along as text.
    riders = {_INPUT: inputs, _OUTPUT: outputs}
    templates = [entry | riders if isinstance(entry, dict) else entry for entry in job.entries]
    made, copies = make_copies(templates, each, array, only, job.locate)
    entries = []
    for entry in made:
        files = [entry.pop(rider) for rider in riders] if isinstance(entry, dict) else []
        entries += with_files(replace(job, entries=[entry]), file, *files).entries
    refuse_shared_outputs(entries, copies, job.locate)
    return replace(job, entries=entries, copies=copies)
