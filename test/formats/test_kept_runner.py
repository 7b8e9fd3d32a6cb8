import hashlib
import lzma
from dataclasses import replace

import pytest

from crunch_run.teardown import end_everything
from dispatcher.model.container import Step
from test.crunch_run.client import Node
from test.formats.test_kept_state import every_version
from test.support.sshd import Sshd
from test.worker.ssh.conftest import nodes  # noqa: F401
from test.worker.ssh.helpers import PUBLIC_KEY, job


@pytest.mark.real
@every_version
async def test_an_older_runner_keeps_its_work_and_gets_no_more(kept, tmp_path, nodes):  # noqa: F811
    """The first runner would stop at a step's error, whatever `ignore_error` says."""
    code = lzma.decompress((kept / "crunch-run.xz").read_bytes())
    zipapp = tmp_path / f"node/crunch-run~{hashlib.sha256(code).hexdigest()}"
    zipapp.parent.mkdir()
    zipapp.write_bytes(code)
    old = Node(zipapp, tmp_path)
    server = old.serve()
    new = job("new", "true")
    steps = (Step(("false",), ignore_error=True), Step(("true",)))
    try:
        server.start("busy", "until [ -e ../../new ]; do sleep 0.01; done; exit 7")
        # This leaves one of its supervisors idle.
        server.run("over", ["true"])
        async with Sshd(tmp_path, PUBLIC_KEY) as sshd:
            endpoint = replace(sshd.endpoint(host_key=sshd.host_key), directory=str(old.path))
            node, heard = nodes.connect(endpoint)
            await node.start(replace(new, spec=replace(new.spec, steps=steps)))
            assert [step.exit_code for step in (await heard.result("new")).steps] == [1, 0]
            adopted = await heard.result("busy")
            assert (adopted.exit_code, adopted.steps) == (7, ())
    finally:
        end_everything(old.path)
        server.close()
