from test.arvados.test_routes import site  # noqa: F401


async def test_the_fleet_and_a_worker_are_shown(site):  # noqa: F811
    uuid = await site.running()
    assert (await site.get("/api/v1/status"))["running"]["containers"] == 1
    [row] = (await site.get("/dashboard/fleet"))["fleet"]["items"]
    worker = await site.get("/dashboard/worker", id=row["id"])
    assert [stay[2] for stay in worker["stays"]] == [uuid]
