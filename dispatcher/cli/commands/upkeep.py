"""`check`, `backup` and `restore`. Slow imports wait until `--help` is ruled out."""

import sys
from dataclasses import asdict
from pathlib import Path

import click

from dispatcher.cli import describe, exit_codes, options
from dispatcher.cli.terminal import print_json, print_lines, table
from dispatcher.model.errors import DispatchError

_LEFT_TO_FINISH = (
    "after a restore, a container that the backup lacks is left to finish, even by --fix; "
    "its outputs are not delivered"
)
_COLUMNS = ("kind", "cloud", "instance", "container", "detail")


@click.command()
@options.common_options
@click.option("--fix", is_flag=True, help="Reconcile as a start does, and report what is left.")
def check(config: Path | None, as_json: bool, fix: bool) -> None:
    """Compare the stored state with the clouds and the nodes. Exits with 1 if they differ."""
    method, path = ("POST", "/api/v1/check/fix") if fix else ("GET", "/api/v1/check")
    reply = options.connect(config).call(method, path)
    if "errors" in reply:
        raise DispatchError(*reply["errors"])
    if as_json:
        print_json(reply)
    elif reply["items"] and reply["items"][0]["kind"] == "database_damaged":
        print_lines([reply["items"][0]["detail"]])
    elif reply["ok"]:
        print_lines(["the stored state, the clouds and the nodes agree"])
    else:
        rows = [[item[column] or "-" for column in _COLUMNS] for item in reply["items"]]
        found = describe.count(len(rows), "difference")
        summary = f"{found} left" if fix else f"{found}; --fix reconciles now"
        print_lines([*table([[column.upper() for column in _COLUMNS], *rows]), summary])
        if any(item["kind"] == "attempt_unknown" for item in reply["items"]):
            print_lines([_LEFT_TO_FINISH])
    if not reply["ok"]:
        sys.exit(exit_codes.FAILED)


@click.command()
@options.common_options
@click.argument("file", type=click.Path(path_type=Path, dir_okay=False))
@click.option("--no-logs", is_flag=True, help="Leave out the containers' logs.")
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
def backup(config: Path | None, as_json: bool, file: Path, no_logs: bool, force: bool) -> None:
    """Copy the queue, the SSH key, static leases and logs to FILE. The service may be running."""
    from dispatcher.config.load import load_config
    from dispatcher.service.backup import back_up

    contents = back_up(load_config(config), file, with_logs=not no_logs, overwrite=force)
    if as_json:
        print_json({"file": str(file), **asdict(contents)})
    else:
        print_lines([f"{file} holds {_counted(contents.containers, contents.logs)}"])


@click.command()
@options.common_options
@click.argument("file", type=click.Path(path_type=Path, dir_okay=False))
@click.option("--force", is_flag=True, help="Replace the queue, key and leases that are there.")
def restore(config: Path | None, as_json: bool, file: Path, force: bool) -> None:
    """Put a backup in place. The service must be stopped."""
    from dispatcher.config.load import load_config
    from dispatcher.service.backup import restore as restore_backup

    contents, kept = restore_backup(load_config(config), file, overwrite=force)
    if as_json:
        print_json({"file": str(file), **asdict(contents), "replaced": kept and str(kept)})
        return
    print_lines(
        [
            f"restored {_counted(contents.containers, contents.logs)}, as of {contents.created_at}",
            *([f"what it replaced is in {kept}"] if kept else []),
            "start the service: it adopts what runs, and starts nothing until all VMs are probed",
        ]
    )


def _counted(containers: int, logs: int) -> str:
    return f"{describe.count(containers, 'container')} and {describe.count(logs, 'log')}"
