"""Keeps asking one worker's node what it has. Probes are the truth; events only come sooner."""

import asyncio
import math
from typing import TYPE_CHECKING

import structlog

from dispatcher.model.instance import Intent
from dispatcher.worker import findings
from dispatcher.worker.node import NodeError, Phase, Report
from dispatcher.worker.run import Stage
from dispatcher.worker.states import BOOTING, UNKNOWN
from dispatcher.worker.timing import Alarm, backoff_s, now

if TYPE_CHECKING:
    from dispatcher.worker.worker import Worker

log = structlog.get_logger()
SHORTEST_GAP_S = 0.1
LONGEST_GAP_WHILE_BOOTING_S = 2.0
BATCHES_PER_INTERVAL = 40
"""A probe for which we wake up alone costs twice as much CPU as one of a batch."""
BATCH_AHEAD_S = 0.025
"""How far a batch may run ahead of MaxProbesPerSecond."""
RUNS_WITH_STRANGERS_MAX = 4096
"""Each costs us memory and requests, and a faulty node may invent them without end."""


class Prober:
    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self.alarm = Alarm()
        self.failures = 0
        """In a row."""
        self.answered_at: float | None = None
        self.began_waiting_at = now()
        self.released_meanwhile: set[str] = set()
        self._asked_at = now()

    async def run(self) -> None:
        """One loop for each worker, so never two probes at once."""
        worker = self._worker
        while True:
            await worker.fleet.probe_pace.wait(worker.settings.max_probes_per_second, BATCH_AHEAD_S)
            began_at = now()
            self.alarm.reset()
            try:
                await self._probe()
            except NodeError as error:
                self._count("fail", began_at)
                self.failures += 1
                # A broken connection rings the alarm, and must not defeat the back-off.
                self.alarm.reset()
                # Measured to the probe's start, so that one try always begins past the deadline.
                silent_s = began_at - max(self.answered_at or 0, self.began_waiting_at)
                findings.probe_failed(worker, error, silent_s)
            else:
                self._count("success", began_at)
            await self._pause()

    async def _pause(self) -> None:
        worker = self._worker
        gap_s = worker.settings.probe_interval_s
        if worker.is_warm and (orphan_s := worker.fleet.config.dispatch.orphan_timeout_s):
            gap_s = min(gap_s, orphan_s / 3)  # Only probes keep an empty VM from powering off.
        awaited = worker.state in (BOOTING, UNKNOWN)
        if awaited:
            gap_s = min(gap_s, LONGEST_GAP_WHILE_BOOTING_S)
        if self.failures:
            gap_s = backoff_s(self.failures, SHORTEST_GAP_S, gap_s)
        # The jitter spreads probes over the interval, and keeps them out of step with listings.
        jitter = worker.context.rng.random() / 23
        if awaited or self.failures:
            due_at = now() + gap_s * (1 + jitter)
        else:
            # From request to request, so that slow answers do not stretch the interval.
            due_at = self._asked_at + gap_s * (1 - jitter)
            if math.isfinite(due_at):  # A replay has no interval.
                due_at -= math.remainder(due_at, gap_s / BATCHES_PER_INTERVAL)
        earliest_at = now() + min(gap_s, SHORTEST_GAP_S)
        await self.alarm.sleep(due_at - now())
        if now() < earliest_at:
            await asyncio.sleep(earliest_at - now())

    async def _probe(self) -> None:
        worker = self._worker
        boot_error = await self._boot_error()
        self.released_meanwhile.clear()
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
        if self.failures and self.answered_at is not None:
            log.info("it answers again", instance=worker.record.instance_id)
        self.failures = 0
        self.answered_at = now()
        findings.probe_answered(worker, report, str(boot_error) if boot_error else None)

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
        unknown -= len(self.released_meanwhile)
        if unknown > 0 and unknown + len(worker.runs) > RUNS_WITH_STRANGERS_MAX:
            raise NodeError(f"it lists too many attempts that we did not start: {unknown:,} more")
        for status in report.attempts:
            if run := worker.runs.get(status.attempt_id):
                run.observe(status)
            elif status.attempt_id not in self.released_meanwhile:
                findings.found_stranger(worker, status, alive=status.phase is not Phase.FINISHED)

    def _count(self, outcome: str, began_at: float) -> None:
        self._worker.context.stats.probe_s_by_outcome[outcome].observe(now() - began_at)
