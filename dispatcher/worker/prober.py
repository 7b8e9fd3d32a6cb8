"""Keeps asking one worker's node what it has. Probes are the truth; events only come sooner."""

import asyncio
import math
from typing import Protocol

import structlog

from dispatcher.model.instance import InstanceRecord, Intent
from dispatcher.worker.cloud import Cloud
from dispatcher.worker.node import AttemptStatus, Node, NodeError, Report
from dispatcher.worker.run import Run, Stage
from dispatcher.worker.states import BOOTING, UNKNOWN, WorkerState
from dispatcher.worker.timing import Alarm, backoff_s, now

log = structlog.get_logger()
SHORTEST_GAP_S = 0.1
LONGEST_GAP_WHILE_BOOTING_S = 2.0
BATCHES_PER_INTERVAL = 40
"""A probe for which we wake up alone costs twice as much CPU as one of a batch."""
BATCH_AHEAD_S = 0.025
"""How far a batch may run ahead of MaxProbesPerSecond."""
RUNS_MAX = 4096
"""Unknown ones included. Each costs us memory, and a faulty node may invent them without end."""


class Probed(Protocol):
    record: InstanceRecord
    state: WorkerState
    runs: dict[str, Run]

    @property
    def node(self) -> Node: ...
    @property
    def is_warm(self) -> bool: ...
    def found_unknown_attempt(self, status: AttemptStatus) -> None: ...
    def probe_answered(self, report: Report, boot_error: str | None) -> None: ...
    def probe_failed(self, failure: NodeError, silent_s: float) -> None: ...


class Prober:
    """Times one node's probes, never two at once, and matches each report with the runs.

    It changes nothing of the worker's: what it finds goes there as events.
    """

    def __init__(self, cloud: Cloud, worker: Probed) -> None:
        self.failures = 0
        """In a row."""
        self.answered_at: float | None = None
        self._cloud = cloud
        self._worker = worker
        self._alarm = Alarm()
        self._task: asyncio.Task[None] | None = None
        self._began_waiting_at = self._asked_at = now()
        self._released_meanwhile: set[str] = set()

    def start(self) -> None:
        if self._task is None:
            self.restart_timeout()
            self._task = self._cloud.context.tasks.spawn(self._run())

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    def hurry(self) -> None:
        self._alarm.ring()

    def restart_timeout(self) -> None:
        self._began_waiting_at = now()

    def released(self, attempt_id: str) -> None:
        """A report that is on its way may still list it, and it would look unknown."""
        self._released_meanwhile.add(attempt_id)

    async def _run(self) -> None:
        cloud = self._cloud
        while True:
            await cloud.probe_pace.wait(cloud.settings.max_probes_per_second, BATCH_AHEAD_S)
            began_at = now()
            self._alarm.reset()
            try:
                await self._probe()
            except NodeError as error:
                self._count("fail", began_at)
                self.failures += 1
                # A broken connection rings the alarm, and must not defeat the back-off.
                self._alarm.reset()
                # Measured to the probe's start, so that one try always begins past the deadline.
                silent_s = began_at - max(self.answered_at or 0, self._began_waiting_at)
                self._worker.probe_failed(error, silent_s)
            else:
                self._count("success", began_at)
            await self._pause()

    async def _pause(self) -> None:
        worker, cloud = self._worker, self._cloud
        gap_s = cloud.settings.probe_interval_s
        if worker.is_warm and (orphan_s := cloud.config.dispatch.orphan_timeout_s):
            gap_s = min(gap_s, orphan_s / 3)  # Only probes keep an empty VM from powering off.
        awaited = worker.state in (BOOTING, UNKNOWN)
        if awaited:
            gap_s = min(gap_s, LONGEST_GAP_WHILE_BOOTING_S)
        if self.failures:
            gap_s = backoff_s(self.failures, SHORTEST_GAP_S, gap_s)
        # The jitter spreads probes over the interval, and keeps them out of step with listings.
        jitter = cloud.context.rng.random() / 23
        if awaited or self.failures:
            due_at = now() + gap_s * (1 + jitter)
        else:
            # From request to request, so that slow answers do not stretch the interval.
            due_at = self._asked_at + gap_s * (1 - jitter)
            if math.isfinite(due_at):  # A replay has no interval.
                due_at -= math.remainder(due_at, gap_s / BATCHES_PER_INTERVAL)
        earliest_at = now() + min(gap_s, SHORTEST_GAP_S)
        await self._alarm.sleep(due_at - now())
        if now() < earliest_at:
            await asyncio.sleep(earliest_at - now())

    async def _probe(self) -> None:
        worker = self._worker
        boot_error = await self._boot_error()
        self._released_meanwhile.clear()
        # An attempt that starts after the request has left may be missing from the answer.
        awaited = [r for r in worker.runs.values() if r.stage in (Stage.DOUBTFUL, Stage.RUNNING)]
        self._asked_at = now()
        report = await worker.node.report(held=worker.record.intent is Intent.HOLD)
        self._match(report)
        listed = {status.attempt_id for status in report.attempts}
        for run in awaited:
            if run.attempt_id not in listed and run.stage is not Stage.OVER:
                run.observe(await worker.node.revoke(run.attempt_id))
        if boot_error and not worker.runs:
            raise boot_error
        if boot_error:
            # It may only have been silent until now, which is no reason to drain it.
            boot_error = await self._boot_error()
        if self.failures and self.answered_at is not None:
            log.info("it answers again", instance=worker.record.instance_id)
        self.failures = 0
        self.answered_at = now()
        worker.probe_answered(report, str(boot_error) if boot_error else None)

    async def _boot_error(self) -> NodeError | None:
        """An instance that we did not boot may have work on it, whatever its boot probe says."""
        worker = self._worker
        if worker.state in (BOOTING, UNKNOWN):
            try:
                await worker.node.boot_probe()
            except NodeError as error:
                if worker.state is BOOTING and worker.record.intent is not Intent.HOLD:
                    raise
                return error
        return None

    def _match(self, report: Report) -> None:
        worker = self._worker
        unknown = sum(status.attempt_id not in worker.runs for status in report.attempts)
        unknown -= len(self._released_meanwhile)
        if unknown > 0 and unknown + len(worker.runs) > RUNS_MAX:
            raise NodeError(f"it lists too many attempts that we did not start: {unknown:,} more")
        for status in report.attempts:
            if run := worker.runs.get(status.attempt_id):
                run.observe(status)
            elif status.attempt_id not in self._released_meanwhile:
                worker.found_unknown_attempt(status)

    def _count(self, outcome: str, began_at: float) -> None:
        self._cloud.context.stats.probe_s_by_outcome[outcome].observe(now() - began_at)
