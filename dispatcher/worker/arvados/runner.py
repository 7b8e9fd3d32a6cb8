"""Finds Arvados's crunch-run on this host, and the cluster's settings that go with it."""

import hashlib
import posixpath
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import structlog
import yaml

from dispatcher.config.clouds import place_of
from dispatcher.config.schema import Config
from dispatcher.model.errors import InvalidInput
from dispatcher.model.instance_type import DEFAULT_CLOUD
from dispatcher.worker.ssh.wire import printable_tail

log = structlog.get_logger()
OWN_BINARY = "/proc/self/exe"
"""Arvados's default. Its dispatcher, server and runner are one file, which goes by its name."""
INSTALLED_AS = ("arvados-server", "arvados-dispatch-cloud")
DUMP_TIMEOUT_S = 30.0
KEPT_FROM_NODES = (
    "Containers.CloudVMs.DriverParameters",
    "Containers.CloudVMs.InstanceInitCommand",
    "Containers.DispatchPrivateKey",
    "Login.Google.ClientSecret",
    "Login.LDAP.SearchBindPassword",
    "Login.OpenIDConnect.ClientSecret",
    "Login.Test.Users",
    "PostgreSQL.Connection",
)


@dataclass(frozen=True, slots=True)
class Binary:
    path: str
    """On a node."""
    md5: str
    content: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class Runner:
    command: str
    """Shell text."""
    binary: Binary | None = None
    """None if the image has it already."""
    cluster: Mapping[str, Any] | None = field(default=None, repr=False)
    """The config of the keepstore that it starts beside each container."""


def load_runner(config: Config) -> Runner:
    """Blocks."""
    settings = config.containers.cloud_vms
    wanted = settings.deploy_runner_binary
    installed = _installed()
    if not wanted:
        return Runner(config.containers.crunch_run_command, None, _cluster(config, installed))
    source = _source(config)
    content = _read(config, source)
    md5 = hashlib.md5(content, usedforsecurity=False).hexdigest()
    path = posixpath.join(settings.deploy_runner_directory, f"crunch-run~{md5}")
    cluster = _cluster(config, installed or source)
    return Runner(shlex.quote(path), Binary(path, md5, content), cluster)


def check_runner(config: Config) -> None:
    """Raises what `load_runner` would, and runs nothing."""
    if config.containers.cloud_vms.deploy_runner_binary:
        _read(config, _source(config))


def _installed() -> str | None:
    return next(filter(None, map(shutil.which, INSTALLED_AS)), None)


def _source(config: Config) -> str | None:
    wanted = config.containers.cloud_vms.deploy_runner_binary
    return _installed() if wanted == OWN_BINARY else str(config.base_dir / wanted)


def _read(config: Config, source: str | None) -> bytes:
    if source is None:
        cause = (
            f"{OWN_BINARY} stands for Arvados's own program, and neither"
            f" {' nor '.join(INSTALLED_AS)} is on PATH; install one, name its file,"
            ' or set "" if the image has Containers.CrunchRunCommand'
        )
    else:
        try:
            if content := Path(source).read_bytes():
                return content
            cause = f"{source} is empty"
        except OSError as error:
            cause = f"cannot read {source}: {error.strerror}"
    raise InvalidInput(config.locate(f"{place_of(DEFAULT_CLOUD)}.DeployRunnerBinary: {cause}"))


def _cluster(config: Config, program: str | None) -> dict[str, Any] | None:
    if not config.containers.local_keep_blob_buffers_per_vcpu:
        return None
    try:
        cluster = _dump(config, program)
    except InvalidInput as error:
        log.warning("containers will have no local keepstore", cause=str(error))
        return None
    for key in KEPT_FROM_NODES:
        *sections, name = key.split(".")
        section = cluster
        for step in sections:
            section = section.get(step) or {}
        section.pop(name, None)
    return cluster


def _dump(config: Config, program: str | None) -> dict[str, Any]:
    """Only Arvados knows its defaults, and the runner reads a missing key as zero or false."""
    if program is None or config.source is None:
        raise InvalidInput("it takes arvados-server on PATH, and a config that is in a file")
    try:
        dumped = subprocess.run(
            [INSTALLED_AS[0], "config-dump", "-config", config.source],
            executable=program,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=DUMP_TIMEOUT_S,
            check=True,
        )
        return dict(yaml.safe_load(dumped.stdout)["Clusters"][config.cluster_id])
    except subprocess.CalledProcessError as error:
        cause = printable_tail(error.stderr)
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    except (yaml.YAMLError, LookupError, TypeError, ValueError):
        cause = f"it printed no config of the cluster {config.cluster_id}"
    raise InvalidInput(f"`{program} config-dump` failed: {cause}")
