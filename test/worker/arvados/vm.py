"""An Arvados compute VM under a temporary root: our init script, a real sshd and real shells."""

import json
import subprocess
import sys
from pathlib import Path

from dispatcher.drivers import first_boot
from dispatcher.drivers.protocol import Order
from dispatcher.worker.tags import ArvadosTags
from test.support.guest import Image
from test.support.polling import eventually
from test.support.sshd import Sshd
from test.worker.arvados.support import RECORD, SECRET, configure
from test.worker.ssh.helpers import PUBLIC_KEY


class Vm:
    def __init__(self, folder):
        self.image = image = Image(folder / "vm")
        self.root = root = image.root
        self.locks = root / "var/lock"
        self.deployed = root / "it's tmp"
        self.home = root / "home/crunch"
        self.binary = folder / "arvados-server"
        source = Path(__file__).with_name("stand_in_runner.py").read_text()
        self.binary.write_text(f"#!{sys.executable} -IS\n{source}")
        self.binary.chmod(0o755)
        self.config = self.configure()
        for path in (self.locks, self.home, root / "var/run", folder / "bin"):
            path.mkdir(parents=True)
        (root / "etc/passwd").write_text("crunch:*:1000:1000::/home/crunch:/bin/sh\n")
        tags = ArvadosTags("Arvados", "set").at_create(RECORD, SECRET)
        order = Order(self.config.types["small"], tags, RECORD.token, SECRET, PUBLIC_KEY)
        image.run_script(first_boot.script(order, user="crunch")).check_returncode()
        (folder / "bin/sudo").symlink_to(image.bin / "sudo")
        self.env = {"CRUNCH_ROOT": str(root), "PATH": f"{folder}/bin:/usr/bin:/bin"}
        login = folder / "login"
        login.write_text(
            f"cd {self.home}; export CRUNCH_ROOT={root} PATH={self.env['PATH']}\n"
            f'printf "%s\\n" "$SSH_ORIGINAL_COMMAND" >>{root}/commands\n'
            f"echo Welcome\n"
            f'exec sh -c "$(printf %s "$SSH_ORIGINAL_COMMAND" | sed s,/var/run,{root}/var/run,)"\n'
        )
        keys = (self.home / ".ssh/authorized_keys").read_text()
        self.sshd = Sshd(folder / "sshd", keys, ForceCommand=f"exec /bin/sh {login}")

    @property
    def endpoint(self):
        return first_boot.endpoint(self.sshd.host, self.sshd.port, self.sshd.endpoint().user)

    def configure(self, cloud=None, *more, **cluster):
        places = {
            "DeployRunnerBinary": self.binary.name,
            "DeployRunnerDirectory": str(self.deployed),
        }
        return configure(self.binary.parent, places | (cloud or {}), *more, **cluster)

    def run(self, command, stdin=b""):
        """Without SSH, as if it had come late."""
        argv = ["sh", "-c", command]
        return subprocess.run(argv, input=stdin, env=self.env, cwd=self.home, capture_output=True)

    async def told(self, uuid):
        path = self.root / f"{uuid}.told"
        await eventually(path.exists)
        return json.loads(path.read_text())

    def end(self, uuid):
        (self.root / f"{uuid}.end").touch()

    async def __aenter__(self):
        await self.sshd.__aenter__()
        return self

    async def __aexit__(self, *error):
        self.sshd.stop()
        for path in self.locks.glob("crunch-run-*.lock"):
            self.end(path.stem.removeprefix("crunch-run-"))
        (self.root / "go-on").touch()
