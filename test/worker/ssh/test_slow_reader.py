import asyncio

import asyncssh

from dispatcher.worker.ssh.commands import STREAM_BEGINS
from dispatcher.worker.ssh.streams import SshDuplex

MIB = 2**20


class Open(asyncssh.SSHServer):
    def begin_auth(self, username):
        return False


async def test_a_node_gets_only_a_few_mib_ahead_of_a_slow_reader():
    sent = received = furthest_ahead = 0

    async def flood(process):
        nonlocal sent
        process.stdout.write(STREAM_BEGINS)
        while sent < 48 * MIB:
            process.stdout.write(bytes(2**16))
            sent += 2**16
            await process.stdout.drain()
        process.exit(0)

    keys = [asyncssh.generate_private_key("ssh-ed25519")]
    options = {"server_host_keys": keys, "process_factory": flood, "encoding": None}
    plain = {"known_hosts": None, "client_keys": None, "config": None}
    async with (
        asyncssh.listen("127.0.0.1", 0, server_factory=Open, **options) as server,
        asyncssh.connect("127.0.0.1", server.get_port(), **plain) as connection,
    ):
        stream = SshDuplex(on_end=lambda: None)
        await connection.create_session(lambda: stream, "flood", encoding=None)
        while data := await stream.read():
            received += len(data)
            before = None
            while before != sent:
                before = sent
                await asyncio.sleep(0.02)
            furthest_ahead = max(furthest_ahead, sent - received)
    assert received == 48 * MIB
    assert furthest_ahead < 6 * MIB
