import asyncio

import pytest

from dispatcher.queue.arvados.client import (
    DEADLINE_S,
    ApiError,
    ApiRefused,
    ArvadosClient,
    HttpTransport,
)
from test.support.arvados_api import ROOT_TOKEN, FakeArvados


async def many(client, count):
    calls = (client.call("GET", "containers") for _ in range(count))
    return await asyncio.gather(*calls, return_exceptions=True)


async def test_forms_long_queries_and_errors_over_real_http():
    api = FakeArvados()
    uuids = [api.add() for _ in range(60)]
    text = {"error": "a&b=c+d %20 é\n"}
    async with api.serve() as url:
        transport = HttpTransport(url + "/", insecure=False)
        client = ArvadosClient(transport.send, ROOT_TOKEN)
        for count in (1, 50):
            reply = await client.call("GET", "containers", filters=[["uuid", "in", uuids[:count]]])
            assert len(reply["items"]) == count
        await client.call("POST", f"containers/{uuids[0]}/lock")
        await client.call("PUT", f"containers/{uuids[0]}", container={"runtime_status": text})
        with pytest.raises(ApiRefused, match="cannot lock when Locked"):
            await client.call("POST", f"containers/{uuids[0]}/lock")
        with pytest.raises(ApiError, match=r"401.*check SystemRootToken"):
            await ArvadosClient(transport.send, "wrong").call("GET", "containers")
    with pytest.raises(ApiError, match="Cannot connect"):
        await client.call("GET", "containers")
    await transport.close()
    assert api.containers[uuids[0]]["runtime_status"] == text
    assert not api.mistakes


def test_a_silent_server_meets_a_deadline(rig):
    rig.api.latency_s = 3600
    with pytest.raises(ApiError, match="no answer"):
        rig.run(rig.client.call("GET", "containers"))
    assert rig.loop.time() == pytest.approx(DEADLINE_S)


@pytest.mark.parametrize("reply", [(200, b"<html>"), (200, b"[]"), (502, b"\xff")])
def test_a_reply_that_is_not_json_is_an_error(rig, reply):
    async def send(*request):
        return reply

    with pytest.raises(ApiError, match="not a JSON object"):
        rig.run(ArvadosClient(send, ROOT_TOKEN).call("GET", "containers"))


def test_concurrency_starts_at_8_and_grows_to_the_ceiling(rig):
    rig.api.latency_s = 0.1
    calls = rig.loop.create_task(many(rig.client, 200))
    rig.advance(0.15)
    assert rig.api.most_in_flight == 8
    rig.run(calls)
    assert rig.api.most_in_flight == 16


def test_a_burst_of_503s_pauses_calls_and_halves_them_once(rig):
    rig.api.latency_s = 0.1
    rig.api.overload(8)
    calls = rig.loop.create_task(many(rig.client, 40))
    rig.advance(1.15)
    assert (len(rig.api.requests), rig.api.in_flight) == (8, 0)
    assert rig.queue.last_503_at == pytest.approx(0.2)
    rig.advance(0.1)
    assert rig.api.in_flight == 4
    assert sum(isinstance(reply, ApiError) for reply in rig.run(calls)) == 8
