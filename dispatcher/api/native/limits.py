"""Where the fleet's price and the users' budgets stand: a route, and metrics."""

from collections.abc import Iterator

from aiohttp import web
from typing_extensions import TypedDict

from dispatcher.api.auth import whose
from dispatcher.api.core import CORE
from dispatcher.api.replies import Timestamp, timestamp
from dispatcher.api.routing import Route, any_user
from dispatcher.cost.budgets import Budgets, BudgetStatus
from dispatcher.cost.tally import Month
from dispatcher.model.stats import Family

BUDGETS = web.AppKey("budgets", Budgets)
"""Absent with Arvados's queue."""


class BudgetJson(TypedDict):
    user: str
    budget: float
    spent: float | None
    exhausted: bool


class LimitsJson(TypedDict):
    price_per_hour: float | None
    max_price_per_hour: float | None
    resets_at: Timestamp
    budgets: list[BudgetJson]


@Route("GET", "/api/v1/limits", access=any_user, allow_head=True)
async def show(request: web.Request) -> LimitsJson:
    """Show the price cap and the budgets. See [the fields](budgets.md#where-they-stand)."""
    pool, user = request.app[CORE].pool, whose(request)
    return {
        "price_per_hour": None if user else round(pool.price_per_hour(), 9),
        "max_price_per_hour": pool.max_price_per_hour or None,
        "resets_at": timestamp(Month.of(pool.context.clock()).end),
        "budgets": [
            {"user": s.user, "budget": s.budget, "spent": s.spent, "exhausted": s.exhausted}
            for s in budget_statuses(request.app)
            if user in (None, s.user)
        ],
    }


def families(app: web.Application) -> Iterator[Family]:
    pool = app[CORE].pool
    if cap := pool.max_price_per_hour:
        price = round(pool.price_per_hour(), 9)
        yield _gauge("price_per_hour", "The fleet's price, as the cap counts it.", {(): price})
        yield _gauge("max_price_per_hour", "The cap on the fleet's price.", {(): cap})
    if found := budget_statuses(app):
        text = "What a user may spend in a month."
        yield _gauge("monthly_budget", text, {(s.user,): s.budget for s in found}, "user")
        text = "What a user has spent this month."
        known = [(s.user, s.spent) for s in found if s.spent is not None]
        yield _gauge("monthly_spend", text, {(user,): spent for user, spent in known}, "user")


def budget_statuses(app: web.Application) -> list[BudgetStatus]:
    return app[BUDGETS].statuses() if BUDGETS in app else []


def _gauge(name: str, text: str, values: dict[tuple[str, ...], float], *labels: str) -> Family:
    return Family(f"crunch_dispatch_{name}", "gauge", text, labels, values)
