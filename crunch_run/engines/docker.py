"""The docker engine."""

from __future__ import annotations

import http.client
import io
import json
import os
import socket
import subprocess
import tarfile
from contextlib import suppress

from crunch_run.engines import sandbox
from crunch_run.engines.client import TIMEOUT_S
from crunch_run.engines.oci import DROPPED_CAPABILITIES, OciEngine
from crunch_run.engines.protocol import AttemptContext, Launch
from crunch_run.errors import EngineBroken, StartFailed
from crunch_run.job import Job, Step
from crunch_run.protocol import Json

_ABILITIES = {
    "cpu": "CpuCfsQuota",
    "memory": "MemoryLimit",
    "pids": "PidsLimit",
    "cpuset": "CPUSet",
}


class DockerEngine(OciEngine):
    def _probe(self) -> Json:
        answer = self._client.ask("info", "--format={{json .}}")
        if "permission denied" in f"{answer.error_text}{answer.stdout!r}".lower():
            raise StartFailed(
                "this user may not use docker's socket: add it to the group `docker`, "
                "or set Containers.RuntimeEngine to podman or apptainer"
            )
        info = self._json("info", *answer)
        if errors := info.get("ServerErrors"):
            raise EngineBroken(f"docker does not work: {errors[0]}")
        return {
            "controllers": [name for name, key in _ABILITIES.items() if info.get(key)],
            "systemd": info.get("CgroupDriver") == "systemd",
            "rootless": "name=rootless" in (info.get("SecurityOptions") or ()),
        }

    def _create(
        self,
        job: Job,
        step: Step,
        context: AttemptContext,
        image: str,
        limits: sandbox.CgroupLimits,
    ) -> Launch:
        env = sandbox.variables(job, step, context)
        sandbox.require_passable("docker", step, env)
        stdin = job.has_stdin(step)
        self._id = self._post_create(
            {
                "Image": image,
                "Entrypoint": step.command[:1],
                "Cmd": step.command[1:],
                "Env": [f"{name}={value}" for name, value in env.items()],
                "WorkingDir": sandbox.workdir(step),
                "User": self._user(),
                "Labels": {"crunch-dispatch.container": job.container},
                "ExposedPorts": {port: {} for port in job.ports},
                "Healthcheck": {"Test": ["NONE"]},
                **dict.fromkeys(("AttachStdin", "OpenStdin", "StdinOnce"), stdin),
                **dict.fromkeys(("AttachStdout", "AttachStderr"), True),
                "HostConfig": self._host_config(job, context, limits),
            }
        )
        if os.geteuid() == 0 and (owner := self._owner()):
            sandbox.hand_over(context.workspace.work, *owner)
        return self._attach(stdin)

    def _host_config(self, job: Job, context: AttemptContext, limits: sandbox.CgroupLimits) -> Json:
        # The mark lets us find the container's processes even if the daemon is dead.
        ulimits = {**job.ulimits, "locks": (context.mark, -1)}
        gpus = {"Driver": "nvidia", "DeviceIDs": context.gpus, "Capabilities": [["gpu"]]}
        return {
            "CpuPeriod": sandbox.CPU_PERIOD_US if limits.cpu_quota_us else 0,
            "CpuQuota": limits.cpu_quota_us,
            "CpusetCpus": limits.cpuset,
            "CpuShares": limits.cpu_shares,
            "Memory": limits.ram_bytes,
            "MemorySwap": limits.ram_bytes,
            "PidsLimit": limits.pids,
            "ShmSize": job.resources.ram_bytes,
            "CgroupParent": self._own_cgroup_parent(limits) or "",
            "NetworkMode": self._network(job),
            "PortBindings": {port: [{"HostIp": job.port_address}] for port in job.ports},
            "Ulimits": [
                {"Name": n, "Soft": soft, "Hard": hard} for n, (soft, hard) in ulimits.items()
            ],
            "Mounts": [
                {"Type": "bind", "Source": source, "Target": target, "ReadOnly": read_only}
                for source, target, read_only in (*self._own_mounts, *sandbox.admin_mounts(job))
            ],
            "DeviceRequests": [gpus] if context.gpus else [],
            "CapDrop": DROPPED_CAPABILITIES,
            "SecurityOpt": ["no-new-privileges"],
            "LogConfig": {"Type": "none"},
            "Init": False,
        }

    def _user(self) -> str:
        """Without root, we could neither collect nor delete the files of any other user."""
        if os.geteuid() == 0:
            return ""
        return "0:0" if self._notes["rootless"] else f"{os.geteuid()}:{os.getegid()}"

    def _owner(self) -> tuple[int, int] | None:
        """The image's USER, unless that is root or unknown."""
        setting = self._client.demand("container", "inspect", "--format={{.Config.User}}", self._id)
        user = setting.strip().partition(b":")[0]
        if user in (b"", b"0", b"root"):
            return None
        if user.isdigit():
            return (int(user), -1) if int(user) < 2**31 else None
        archive = self._client.ask("cp", "--follow-link", f"{self._id}:/etc/passwd", "-").stdout
        with suppress(tarfile.TarError, KeyError), tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            passwd = tar.extractfile(member) if (member := tar.next()) else None
            for line in passwd or ():
                name, _, uid, *_ = [*line.split(b":"), b"", b""]
                if name == user and uid.isdigit() and int(uid) < 2**31:
                    return int(uid), -1
        return None

    def _post_create(self, body: Json) -> str:
        """`docker create` takes a value with a newline only from its argv or its own environment.

        So we speak to the daemon ourselves, and its client only carries the connection.
        """
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                argv = [self._client.program, "system", "dial-stdio"]
                proxy = subprocess.Popen(
                    argv,
                    env=self._client.env,
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.DEVNULL,
                )
            try:
                ours.settimeout(TIMEOUT_S)
                connection = http.client.HTTPConnection("docker")
                connection.sock = ours
                path, headers = (
                    f"/containers/create?name={self._name}",
                    {"Content-Type": "application/json"},
                )
                connection.request("POST", path, json.dumps(body), headers)
                response = connection.getresponse()
                reply = json.loads(response.read())
            except (OSError, ValueError, http.client.HTTPException) as error:
                raise EngineBroken(f"docker did not create a container: {error}") from None
            finally:
                proxy.kill()
                proxy.wait()
        if response.status == http.client.CREATED:
            return str(reply["Id"])
        if response.status == http.client.BAD_REQUEST:
            raise StartFailed(f"docker refuses it: {reply.get('message')}")
        raise self._refusal(str(reply.get("message")))
