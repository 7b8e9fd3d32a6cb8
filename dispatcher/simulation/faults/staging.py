"""The files of a seed's containers, and the promises that staging makes about them."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from dispatcher.model.container import Attempt, Container, Outcome, Spec
from dispatcher.model.files import Input, Output
from dispatcher.simulation.faults.disk import Disk
from dispatcher.simulation.faults.history import Fault, History
from dispatcher.simulation.faults.scenario import TIME_OF_DAY_AT_0
from dispatcher.simulation.ground_truth import CommandRun, GroundTruth
from dispatcher.simulation.link import now
from dispatcher.simulation.machine import Machine
from dispatcher.simulation.store import BUCKET, LARGE_BYTES, ModelStore, Tree, below, joined

_SOURCES = {
    "/data/reads": 1,
    "/data/ref/index": 1,
    "/data/ref/genome": LARGE_BYTES,
    "s3://lab/model/config": 1,
    "s3://lab/model/weights": 1,
}
"""The files that inputs share, each with its least size."""
_INPUTS = (
    Input("reads", "/data/reads"),
    Input("ref", "/data/ref"),
    Input("model", "s3://lab/model"),
    Input("params", content="k=31"),
    Input("extra", "/data/absent", optional=True),
)
_MISSING_INPUT = Input("missing", "/data/absent")
_WRITTEN = ("report", "out/a", "out/b")
_NEVER_WRITTEN = "absent"


def outputs_of(attempt_id: str) -> Tree:
    """What every command writes. No two attempts write the same bytes."""
    return {path: f"{path} of {attempt_id}".encode() for path in _WRITTEN}


class FileWorkload:
    """Gives some containers inputs and outputs, and fills the store with what those name.

    Each output has a destination of its own, where an older file may already be. A container may
    read the output of one that it comes after. Some inputs and outputs are bound to fail.
    """

    def __init__(self, store: ModelStore, rng: random.Random, history: History) -> None:
        self.share = rng.choice([0, 0.3, 0.6, 0.9])
        """Of the containers."""
        self._store = store
        self._rng = rng
        self._history = history
        for url in _SOURCES:
            self._write_source(url)

    def rewrite_sources(self) -> None:
        """The shared files keep their sizes, so only their versions tell the new from the old."""
        self._history.fault(Fault.INPUT_REWRITTEN)
        for url in _SOURCES:
            self._write_source(url)

    def with_files(self, specs: Sequence[Spec]) -> list[Spec]:
        done: dict[str, Spec] = {}
        for spec in specs:
            parents = [done[name] for name in spec.after if name in done]
            made = [
                output for parent in parents for output in parent.outputs if not output.optional
            ]
            if made or self._rng.random() < self.share:
                spec = replace(spec, inputs=self._inputs(made), outputs=self._outputs(spec.name))
            done[spec.name] = spec
        return list(done.values())

    def _inputs(self, made: Sequence[Output]) -> tuple[Input, ...]:
        inputs = self._rng.sample(_INPUTS, self._rng.choice([0, 1, 1, 2]))
        inputs += [Input("parent", output.url) for output in made[:1]]
        if self._rng.random() < 0.06:
            self._history.fault(Fault.INPUT_MISSING)
            inputs.append(_MISSING_INPUT)
        return tuple(inputs)

    def _outputs(self, name: str) -> tuple[Output, ...]:
        rng, store = self._rng, self._store
        places = [("report", "/results"), ("out", "/results"), ("out", "s3://results")]
        chosen = rng.sample(places, rng.choice([0, 1, 1, 2, 2]))
        outputs = [Output(path, f"{top}/{name}/{path}") for path, top in chosen]
        for output in outputs:
            if rng.random() < 0.5:
                store.write(joined(output.url, "a" if output.path == "out" else ""), b"older")
            if rng.random() < 0.08 and not output.url.startswith(BUCKET):
                store.unwritable.add(output.url)
        if rng.random() < 0.12:
            outputs.append(Output(_NEVER_WRITTEN, f"/results/{name}/absent", rng.random() < 0.5))
            if not outputs[-1].optional:
                self._history.fault(Fault.OUTPUT_MISSING)
        return tuple(outputs)

    def _write_source(self, url: str) -> None:
        self._store.write(url, f"{self._rng.getrandbits(64):016x}".encode().ljust(_SOURCES[url]))


class StagingChecker:
    """Checks the files that commands really found and that destinations really hold.

    It sees every write to the store, so a file that is torn for only an instant is noticed too.
    """

    def __init__(self, store: ModelStore, truth: GroundTruth, disk: Disk, history: History) -> None:
        self._store = store
        self._truth = truth
        self._disk = disk
        self._history = history
        self._require = truth.require
        self._replaced_at: defaultdict[str, dict[bytes, float]] = defaultdict(dict)
        """By URL: each version that the file has had, and when it ceased to have it."""
        self._writers: dict[str, tuple[str, str]] = {}
        """By URL: the container whose output that file is, and its path in the work directory."""
        self._published: set[str] = set()
        """Attempts."""
        self._troubled: set[str] = set()
        """URLs for which a call has failed."""
        store.on_write = self._written
        store.on_fault = self._note_fault

    def run_started(self, run: CommandRun, attempt: Attempt) -> None:
        """Each file must be a version that the store held at some time since the lock."""
        spec, uuid = run.job.spec, run.job.container_uuid
        locked_at = attempt.locked_at - TIME_OF_DAY_AT_0
        allowed: dict[str, list[bytes]] = {}
        for entry in spec.inputs:
            if entry.url is None:
                allowed[entry.path] = [(entry.content or "").encode()]
                continue
            names = below(self._store.files, entry.url)
            self._require(names or entry.optional, f"{uuid} started without its input {entry.url}")
            for name in names:
                versions = self._replaced_at[joined(entry.url, name)]
                current = [data for data, until in versions.items() if until >= locked_at]
                allowed[joined(entry.path, name)] = current
        for path in allowed | dict(run.inputs):
            found = run.inputs.get(path)
            right = found in allowed.get(path, ())
            self._require(right, f"{uuid} started with a wrong input: {path} is {found!r}")
        for output in spec.outputs:
            for name in below(run.outputs, output.path):
                self._writers[joined(output.url, name)] = uuid, joined(output.path, name)

    def check_stored(self, container: Container, attempt: Attempt, cancelled: bool) -> None:
        """Call it once the attempt's result is on disk, and its node may forget the files."""
        uuid, result, run = container.uuid, attempt.result, self._run_of(container.uuid, attempt)
        if result is None or run is None:
            return
        last = container.state.final and attempt.id == container.attempts[-1].id
        ran_to_its_end = result.outcome in (Outcome.EXITED, Outcome.STAGING_FAILED)
        if ran_to_its_end and not last:
            published = attempt.id in self._published
            self._require(not published, f"{uuid} stored outputs, yet was tried again")
        # A cancel makes an attempt the last one, even after it was passed over for a retry.
        due = ran_to_its_end and last and not (cancelled and result.exit_code)
        collected = {one.url: (one.files, one.size_bytes) for one in result.collected}
        for output in container.spec.outputs:
            tree = below(run.outputs, output.path)
            if output.url in collected:
                totals = len(tree), sum(map(len, tree.values()))
                true = (
                    below(self._store.files, output.url) == tree and collected[output.url] == totals
                )
                self._require(true, f"{uuid} lists {output.url}, which is not what it wrote")
            elif due and self._cannot_be_stored(output):
                failed = result.outcome is not Outcome.EXITED or result.exit_code
                self._require(failed, f"{uuid} succeeded without its output {output.url}")
            elif due and tree:
                self._require(False, f"{uuid} lost its output {output.url}: {result.message}")

    def explains_failure(self, container: Container) -> bool:
        """Whether it had a true cause to end as `staging_failed`."""
        if container.exit_code is not None:
            return any(map(self._cannot_be_stored, container.spec.outputs))
        return any(
            (entry == _MISSING_INPUT) or any(url.startswith(entry.url) for url in self._troubled)
            for entry in container.spec.inputs
            if entry.url is not None
        )

    def check_no_inputs_left(self, machine: Machine, uuid: str, attempt: Attempt) -> None:
        """Call it once an attempt on a healthy machine is closed on disk."""
        left = attempt.id in machine.files.staged
        self._require(not left, f"{uuid} left its unused inputs on {machine.id}")

    def check_no_outputs_left(self, machine: Machine) -> None:
        """Call it for a healthy machine that the dispatcher is about to give back."""
        left = list(machine.files.outputs)
        self._require(not left, f"{machine.id} was left with the outputs of {left}")

    def close(self) -> None:
        for label in self._store.drafts:
            runs = (run for runs in self._truth.runs.values() for run in runs)
            uuid = next(r.job.container_uuid for r in runs if label.startswith(r.job.attempt_id))
            self._require(False, f"{uuid} left the draft {label}")

    def _cannot_be_stored(self, output: Output) -> bool:
        if output.path == _NEVER_WRITTEN:
            return not output.optional
        return output.url in self._store.unwritable

    def _run_of(self, uuid: str, attempt: Attempt) -> CommandRun | None:
        return next((r for r in self._truth.runs[uuid] if r.job.attempt_id == attempt.id), None)

    def _written(self, url: str, data: bytes) -> None:
        versions = self._replaced_at[url]
        if versions:
            versions[max(versions, key=versions.__getitem__)] = now()
        versions[data] = math.inf
        if url not in self._writers:
            return
        uuid, path = self._writers[url]
        self._history.note(f"{uuid} really stores {url}")
        stored = self._disk.stored(uuid)
        run = self._run_of(uuid, stored.open_attempt) if stored and stored.open_attempt else None
        whole = run and run.ended_at is not None and data == run.outputs[path]
        self._require(whole, f"{uuid} tore {url}: {data!r} is no whole file of its open attempt")
        if run:
            self._published.add(run.job.attempt_id)

    def _note_fault(self, kind: str, url: str) -> None:
        fault = Fault(f"store: {kind}")
        self._history.fault(fault, url)
        if fault is not Fault.STORE_SLOW:
            self._troubled.add(url)
