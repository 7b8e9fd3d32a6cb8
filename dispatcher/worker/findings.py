"""What follows for a worker from each probe: it is ready, it is drained, or it is given up."""

from typing import TYPE_CHECKING

import structlog

from dispatcher.model.instance import Intent
from dispatcher.model.resources import Resources
from dispatcher.worker.node import AttemptStatus, FirstBootFailed, NodeError, Report
from dispatcher.worker.run import Stage
from dispatcher.worker.states import BOOTING, SHUTDOWN, UNKNOWN
from dispatcher.worker.timing import now

if TYPE_CHECKING:
    from dispatcher.worker.worker import Worker

log = structlog.get_logger()


def probe_answered(worker: "Worker", report: Report, boot_error: str | None) -> None:
    if worker.state is SHUTDOWN:
        return
    was_open = worker.takes_work
    worker.problem = None
    _note_disk(worker, report.low_disk)
    if worker.state in (BOOTING, UNKNOWN):
        _became_ready(worker, report)
    if report.preempted is not None:
        worker.had_notice = True
        worker.drain(f"the cloud is taking it back: {report.preempted}")
    if report.broken is not None:
        worker.drain(f"the node says that it is broken: {report.broken}")
    if boot_error is not None:
        worker.drain(f"it has containers but fails its boot probe: {boot_error}")
    worker.review()
    if worker.takes_work != was_open:
        worker.fleet.room_changed(worker)


def probe_failed(worker: "Worker", failure: NodeError, silent_s: float) -> None:
    error = str(failure)
    if worker.state is BOOTING and error != worker.problem and worker.has_node:
        log.info("not ready yet", instance=worker.record.instance_id, cause=error)
    worker.problem = error
    if worker.prober.failures == 1:
        if worker.state is not BOOTING and worker.has_node:
            log.warning("probe failed", instance=worker.record.instance_id, error=error)
        worker.fleet.room_changed(worker)
        worker.fleet.fell_silent(worker)
    # Giving up an owned machine would not stop what runs on it.
    if worker.record.intent is Intent.HOLD or worker.record.owned:
        return
    if worker.state in (BOOTING, UNKNOWN) and not worker.may_be_busy:
        hopeless = isinstance(failure, FirstBootFailed)
        if hopeless or silent_s >= worker.settings.timeout_booting_s:
            reason = error if hopeless else f"not ready within TimeoutBooting: {error}"
            if worker.state is BOOTING:
                worker.fleet.buyer.boot_failed(worker, reason)
            worker.shut_down(reason, boot_outcome="failure")
    elif silent_s >= worker.settings.timeout_probe_s:
        if worker.instance is None:
            # The silence is the cloud's: with no address, the node has not been asked.
            worker.fleet.lister.ask_about(worker)
        elif worker.fleet.may_give_up_on(worker):
            worker.shut_down(f"no answer within TimeoutProbe: {error}")


def found_stranger(worker: "Worker", status: AttemptStatus, alive: bool) -> None:
    # Its size is unknown, so while it lives it has the whole instance.
    need = worker.instance_type.size if alive else Resources()
    run = worker.add_run(status.attempt_id, status.container_uuid, need, Stage.DOUBTFUL)
    run.observe(status)
    worker.fleet.listener.found_stranger(run)


def _note_disk(worker: "Worker", shortage: str | None) -> None:
    was_low = worker.low_disk
    worker.low_disk = f"it is low on disk: {shortage}" if shortage else None
    if bool(was_low) != bool(shortage):
        worker.note(worker.low_disk or "its disk has room again")
        if shortage:
            log.warning("low on disk", instance=worker.record.instance_id, cause=shortage)
        else:
            log.info("its disk has room again", instance=worker.record.instance_id)
        worker.fleet.room_changed(worker)


def _became_ready(worker: "Worker", report: Report) -> None:
    if worker.record.ready_at is None:
        worker.change_record(ready_at=worker.context.clock())
    if worker.state is BOOTING:
        stats = worker.context.stats
        stats.boot_outcomes["success"] += 1
        worker.fleet.buyer.booted(now() - worker.appeared_at)
        stats.time_to_ready_s.observe(now() - (worker.first_ssh_at or now()))
    worker.move("adopted" if worker.runs else "probed", "it answered its first probe")
    worker.fleet.became_ready(worker, report.ram_bytes)
    worker.fleet.rollout.booted(worker, report.broken or worker.low_disk)
