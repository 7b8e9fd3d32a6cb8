"""Commands and their options, from what `--help` prints."""

import inspect
import re
from collections.abc import Iterator

import click

from dispatcher.cli.main import cli
from docgen.markdown import code, described, link, table

_COMMON = {"--config", "--arvados", "--json"}
_EXPLAINED_IN = {
    "cli.md#run": ["run"],
    "cli.md#job-files": ["submit"],
    "cli.md#catalog": ["catalog"],
    "cli.md#cloudtest": ["cloudtest"],
    "cli.md#purge": ["purge"],
    "batches.md": ["run", "submit", "wait", "rerun"],
    "cli.md#init": ["init"],
    "cli.md#instance-show-and-instance-ssh": ["instance show", "instance ssh"],
    "configuration.md": ["config check", "config dump"],
    "cores.md#resizing": ["update"],
    "cost.md": ["cost"],
    "environments.md": ["environments"],
    "interactive.md": ["exec", "cp"],
    "maintenance.md": ["pause", "drain", "resume"],
    "monitoring.md": ["status"],
    "operations.md": ["check", "backup", "restore"],
    "placement.md#capacity": ["capacity"],
    "sandboxes.md": ["sandbox"],
    "simulate.md": ["simulate"],
    "systemd.md": ["serve"],
}


def commands() -> Iterator[str]:
    found = dict(_leaves(click.Context(cli, info_name="crunch-dispatch", **cli.context_settings)))
    yield "# Commands"
    yield (
        "[The command line](cli.md) has what they share: finding the server, exit codes and JSON. "
        "A `CONTAINER` is a uuid, or a name that only one container has."
    )
    summaries = ((link(name), _about(context)[0]) for name, context in found.items())
    yield table(("Command", "Does"), summaries)
    yield "These options mean the same wherever a command's first line shows them:"
    common = {o.opts[0]: _row(o, c) for c in found.values() for o in _options(c) if _is_common(o)}
    yield table(("Option", "Meaning"), common.values())
    for name, context in found.items():
        yield from _command(name, context)


def _leaves(context: click.Context) -> Iterator[tuple[str, click.Context]]:
    group = context.command
    if not isinstance(group, click.Group):
        yield context.command_path.partition(" ")[2], context
        return
    for name in group.list_commands(context):
        if (command := group.get_command(context, name)) and not command.hidden:
            yield from _leaves(click.Context(command, context, name))


def _command(name: str, context: click.Context) -> Iterator[str]:
    options = _options(context)
    common = [f"[{_usage(option, context)}]" for option in options if _is_common(option)]
    own = [_row(option, context) for option in options if not _is_common(option)]
    arguments = [p for p in context.command.collect_usage_pieces(context) if p != "[OPTIONS]"]
    usage = [context.command_path, *common, *["[OPTIONS]"] * bool(own), *arguments]
    yield f"## {name}"
    yield f"```\n{' '.join(usage)}\n```"
    yield from _about(context)
    yield table(("Option", "Meaning"), own)
    if pages := [page for page, names in _EXPLAINED_IN.items() if name in names]:
        yield f"See {' and '.join(f'[{page}]({page})' for page in pages)}."


def _about(context: click.Context) -> list[str]:
    text = described(f"The command {context.command_path}", context.command.help)
    return [_paragraph(part) for part in inspect.cleandoc(text).split("\n\n")]


def _paragraph(text: str) -> str:
    if text.startswith("\b\n"):
        return f"```\n{inspect.cleandoc(text[1:])}\n```"
    return _escaped(" ".join(text.split()))


def _options(context: click.Context) -> list[click.Option]:
    return [p for p in context.command.params if isinstance(p, click.Option) and not p.hidden]


def _is_common(option: click.Option) -> bool:
    return option.opts[0] in _COMMON


def _usage(option: click.Option, context: click.Context) -> str:
    record = option.get_help_record(context)
    assert record, "only a hidden option has none"
    return record[0]


def _row(option: click.Option, context: click.Context) -> tuple[str, str]:
    words = [_escaped(described(f"{context.command_path} {option.opts[-1]}", option.help))]
    if default := option.get_help_extra(context).get("default"):
        words.append(f"Default: {code(default)}.")
    if option.multiple and "repeat" not in words[0].lower():
        words.append("Repeatable.")
    return code(_usage(option, context)), " ".join(words)


def _escaped(text: str) -> str:
    return re.sub(r"[*<]", r"\\\g<0>", text)
