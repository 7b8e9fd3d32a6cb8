"""What Arvados's crunch-run is told, in the shapes that its own dispatcher uses."""

import hmac
import json
from datetime import UTC, datetime
from urllib.parse import urlsplit

from dispatcher.config.schema import Config
from dispatcher.model.instance import InstanceRecord
from dispatcher.model.instance_type import in_arvados_form
from dispatcher.worker.arvados.runner import Runner
from dispatcher.worker.node import NodeError, Target


def arguments(config: Config) -> list[str]:
    containers = config.containers
    engine = (containers.runtime_engine or "docker").replace("apptainer", "singularity")
    return [f"--runtime-engine={engine}", *containers.crunch_run_arguments_list]


def detach(config: Config, runner: Runner, target: Target, uuid: str) -> bytes:
    """The stdin of `--detach --stdin-config`. It holds the root token."""
    kind = config.types.get(target.record().instance_type) if target.record else None
    if kind is None:
        raise NodeError("its type is not in the config")
    token, host = config.system_root_token, target.endpoint.host
    env = {
        "ARVADOS_API_HOST": urlsplit(config.controller_url).netloc,
        "ARVADOS_API_TOKEN": token,
        "InstanceType": json.dumps(in_arvados_form(kind), indent=4) + "\n",
        "GatewayAddress": f"[{host}]:0" if ":" in host else f"{host}:0",
        "GatewayAuthSecret": hmac.new(token.encode(), uuid.encode(), "sha256").hexdigest(),
    }
    if config.tls.insecure:
        env["ARVADOS_API_HOST_INSECURE"] = "1"
    buffers = config.containers.local_keep_blob_buffers_per_vcpu * kind.vcpus
    message = {
        "Env": env,
        "KeepBuffers": buffers if runner.cluster else 0,
        "EC2SpotCheck": kind.preemptible and config.clouds[target.cloud].driver == "ec2",
        "Cluster": runner.cluster,
    }
    return json.dumps(message, default=str).encode()


def prices(record: InstanceRecord) -> bytes:
    """The stdin of `--list --stdin-prices`, or nothing while the cloud has named no price."""
    if not record.price_stated:
        return b""
    starts = [record.created_at, *(until for until, _ in record.earlier_prices)]
    paid = [*(price for _, price in record.earlier_prices), record.price]
    history = [
        {"StartTime": datetime.fromtimestamp(start, UTC).isoformat(), "Price": price}
        for start, price in zip(starts, paid, strict=True)
    ]
    return json.dumps(history[::-1]).encode()
