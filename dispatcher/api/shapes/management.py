"""The replies that have the names and shapes of arvados-dispatch-cloud's."""

from datetime import datetime
from typing import Literal

from pydantic import ConfigDict, RootModel

from dispatcher.api.shapes.base import Shape
from dispatcher.model.container import State
from dispatcher.model.instance import Intent
from dispatcher.worker.states import WorkerState


class Health(Shape):
    health: Literal["OK", "ERROR"]
    error: str = ""


class GpuConstraints(Shape):
    stack: str
    driver_version: str
    hardware_target: list[str]
    device_count: int
    vram: int


class RuntimeConstraints(Shape):
    ram: int
    vcpus: int
    keep_cache_ram: int
    keep_cache_disk: int
    gpu: GpuConstraints


class SchedulingParameters(Shape):
    preemptible: bool
    supervisor: bool


class QueuedContainer(Shape):
    uuid: str
    state: State
    priority: int
    container_image: str
    created_at: datetime
    runtime_constraints: RuntimeConstraints
    scheduling_parameters: SchedulingParameters


class InstanceResources(Shape):
    VCPUs: int
    RAM: int
    Scratch: int
    GPUs: int
    GPUVRAM: int


class GpuFeatures(Shape):
    Stack: str
    DriverVersion: str
    HardwareTarget: str
    DeviceCount: int
    VRAM: int


class InstanceType(Shape):
    ProviderType: str
    VCPUs: int
    RAM: int
    IncludedScratch: int
    AddedScratch: int
    Price: float
    Preemptible: bool
    GPU: GpuFeatures


class QueueEntry(Shape):
    container: QueuedContainer
    instance_resources: InstanceResources
    instance_types: list[InstanceType]
    first_seen_at: datetime
    scheduling_status: str


class QueueEntries(Shape):
    items: list[QueueEntry]


class InstanceView(Shape):
    instance: str
    address: str
    price: float
    arvados_instance_type: str
    provider_instance_type: str
    last_container_uuid: str
    last_busy: datetime
    running_container_uuids: list[str] | None
    worker_state: WorkerState
    idle_behavior: Intent


class InstanceViews(Shape):
    items: list[InstanceView]


class OpenRequest(Shape):
    RequestID: str
    Method: str
    Host: str
    URL: str
    RemoteAddr: str
    XForwardedFor: str
    Elapsed: float


class OpenRequests(RootModel[list[OpenRequest]]):
    model_config = ConfigDict(defer_build=True)


class MetricFamily(Shape):
    """Each metric is in the JSON form of Prometheus's protobuf message, Metric."""

    name: str
    help: str
    type: Literal["GAUGE", "COUNTER", "SUMMARY"]
    metric: list[dict[str, object]]


class MetricFamilies(RootModel[list[MetricFamily]]):
    model_config = ConfigDict(defer_build=True)
