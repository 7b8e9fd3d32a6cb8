"""`pause`, `drain` and `resume`, for the whole dispatcher."""

import math
import sys
import time
from pathlib import Path

import click

from dispatcher.cli import exit_codes, options
from dispatcher.cli.terminal import complain, print_json, print_lines, tell
from dispatcher.client.api import MAINTENANCE
from dispatcher.client.replies import Json

LOOK_GAP_S = 0.5

stopping_options = options.stacked(
    click.option("--reason", default="", help="Every waiting container shows it."),
    click.option("--wait", is_flag=True, help="Return once it is empty."),
    click.option(
        "--timeout", type=options.seconds, metavar="DURATION", help="Wait, but only this long."
    ),
    options.patience_option,
    options.common_options,
)


def _stopping_command(name: str, mode: str, summary: str) -> click.Command:
    @click.command(name, help=summary, context_settings={"allow_extra_args": True})
    @stopping_options
    def stop(
        reason: str,
        wait: bool,
        timeout: float | None,
        patience: float,
        config: Path | None,
        as_json: bool,
    ) -> None:
        if click.get_current_context().args:
            raise click.UsageError(
                f"`{name}` stops the whole dispatcher, and takes no argument. "
                "For one VM, use `instance drain ID` or `instance hold ID`."
            )
        client = options.connect(config, patience)
        state, told = client.set_mode(mode, reason), ""
        wait = wait or timeout is not None
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while wait and _is_emptying(state) and time.monotonic() < deadline:
            if told != _summary(state):
                tell(told := _summary(state))
            time.sleep(LOOK_GAP_S)
            state = client.call("GET", MAINTENANCE)
        _print(state, as_json)
        if state["mode"] == "running":
            complain(f"it was resumed meanwhile. Run `crunch-dispatch {name}` again to stop it.")
            sys.exit(exit_codes.FAILED)
        if wait and not state["empty"]:
            complain(
                f"it is not empty yet, and stays {state['mode']}. "
                "`crunch-dispatch instance list` shows what is left."
            )
            sys.exit(exit_codes.TIMED_OUT)

    return stop


pause = _stopping_command("pause", "paused", "Start and buy nothing; let running work finish.")
drain = _stopping_command("drain", "draining", "Pause and give back each VM once it is empty.")


@click.command()
@options.common_options
def resume(config: Path | None, as_json: bool) -> None:
    """Undo a pause or a drain of the whole dispatcher."""
    _print(options.connect(config).set_mode("running"), as_json)


def _is_emptying(state: Json) -> bool:
    return state["mode"] != "running" and not state["empty"]


def _summary(state: Json) -> str:
    held = f" ({state['held']} on hold)" if state["held"] else ""
    mode = state["mode"] + (", and empty" if state["empty"] and state["mode"] != "running" else "")
    return f"{mode}; containers at work: {state['containers']}; VMs: {state['instances']}{held}"


def _print(state: Json, as_json: bool) -> None:
    if as_json:
        print_json(state)
    else:
        print_lines([_summary(state)])
        if state["mode"] != "running":
            tell("Nothing starts until `crunch-dispatch resume`, even after a restart.")
