"""`capacity` and `environments`: the room that the fleet has, and keeps warm."""

from pathlib import Path

import click

from dispatcher.cli import describe, options
from dispatcher.cli.submitting.jobs import with_option_names
from dispatcher.cli.terminal import print_json, print_lines, table
from dispatcher.client.replies import Json
from dispatcher.model.errors import InvalidInput
from dispatcher.model.units import format_size

ENVIRONMENT_HEADINGS = ("NAME", "VCPUS", "RAM", "NETWORK", "WARM", "IMAGE", "STATUS")


@click.command()
@options.amount_options
@options.requires_option
@click.option("--preemptible", is_flag=True, default=None, help="On spot instances.")
@click.option("--cpu-bind", is_flag=True, default=None, help="On cores of their own.")
@click.option("--environment", metavar="NAME", help="With the settings of this environment.")
@click.option("--name", help="Your containers of this name count as copies that are there.")
@click.option("--user", metavar="NAME", help="For the admin: as this user would see it.")
@options.plan_options
@options.common_options
def capacity(requires: tuple[str, ...], config: Path | None, as_json: bool, **query: str) -> None:
    """Say how many containers of one shape fit now, and how many more could be bought.

    With --strategy or --copies, show the plan that `submit` would make. Nothing is reserved.
    """
    if not all("=" in label for label in requires):
        raise InvalidInput("--requires: write NAME=VALUE")
    query["requires"] = ";".join(requires)
    try:
        reply = options.connect(config).call("GET", "/api/v1/capacity", query)
    except InvalidInput as error:
        raise InvalidInput(*map(with_option_names, error.problems)) from None
    if as_json:
        print_json(reply)
    else:
        print_lines(_plan_lines(reply["plan"]) if reply["plan"] else _capacity_lines(reply))


def _table(places: list[Json]) -> list[str]:
    rows = [(p["instance"] or "-", p["instance_type"], p["state"], p["copies"]) for p in places]
    return table([("INSTANCE", "TYPE", "STATE", "COPIES"), *rows]) if rows else []


def _plan_lines(plan: list[Json]) -> list[str]:
    summary = describe.count(sum(share["copies"] for share in plan))
    if new := [share["added_price"] for share in plan if share["state"] == "new"]:
        summary += f", with {describe.count(len(new), 'new instance')} for {sum(new):.6g} an hour"
    return [*_table(plan), f"{summary}; nothing was reserved"]


def _capacity_lines(reply: Json) -> list[str]:
    booting = f", and {reply['booting']} on instances that are booting" if reply["booting"] else ""
    lines = [*_table(reply["workers"]), f"{reply['now']} fit now{booting}"]
    more = reply["buyable"]
    if more["copies"] is None:
        lines.append("more could be bought, with no limit that we know of")
    else:
        price = f" for {more['price']:.6g} an hour" if more["copies"] else ""
        lines.append(f"{more['copies']} more could be bought{price}")
    for lot in more["items"]:
        count = f"{lot['instances']} x " if lot["instances"] else ""
        each = f"each holds {lot['copies_each']} for {lot['price_each']:.6g} an hour"
        lines.append(f"  {count}{lot['instance_type']}: {each}")
    if more["limit"]:
        lines.append(f"{'then ' if more['copies'] else ''}{more['limit']}")
    if reply["allowed"] is not None:
        lines.append(f"the user's own limits allow {reply['allowed']} more")
    return lines


@click.command()
@options.common_options
def environments(config: Path | None, as_json: bool) -> None:
    """List the environments, and how warm each is."""
    reply = options.connect(config).call("GET", "/api/v1/environments")
    if as_json:
        print_json(reply)
        return
    rows = [
        (
            item["name"],
            item["vcpus"],
            format_size(item["ram"]),
            item["network"],
            f"{item['ready']}/{item['warm']}",
            item["pinned_image"] or item["image"],
            item["shortfall"] or ("ready" if item["warm"] else "not kept warm"),
        )
        for item in reply["items"]
    ]
    print_lines(table([ENVIRONMENT_HEADINGS, *rows]) if rows else ["no environments"])
