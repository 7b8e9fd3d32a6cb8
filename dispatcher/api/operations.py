"""What each route takes and gives, for the OpenAPI document."""

from dataclasses import dataclass

from aiohttp.typedefs import Handler
from pydantic import BaseModel

from dispatcher.api import management
from dispatcher.api.intake import requests
from dispatcher.api.intake.specs import NewContainer
from dispatcher.api.monitoring import metrics
from dispatcher.api.native import (
    check,
    containers,
    cost,
    environments,
    events,
    instances,
    interactive,
    limits,
    logs,
    maintenance,
    placement,
    submissions,
    transfers,
)
from dispatcher.api.shapes import base, fleet
from dispatcher.api.shapes import containers as work
from dispatcher.api.shapes import environments as pools
from dispatcher.api.shapes import maintenance as modes
from dispatcher.api.shapes import management as arvados
from dispatcher.api.shapes import placement as room
from dispatcher.api.shapes import transfers as places
from dispatcher.api.shapes.status import Status
from dispatcher.api.status import routes as status

Model = type[BaseModel]

JSON = "application/json"
BYTES = "application/octet-stream"
EVENTS = "text/event-stream"


@dataclass(frozen=True, slots=True)
class Operation:
    summary: str
    query: Model | None = None
    needs: tuple[str, ...] = ()
    """Required parameters of the query that no model checks."""
    body: Model | None = None
    body_required: bool = True
    takes_list: bool = False
    takes_bytes: bool = False
    idempotent: bool = False
    reply: Model | str | None = None
    """The shape of a JSON reply, or else its media type."""
    reply_headers: tuple[str, ...] = ()
    status: int = 200
    note: str = ""
    """More than the summary says, in Markdown. A link starts at docs/."""


def _order(summary: str, subject: str, note: str = "") -> Operation:
    return Operation(summary, requests.Cancellation, needs=(subject,), note=note)


OPERATIONS: dict[Handler, Operation] = {
    check.check: Operation(
        "Compare the stored state with the clouds and the nodes",
        reply=fleet.Findings,
        note="See [`check`](operations.md#check).",
    ),
    check.fix: Operation("Reconcile them, and report what still differs", reply=fleet.Findings),
    containers.submit: Operation(
        "Submit one container or a list, all or nothing",
        placement.SubmitQuery,
        body=NewContainer,
        takes_list=True,
        idempotent=True,
        reply=work.Containers,
        note="See [submitting](api.md#submitting), [the fields](containers.md#fields), "
        "[limits](batches.md#submissions) and [strategies](placement.md#strategies).",
    ),
    containers.search: Operation("List containers", requests.ListQuery, reply=work.ContainerPage),
    containers.show: Operation(
        "Show a container, or wait for its end", requests.ShowQuery, reply=work.Container
    ),
    containers.update: Operation(
        "Change priority or resources",
        body=requests.Change,
        reply=work.Container,
        note="`scratch` and `gpus` change only while it is Queued; the rest [also while it "
        "runs](cores.md#resizing).",
    ),
    containers.cancel: Operation(
        "Cancel a container",
        requests.Cancellation,
        body=requests.Cancellation,
        body_required=False,
        reply=work.Container,
        note="One that runs stays Running until it has ended; a final one is unchanged.",
    ),
    logs.read_log: Operation(
        "Read a log, live or stored",
        requests.LogQuery,
        reply=BYTES,
        reply_headers=("Crunch-Attempt",),
        note="See [logs](api.md#logs).",
    ),
    interactive.converse: Operation(
        "Reach into a running container, by WebSocket",
        status=101,
        note="See [the messages](interactive.md#the-websocket-routes).",
    ),
    interactive.list_ports: Operation(
        "List a running container's ports",
        reply=work.Ports,
        note="[Where its node serves each](sandboxes.md#ports); 409 until its command runs.",
    ),
    events.stream_events: Operation(
        "Follow changes", requests.EventQuery, reply=EVENTS, note="See [events](api.md#events)."
    ),
    instances.list_instances: Operation(
        "List workers, with their history", reply=fleet.Instances, note="Oldest first."
    ),
    instances.show: Operation("Show a worker, even one that is gone", reply=fleet.InstanceDetail),
    cost.show: Operation(
        "Report where the VMs' bill went",
        cost.CostQuery,
        reply=fleet.CostReport,
        note="See [the formats](cost.md#formats).",
    ),
    environments.list_environments: Operation(
        "List environments, and how warm each is",
        reply=pools.Environments,
        note="See [the fields](environments.md#seeing-it).",
    ),
    limits.show: Operation(
        "Show the price cap and the budgets",
        reply=fleet.Limits,
        note="See [the fields](budgets.md#where-they-stand).",
    ),
    maintenance.show: Operation(
        "Say whether it is paused, and empty",
        reply=modes.Maintenance,
        note="See [the fields](maintenance.md#over-http).",
    ),
    maintenance.change: Operation(
        "Pause, drain or resume it all", body=maintenance.ModeChange, reply=modes.Maintenance
    ),
    placement.capacity: Operation(
        "Say how many of a shape fit, or give a plan",
        placement.CapacityQuery,
        reply=room.Capacity,
        note="See [capacity](placement.md#capacity).",
    ),
    status.show: Operation(
        "Say what runs, what waits and why, and what is wrong",
        reply=Status,
        note="See [monitoring](monitoring.md).",
    ),
    submissions.search: Operation(
        "List submissions",
        submissions.PageQuery,
        reply=work.SubmissionPage,
        note="Newest first. A `name` is its first few containers' names.",
    ),
    submissions.show: Operation("Show a submission", reply=work.Submission),
    submissions.cancel: Operation(
        "Cancel a submission",
        requests.Cancellation,
        body=requests.Cancellation,
        body_required=False,
        reply=work.Submission,
    ),
    submissions.rerun: Operation(
        "Run again what did not succeed",
        body=submissions.Rerun,
        body_required=False,
        idempotent=True,
        reply=work.Containers,
        note="[The new containers](batches.md#reruns), each with `rerun_of`; none if all had "
        "succeeded. 409 if it cannot be rerun.",
    ),
    transfers.list_roots: Operation("List the storage roots that are folders", reply=places.Roots),
    transfers.create: Operation(
        "Make room for the files of a `run`", transfers.Room, reply=places.Area
    ),
    transfers.release: Operation("Give that room up", reply=base.Nothing),
    transfers.upload: Operation(
        "Upload an input", needs=("path",), takes_bytes=True, reply=base.Nothing
    ),
    transfers.download: Operation("Download outputs", body=transfers.Wanted, reply=BYTES),
    management.health: Operation(
        "Say whether all is well",
        reply=arvados.Health,
        note="200 even if it is not, so a monitor must read the body.",
    ),
    management.list_containers: Operation(
        "List unfinished containers",
        reply=arvados.QueueEntries,
        note="Running, Locked, then Queued; by priority, then age. Fractions of a vCPU are "
        "rounded up.",
    ),
    management.show_container: Operation(
        "Show an unfinished one",
        needs=("container_uuid",),
        reply=arvados.QueueEntry,
        note="404 once it is final.",
    ),
    management.kill_container: _order(
        "Cancel a container on an instance", "container_uuid", note="404 unless it is on one."
    ),
    management.list_instances: Operation(
        "List instances",
        reply=arvados.InstanceViews,
        note="By id. One in `hold` shows as `idle`, with `idle_behavior: hold`.",
    ),
    management.set_intent: _order(
        "Hold, drain or use an instance",
        "instance_id",
        note="See [the intents](architecture.md#workers).",
    ),
    management.kill_instance: _order(
        "Destroy an instance", "instance_id", note="At once, even if it is held or busy."
    ),
    management.list_requests: Operation(
        "List requests in flight",
        reply=arvados.OpenRequests,
        note="Newest first. `URL` has no query, and `Elapsed` is in seconds.",
    ),
    metrics.text_metrics: Operation(
        "Metrics for Prometheus",
        reply="text/plain",
        note="See [the metrics](reference/metrics.md).",
    ),
    metrics.json_metrics: Operation("Metrics as JSON", reply=arvados.MetricFamilies),
}
