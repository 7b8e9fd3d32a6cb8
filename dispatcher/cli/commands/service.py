"""`serve` and `config`. Their imports are slow, so they wait until `--help` is ruled out."""

from pathlib import Path

import click

from dispatcher.cli import describe, options
from dispatcher.cli.quick_imports import quick_imports
from dispatcher.cli.terminal import STDOUT, complain, print_json, print_lines, write
from dispatcher.config.paths import overlooked
from dispatcher.model.errors import InvalidConfig, InvalidInput


@click.command()
@options.config_option
def serve(config: Path | None) -> None:
    """Run the service. With no config, containers run on this host."""
    with quick_imports():
        from dispatcher.service import serve as serve_until_stopped

    _warn_if_overlooked(config)
    serve_until_stopped(config)


@click.group()
def config() -> None:
    """Check or print a config file."""


@config.command()
@options.common_options
def check(config: Path | None, as_json: bool) -> None:
    """Say what is wrong with a config. This opens no connection."""
    from dispatcher.config.load import load_config
    from dispatcher.drivers.registry import check_drivers
    from dispatcher.service.config_warnings import cloud_warnings, sharing_warnings
    from dispatcher.service.notifier import check_targets

    _warn_if_overlooked(config)
    try:
        loaded = load_config(config)
        doubts = check_drivers(loaded, for_use=False)
        check_targets(loaded)
    except InvalidInput as error:
        if as_json:
            bad = error if isinstance(error, InvalidConfig) else InvalidConfig(error.problems)
            print_json({"ok": False, "errors": bad.errors, "warnings": bad.warnings, "ignored": []})
        raise
    warnings = [*loaded.warnings, *doubts, *cloud_warnings(loaded), *sharing_warnings(loaded)]
    if as_json:
        print_json({"ok": True, "errors": [], "warnings": warnings, "ignored": loaded.ignored})
        return
    complain(*(f"warning: {warning}" for warning in warnings))
    if loaded.ignored:
        print_lines(["These keys are ignored:", *(f"  {key}" for key in loaded.ignored)])
    types = describe.count(len(loaded.types), "instance type")
    print_lines([f"{config or 'the default config'} is valid, with {types}"])


@config.command()
@options.common_options
def dump(config: Path | None, as_json: bool) -> None:
    """Print a config with its defaults filled in and its secrets masked."""
    import yaml

    from dispatcher.config.dump import dump_config
    from dispatcher.config.load import load_config
    from dispatcher.drivers.registry import public_parameters

    _warn_if_overlooked(config)
    settings = dump_config(load_config(config), public_parameters)
    if as_json:
        print_json(settings)
    else:
        write(STDOUT, yaml.safe_dump(settings, sort_keys=False, encoding="utf-8"))


def _warn_if_overlooked(config: Path | None) -> None:
    if hint := overlooked(config):
        complain(f"warning: this uses the default config. {hint}")
