"""A node, the real runner and OpenSSH."""

import asyncio
import hashlib

import pytest

from dispatcher.model.container import Stream
from dispatcher.worker.node import NodeError
from test.support.polling import eventually
from test.support.sshd import Sshd
from test.worker.ssh.helpers import PUBLIC_KEY, job, whole_log

pytestmark = pytest.mark.real


async def test_thirty_operations_at_once_finish_under_max_sessions(tmp_path, nodes):
    async with Sshd(tmp_path / "it's a vm", PUBLIC_KEY, MaxSessions=10) as sshd:
        node, heard = nodes.connect(sshd.endpoint(host_key=sshd.host_key))

        async def operate(number):
            await node.boot_probe()
            await node.start(job(f"a{number}", "echo", number))
            await heard.result(f"a{number}")
            return int(await whole_log(node, f"a{number}", Stream.STDOUT))

        assert await asyncio.gather(*map(operate, range(30))) == list(range(30))
        assert (sshd.logins(), heard.breaks) == (1, 0)


async def test_a_refused_session_leaves_the_runners_channel_open(tmp_path, nodes):
    async with Sshd(tmp_path, PUBLIC_KEY, MaxSessions=1) as sshd:
        node, heard = nodes.connect(sshd.endpoint(host_key=sshd.host_key))
        await node.report()
        with pytest.raises(NodeError, match="MaxSessions"):
            await node.boot_probe()
        await node.report()
        assert (sshd.logins(), heard.breaks) == (1, 0)


async def test_a_key_stays_pinned_and_a_new_one_needs_the_secret_again(tmp_path, nodes):
    async with Sshd(tmp_path, PUBLIC_KEY) as sshd:
        node, heard = nodes.connect(
            sshd.endpoint(secret_path=str(sshd.secret_path)),
            secret_sha256=hashlib.sha256(b"s3cret").hexdigest(),
        )
        sshd.secret_path.write_text("s3cret")
        await node.start(job("a", "sleep", 600))
        first_key = sshd.host_key

        async def restart():
            breaks = heard.breaks
            sshd.stop()
            await eventually(lambda: heard.breaks > breaks)
            await sshd.start()

        sshd.secret_path.unlink()
        await restart()
        await node.report()

        sshd.change_host_key()
        await restart()
        with pytest.raises(NodeError, match=r"No such file.*first-boot script"):
            await node.report()
        sshd.secret_path.write_text("s3cret")
        assert [status.phase for status in (await node.report()).attempts] == ["running"]
        assert heard.host_keys == [first_key, first_key, sshd.host_key]


async def test_errors_say_what_to_mend(tmp_path, nodes):
    async with Sshd(tmp_path, PUBLIC_KEY) as sshd:
        node, _ = nodes.connect(sshd.endpoint(host_key=sshd.host_key, python="python3-absent"))
        with pytest.raises(NodeError, match="install python3-absent"):
            await node.report()
        nodes.configure(boot_probe="echo starting; false")
        with pytest.raises(NodeError, match="exit status 1; it printed: starting"):
            await node.boot_probe()
    with pytest.raises(NodeError, match="Connection refused"):
        await nodes.connect(sshd.endpoint(host_key=sshd.host_key))[0].report()
