import asyncio

import pytest

from dispatcher.worker.framed import Framed
from dispatcher.worker.node import NodeError
from test.support.sshd import Sshd
from test.worker.ssh.helpers import PUBLIC_KEY

pytestmark = pytest.mark.real


@pytest.mark.parametrize(("max_sessions", "count"), [(10, 12), (2, 3)])
async def test_streams_take_turns_and_probes_go_on(tmp_path, nodes, max_sessions, count):
    noisy = 'echo -n welcome; eval "$SSH_ORIGINAL_COMMAND"'
    async with Sshd(tmp_path, PUBLIC_KEY, MaxSessions=max_sessions, ForceCommand=noisy) as sshd:
        node, heard = nodes.connect(sshd.endpoint(host_key=sshd.host_key))

        async def exchange(number):
            framed = Framed(await node.open_stream("stage"))
            await framed.send({"op": "begin", "attempt": f"a{number}"})
            await node.report()
            framed.duplex.write_eof()
            replies = []
            while frame := await framed.receive():
                replies.append(frame.header)
            return {} in replies

        assert await asyncio.gather(*map(exchange, range(count))) == [True] * count
        assert (sshd.logins(), heard.breaks) == (1, 0)


async def test_a_stream_that_fails_says_why(tmp_path, nodes):
    async with Sshd(tmp_path, PUBLIC_KEY) as sshd:
        node, _ = nodes.connect(sshd.endpoint(host_key=sshd.host_key))
        stream = await node.open_stream("nonsense")
        with pytest.raises(NodeError, match="exit status 2"):
            await stream.read()
