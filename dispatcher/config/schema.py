"""Every key of the config. Names are Arvados's, but for those under `Dispatch`."""

from collections.abc import Callable, Mapping
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from crunch_run import log_cap
from dispatcher.config.arvados_sections import ApiSettings, PostgresSettings, ServiceSettings
from dispatcher.config.engines import Mounts, NodeText
from dispatcher.config.environments import Environments
from dispatcher.config.fields import (
    Address,
    AnyArchName,
    AnyCase,
    Count,
    Directory,
    DiskSize,
    File,
    Host,
    Interval,
    Mark,
    PemFile,
    Port,
    PositiveCount,
    PrivateKey,
    Section,
    Timer,
    Token,
    UnlessEstimated,
    UserName,
    VariableName,
    default_known_hosts,
    without_sample,
)
from dispatcher.config.paths import default_state_dir
from dispatcher.config.queue import QueuePlace
from dispatcher.config.registries import Registries
from dispatcher.config.storage import S3Settings, StorageRoot, TransferSettings
from dispatcher.config.tes import TesSettings
from dispatcher.config.users import ForSomeUsers, Users
from dispatcher.config.validation import Duration, Size
from dispatcher.model import type_labels
from dispatcher.model.instance_type import InstanceType

LOCAL_CLUSTER = "local"
LOOPBACK = "loopback"
STATIC = "static"

Engine = Literal["process", "docker", "podman", "apptainer", "singularity"]
LogLevel = Literal["trace", "debug", "info", "warn", "warning", "error", "fatal", "panic"]


class BastionSettings(Section):
    address: Host = Field(alias="Address", description="HOST, or HOST:PORT.")
    user: UserName = Field(alias="User", description="Whose authorized_keys has our public key.")
    known_hosts: File = Field(
        default_factory=default_known_hosts,
        alias="KnownHosts",
        description="The file that vouches for its host key.",
    )


class CloudSettings(Section):
    driver: Annotated[str, AnyCase] = Field(
        default=LOOPBACK, alias="Driver", min_length=1, description="Where instances come from."
    )
    driver_parameters: Annotated[dict[str, Any], Mark.CLOUD_ONLY] = Field(
        default={}, alias="DriverParameters", repr=False, description="The driver's own settings."
    )
    image_id: Annotated[str, Mark.CLOUD_ONLY, Mark.VM_ONLY] = Field(
        default="", alias="ImageID", description="The image that instances boot."
    )
    root_disk_bytes: Annotated[DiskSize, Mark.CLOUD_ONLY, Mark.VM_ONLY] = Field(
        default=0, alias="RootDiskSize", description="The root disk; 0 leaves it to the image."
    )
    bastion: Annotated[BastionSettings | None, Mark.CLOUD_ONLY] = Field(
        default=None, alias="Bastion", description="The host through which instances are reached."
    )
    ssh_port: Annotated[Port, Mark.CLOUD_ONLY] = Field(
        default=22, alias="SSHPort", description="A port number or service name."
    )
    boot_probe_command: str = Field(
        default="! cat /var/lib/crunch-dispatch/not-ready 2>/dev/null",
        alias="BootProbeCommand",
        description="Succeeds once an instance has booted. For loopback and static, `true`.",
    )
    instance_init_command: Annotated[str, Mark.CLOUD_ONLY, Mark.VM_ONLY, Mark.SECRET] = Field(
        default="",
        alias="InstanceInitCommand",
        repr=False,
        description="Shell commands to add to the first-boot script.",
    )
    deploy_public_key: Annotated[bool, Mark.CLOUD_ONLY, Mark.VM_ONLY] = Field(
        default=True, alias="DeployPublicKey", description="Give our public key to new instances."
    )
    tag_key_prefix: str = Field(
        default="Arvados", alias="TagKeyPrefix", description="Starts the name of each of our tags."
    )
    resource_tags: Annotated[dict[str, str], BeforeValidator(without_sample)] = Field(
        default={}, alias="ResourceTags", description="More tags for each instance."
    )
    sync_interval_s: Timer = Field(
        default=60.0, alias="SyncInterval", description="Time between listings of the cloud."
    )
    probe_interval_s: Timer = Field(
        default=10.0, alias="ProbeInterval", description="Time between probes of one instance."
    )
    max_probes_per_second: Annotated[Count, Mark.ZERO_IS_DEFAULT] = Field(
        default=1000, alias="MaxProbesPerSecond", description="Limit on probes of all instances."
    )
    timeout_idle_s: Timer = Field(
        default=60.0,
        alias="TimeoutIdle",
        description="An instance that is idle this long is shut down. Unset, the policy chooses.",
    )
    timeout_booting_s: Timer = Field(
        default=600.0,
        alias="TimeoutBooting",
        description="An instance that has not booted by then is shut down.",
    )
    timeout_probe_s: Timer = Field(
        default=600.0,
        alias="TimeoutProbe",
        description="An instance that is silent this long is shut down.",
    )
    timeout_shutdown_s: Timer = Field(
        default=10.0, alias="TimeoutShutdown", description="Time before a destroy is repeated."
    )
    timeout_stale_run_lock_s: Timer = Field(
        default=5.0,
        alias="TimeoutStaleRunLock",
        description="An instance with a stale run lock this old is drained.",
    )
    timeout_signal_s: Timer = Field(
        default=5.0,
        alias="TimeoutSignal",
        description="Time before a request to kill a container is repeated.",
    )
    timeout_term_s: Timer = Field(
        default=120.0,
        alias="TimeoutTERM",
        description="If a killed container lives this long, its instance is drained.",
    )
    max_cloud_ops_per_second: Count = Field(
        default=20,
        alias="MaxCloudOpsPerSecond",
        description="Limit on calls to the cloud; 0 for none.",
    )
    max_concurrent_instance_create_ops: Count = Field(
        default=32,
        alias="MaxConcurrentInstanceCreateOps",
        description="Limit on creates in flight; 0 for none.",
    )
    max_instances: Count = Field(
        default=64,
        alias="MaxInstances",
        description="Limit on instances, with those on order; 0 for none.",
    )
    max_running_containers_per_instance: Count = Field(
        default=0,
        alias="MaxRunningContainersPerInstance",
        description="Limit on containers that share an instance; 0 for none.",
    )
    initial_quota_estimate: Count = Field(
        default=0,
        alias="InitialQuotaEstimate",
        description="A first guess at the cloud's quota; 0 for MaxInstances.",
    )
    enable: Annotated[bool, Mark.UNUSED] = Field(
        default=False, alias="Enable", description="Arvados's switch for cloud dispatch."
    )
    deploy_runner_binary: Annotated[str, Mark.ARVADOS_ONLY] = Field(
        default="/proc/self/exe",
        alias="DeployRunnerBinary",
        description="The file to upload as Arvados's runner.",
    )
    deploy_runner_directory: Annotated[str, Mark.ARVADOS_ONLY] = Field(
        default="/tmp/arvados-crunch-run",
        alias="DeployRunnerDirectory",
        description="Where Arvados's runner is uploaded.",
    )
    poll_interval_s: Annotated[Timer, Mark.ARVADOS_ONLY] = Field(
        default=10.0, alias="PollInterval", description="Time between polls of Arvados's queue."
    )
    supervisor_fraction: Annotated[float, Mark.ARVADOS_ONLY] = Field(
        default=0.5,
        alias="SupervisorFraction",
        ge=0,
        description="The share of instances for Arvados's workflow runners.",
    )

    @field_validator("boot_probe_command")
    @classmethod
    def _empty_probe_passes(cls, command: str) -> str:
        return command if command.strip() else "true"


class ContainerSettings(Section):
    cloud_vms: CloudSettings = Field(
        default_factory=CloudSettings,
        alias="CloudVMs",
        description="The cloud, and the pool's timers and limits.",
    )
    dispatch_private_key: PrivateKey = Field(
        default="",
        alias="DispatchPrivateKey",
        repr=False,
        description="The SSH key, or a file with it. Unset, one is made in StateDir.",
    )
    runtime_engine: Annotated[Engine | None, AnyCase] = Field(
        default=None, alias="RuntimeEngine", description="What runs containers that have an image."
    )
    reserve_extra_ram_bytes: Size = Field(
        default=256 * 2**20,
        alias="ReserveExtraRAM",
        description="Added to the RAM of each container.",
    )
    maximum_price_factor: float | None = Field(
        default=None,
        alias="MaximumPriceFactor",
        description="Use no type dearer than this times the cheapest that fits.",
    )
    preemptible_price_factor: float = Field(
        default=0.0,
        alias="PreemptiblePriceFactor",
        ge=0,
        le=1000,
        description="Above 0, adds NAME.preemptible for each type, at this times its price.",
    )
    max_dispatch_attempts: PositiveCount = Field(
        default=10,
        alias="MaxDispatchAttempts",
        description="Attempts for a container whose instances fail.",
    )
    stale_lock_timeout_s: Annotated[Duration, Mark.ARVADOS_ONLY] = Field(
        default=60.0,
        alias="StaleLockTimeout",
        description="When to release old locks in Arvados's queue.",
    )
    crunch_run_command: Annotated[str, Mark.ARVADOS_ONLY] = Field(
        default="crunch-run",
        alias="CrunchRunCommand",
        description="Arvados's runner, if none is uploaded.",
    )
    crunch_run_arguments_list: Annotated[tuple[str, ...], Mark.ARVADOS_ONLY] = Field(
        default=(),
        alias="CrunchRunArgumentsList",
        description="More arguments for Arvados's runner.",
    )
    local_keep_blob_buffers_per_vcpu: Annotated[Count, Mark.ARVADOS_ONLY] = Field(
        default=0, alias="LocalKeepBlobBuffersPerVCPU", description="Buffers for Arvados's storage."
    )

    @field_validator("maximum_price_factor")
    @classmethod
    def _cheapest_is_always_allowed(cls, factor: float | None) -> float | None:
        return None if factor is None else max(factor, 1.0)


class GpuSettings(Section):
    stack: Annotated[Literal["", "cuda", "rocm"], AnyCase] = Field(
        default="", alias="Stack", description="cuda or rocm."
    )
    driver_version: str = Field(default="", alias="DriverVersion", description="Such as 12.4.")
    hardware_target: str = Field(
        default="", alias="HardwareTarget", description="Such as 9.0 or gfx1100."
    )
    device_count: Count = Field(default=0, alias="DeviceCount", description="The number of GPUs.")
    vram_bytes: Size = Field(default=0, alias="VRAM", description="The memory of each GPU.")
    model: str = Field(default="", alias="Model", description="Such as A100.")


class TypeSettings(Section):
    provider_type: str = Field(
        default="",
        alias="ProviderType",
        description="The cloud's name for it. Unset, the same as ours.",
    )
    cloud: str = Field(default="", alias="Cloud", description="The cloud that sells it.")
    image_id: str = Field(default="", alias="ImageID", description="Unset, that of its cloud.")
    arch: Annotated[Literal["amd64", "arm64"], AnyArchName] = Field(
        default="amd64", alias="Arch", description="Its processor's architecture."
    )
    vcpus: PositiveCount = Field(alias="VCPUs", description="Virtual CPUs.")
    ram_bytes: Size = Field(alias="RAM", description="Memory.")
    usable_ram_bytes: Annotated[int | None, UnlessEstimated] = Field(
        default=None, alias="UsableRAM", description="What the kernel leaves of RAM."
    )
    root_disk_bytes: DiskSize = Field(
        default=0, alias="RootDiskSize", description="Unset, that of its cloud."
    )
    included_scratch_bytes: Size = Field(
        default=0, alias="IncludedScratch", description="Disk that comes with the type."
    )
    added_scratch_bytes: Size = Field(
        default=0, alias="AddedScratch", description="Disk to attach as well."
    )
    price: float = Field(default=0.0, alias="Price", ge=0, le=10**9, description="For one hour.")
    preemptible: bool = Field(
        default=False, alias="Preemptible", description="Whether it is bought as a spot instance."
    )
    gpu: GpuSettings = Field(default_factory=GpuSettings, alias="GPU", description="Its GPUs.")
    labels: dict[str, str] = Field(
        default={}, alias="Labels", description="What a container can ask for with `requires`."
    )

    @field_validator("labels", mode="before")
    @classmethod
    def _flags_as_text(cls, labels: object) -> object:
        if not isinstance(labels, dict):
            return labels
        return {k: str(v).lower() if isinstance(v, bool) else v for k, v in labels.items()}

    @field_validator("labels")
    @classmethod
    def _can_be_required(cls, labels: dict[str, str]) -> dict[str, str]:
        return type_labels.own(labels)

    @field_validator("ram_bytes", "usable_ram_bytes")
    @classmethod
    def _holds_something(cls, ram_bytes: int | None) -> int | None:
        if ram_bytes is not None and ram_bytes < 2**20:
            raise ValueError("must be at least 1MiB; a number with no unit is in bytes")
        return ram_bytes


class LogSettings(Section):
    log_level: Annotated[LogLevel, AnyCase] = Field(
        default="info", alias="LogLevel", description="The least level that is logged."
    )
    format: Annotated[Literal["json", "text", "plain"], AnyCase] = Field(
        default="json", alias="Format", description="The form of log lines, on stderr."
    )


class TlsSettings(Section):
    certificate: PemFile = Field(
        default=None,
        alias="Certificate",
        description="A file with the certificate chain. Turns on HTTPS.",
    )
    key: PemFile = Field(
        default=None, alias="Key", description="A file with the certificate's private key."
    )
    insecure: Annotated[bool, Mark.ARVADOS_ONLY] = Field(
        default=False,
        alias="Insecure",
        description="Do not check the certificate of Arvados's API.",
    )

    @model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("set both Certificate and Key, or neither")
        return self


class SpotSettings(Section):
    on_demand_fallback: bool = Field(
        default=True,
        alias="OnDemandFallback",
        description="Whether a preemptible container may move to an on-demand type.",
    )
    max_preemptions: PositiveCount = Field(
        default=3, alias="MaxPreemptions", description="It moves after this many preemptions."
    )
    max_wait_s: Duration = Field(
        default=600.0, alias="MaxWait", description="It moves after this long without capacity."
    )


class SecretSettings(ForSomeUsers):
    file: File = Field(alias="File", description="Holds the value; read when an attempt starts.")
    users: tuple[str, ...] = Field(
        default=(), alias="Users", description="Who may ask for it, beside the admin."
    )


class DispatchSettings(Section):
    listen: Address = Field(
        default=("127.0.0.1", 9006),
        alias="Listen",
        description="HOST:PORT of the HTTP API. Port 0 takes any free one.",
    )
    state_dir: Directory = Field(
        default_factory=default_state_dir,
        alias="StateDir",
        description="Holds the queue, the logs, the SSH key and loopback instances.",
    )
    queue: QueuePlace = Field(
        default="sqlite", alias="Queue", repr=False, description="Or arvados, or a PostgreSQL URL."
    )
    lease_s: Duration = Field(
        default=10.0,
        alias="Lease",
        ge=1,
        le=3600,
        description="On PostgreSQL, how long a silent leader keeps a standby waiting.",
    )
    max_price_per_hour: float = Field(
        default=0.0,
        alias="MaxPricePerHour",
        ge=0,
        le=10**9,
        description="The most that all bought instances together may cost. 0 is no limit.",
    )
    users: Users = Field(default={}, alias="Users", description="Who else may submit, by name.")
    aging_s: Duration | None = Field(
        default=None, alias="Aging", description="The wait that adds 1 to a priority; 0 for never."
    )
    isolation: Annotated[Literal["none", "user"], AnyCase] = Field(
        default="none", alias="Isolation", description="With `user`, an instance serves one user."
    )
    environments: Environments = Field(
        default={}, alias="Environments", description="Named settings and warm pools."
    )
    kill_grace_s: Duration = Field(
        default=10.0,
        alias="KillGrace",
        description="Time from TERM to KILL when a container is stopped.",
    )
    mounts: Mounts = Field(
        default=(), alias="Mounts", description="What every container sees of its node."
    )
    max_processes: Annotated[int, Field(ge=32, le=2**22)] = Field(
        default=16384, alias="MaxProcesses", description="Processes and threads in one container."
    )
    port_address: IPv4Address = Field(
        default=IPv4Address("127.0.0.1"),
        alias="PortAddress",
        description="Where on its node a container's `ports` listen.",
    )
    enforce_limits: bool = Field(
        default=True,
        alias="EnforceLimits",
        description="Refuse to run an image where its engine cannot set the limits.",
    )
    engine_environment: Annotated[dict[VariableName, NodeText], Mark.SECRET] = Field(
        default={},
        alias="EngineEnvironment",
        repr=False,
        description="Variables for the engine's own commands, never for a container.",
    )
    broken_node_hook: NodeText = Field(
        default="",
        alias="BrokenNodeHook",
        description="Shell commands that a node runs once its engine is found broken.",
    )
    timeout_connect_s: Interval = Field(
        default=20.0,
        alias="TimeoutConnect",
        description="The deadline for opening an SSH connection.",
    )
    timeout_request_s: Interval = Field(
        default=30.0,
        alias="TimeoutRequest",
        description="The deadline for one request to an instance.",
    )
    stdin_timeout_s: Interval = Field(
        default=60.0,
        alias="StdinTimeout",
        description="How long a container waits for the client that feeds its stdin.",
    )
    secrets: dict[VariableName, SecretSettings] = Field(
        default={}, alias="Secrets", description="What containers may ask for, by variable name."
    )
    registries: Registries = Field(
        default={}, alias="Registries", description="Logins and mirrors, by the registry's host."
    )
    pull_timeout_s: Interval = Field(
        default=1800.0,
        alias="PullTimeout",
        description="The deadline for pulling one image, with all its retries.",
    )
    max_log_bytes: Annotated[Size, AfterValidator(log_cap.checked)] = Field(
        default=log_cap.DEFAULT_BYTES,
        alias="MaxLogSize",
        description="For each stream of each attempt. Past it, the head and the tail are kept.",
    )
    retention_s: Duration = Field(
        default=0.0,
        alias="Retention",
        description="How long finished containers and their logs are kept; 0 for ever.",
    )
    cool_off_s: Interval = Field(
        default=60.0,
        alias="CoolOff",
        description="The pause in buying after a quota or capacity error.",
    )
    orphan_timeout_s: Duration = Field(
        default=3600.0,
        alias="OrphanTimeout",
        description="An empty VM that hears nothing from us this long powers off; 0 for never.",
    )
    max_boot_failures: PositiveCount = Field(
        default=3, alias="MaxBootFailures", description="Failed boots in a row that pause an image."
    )
    storage_roots: tuple[StorageRoot, ...] = Field(
        default=(), alias="StorageRoots", description="Inputs and outputs must lie below these."
    )
    s3: S3Settings = Field(default_factory=S3Settings, alias="S3", description="How to reach S3.")
    transfers: TransferSettings = Field(
        default_factory=TransferSettings,
        alias="Transfers",
        description="The files that `run` uploads and downloads.",
    )
    policy: Annotated[Literal["thrifty", "plain"], AnyCase] = Field(
        default="thrifty", alias="Policy", description="How to place containers and buy instances."
    )
    patience: float = Field(
        default=1.0,
        alias="Patience",
        ge=0,
        le=100,
        description="Trades cost against waiting: 0 never waits to save, and more saves more.",
    )
    spot: SpotSettings = Field(
        default_factory=SpotSettings, alias="Spot", description="When to give up on spot instances."
    )
    tes: TesSettings = Field(
        default_factory=TesSettings, alias="TES", description="Rules for the tasks of TES clients."
    )
    clouds: dict[str, CloudSettings] = Field(
        default={}, alias="Clouds", description="More clouds by name, with the keys of CloudVMs."
    )


class ClusterSettings(Section):
    """What a file says of one cluster."""

    management_token: Token = Field(
        default="",
        alias="ManagementToken",
        repr=False,
        description="The admin's token. Unset, nobody gets in.",
    )
    dispatch: DispatchSettings = Field(
        default_factory=DispatchSettings,
        alias="Dispatch",
        description="Keys that Arvados does not have.",
    )
    containers: ContainerSettings = Field(
        default_factory=ContainerSettings,
        alias="Containers",
        description="How and where containers run.",
    )
    instance_types: Annotated[dict[str, TypeSettings], BeforeValidator(without_sample)] = Field(
        default={}, alias="InstanceTypes", description="What can be bought, by name."
    )
    system_logs: LogSettings = Field(
        default_factory=LogSettings, alias="SystemLogs", description="The dispatcher's own log."
    )
    tls: TlsSettings = Field(
        default_factory=TlsSettings, alias="TLS", description="HTTPS for the API."
    )
    system_root_token: Annotated[str, Mark.ARVADOS_ONLY, Mark.SECRET] = Field(
        default="", alias="SystemRootToken", repr=False, description="The token for Arvados's API."
    )
    services: Annotated[ServiceSettings, Mark.ARVADOS_ONLY] = Field(
        default_factory=ServiceSettings, alias="Services", description="Arvados's addresses."
    )
    api: Annotated[ApiSettings, Mark.ARVADOS_ONLY] = Field(
        default_factory=ApiSettings, alias="API", description="The limits of Arvados's API."
    )
    postgresql: Annotated[PostgresSettings, Mark.ARVADOS_ONLY] = Field(
        default_factory=PostgresSettings, alias="PostgreSQL", description="Arvados's database."
    )

    @property
    def controller_url(self) -> str:
        return self.services.controller.external_url.rstrip("/")


class Stamp(NamedTuple):
    sha256: str
    changed_at: float
    read_at: float


class Config(ClusterSettings):
    """The settings, and what follows from them. Only `dispatcher.config.load` makes one."""

    cluster_id: str = Field(description="The key under Clusters, or `local`.")
    source: Path | None = Field(description="The file that this came from.")
    stamp: Stamp | None = Field(description="Which version of that file it was.")
    base_dir: Path = Field(description="Where relative paths start.")
    locate: Callable[[str], str] = Field(
        repr=False, description="Puts the file and the line before a problem's `place: cause`."
    )
    warnings: tuple[str, ...] = Field(description="What the admin should be told about it.")
    ignored: tuple[str, ...] = Field(description="The keys in the file that have no effect.")
    types: Mapping[str, InstanceType] = Field(description="With the host's and preemptible ones.")
    clouds: Mapping[str, CloudSettings] = Field(repr=False, description="Each cloud, by name.")
