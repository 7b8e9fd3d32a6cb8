from dispatcher.service import Service
from test.api.conftest import CONTAINERS, make_config, serving
from test.support.polling import eventually

LIMITS = "/api/v1/limits"
ANN, BOB = "annsLongRandomToken0123456789abcdef", "bobsLongRandomToken0123456789abcdef"


def config(directory, budget):
    users = {
        "ann": {"Token": ANN, "Trusted": True, "MonthlyBudget": budget},
        "bob": {"Token": BOB, "MonthlyBudget": 5},
    }
    return make_config(directory, MaxPricePerHour=2, Users=users)


async def gauges(api):
    lines = (await api.read("/metrics")).decode().splitlines()
    wanted = ("price_per_hour", "max_price_per_hour", "monthly_")
    ours = (line.removeprefix("crunch_dispatch_").split() for line in lines)
    return {words[0]: float(words[1]) for words in ours if words[0].startswith(wanted)}


async def test_with_no_limit_there_is_nothing_to_show(api):
    limits = await api.json(LIMITS)
    assert (limits["max_price_per_hour"], limits["budgets"], await gauges(api)) == (None, [], {})
    assert limits["resets_at"].endswith("-01T00:00:00.000000Z")


async def test_a_budget_is_spent_shown_kept_over_a_restart_and_raised(tmp_path, monkeypatch):
    async def spent():
        return (await api.json(LIMITS))["budgets"][0]["exhausted"]

    async def explained():
        return "of their MonthlyBudget (0.000001)" in (await api.json(path))["scheduling_status"]

    async with serving(config(tmp_path, 1e-6)) as api:
        [first] = await api.submit({"command": ["sleep", "0.2"]}, token=ANN)
        await api.json(f"{CONTAINERS}/{first['uuid']}?wait=60")
        await eventually(spent)
        [held] = await api.submit({"command": ["true"]}, token=ANN)
        path = f"{CONTAINERS}/{held['uuid']}"
        shown = await gauges(api)
        assert shown.pop('monthly_spend{user="ann"}') >= 1e-6
        assert shown == {
            "price_per_hour": 0.5,
            "max_price_per_hour": 2,
            'monthly_budget{user="ann"}': 1e-6,
            'monthly_budget{user="bob"}': 5,
            'monthly_spend{user="bob"}': 0,
        }
        bobs = await api.json(LIMITS, token=BOB)
        assert (bobs["price_per_hour"], bobs["max_price_per_hour"]) == (None, 2)
        assert bobs["budgets"] == [{"user": "bob", "budget": 5, "spent": 0, "exhausted": False}]

    services = []
    monkeypatch.setattr(
        Service, "_start", lambda s, stack, f=Service._start: services.append(s) or f(s, stack)
    )
    async with serving(config(tmp_path, 1e-6)) as api:
        await eventually(spent)
        await eventually(explained)
        assert (await api.json("/api/v1/instances"))["items"] == []
        services[0].reconfigure(config(tmp_path, 1))
        assert (await api.json(f"{path}?wait=60"))["state"] == "Complete"
