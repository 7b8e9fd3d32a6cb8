"""What leads a person to the right words."""

import click
import pytest
from click.shell_completion import ShellComplete

from dispatcher.cli.main import cli


@pytest.mark.parametrize("command", ["drain", "pause"])
def test_stopping_everything_is_not_mistaken_for_stopping_one_vm(command):
    with pytest.raises(click.UsageError, match="`instance drain ID`"):
        cli.main([command, "i-0abc"], standalone_mode=False)


def test_a_row_completes_by_its_name_unless_others_share_it(daemon):
    names = ["nap-1", "nap-2", "nap-twin", "nap-twin"]
    jobs = [
        {"name": name, "row": f"n={n}", "command": ["true"], "priority": 0}
        for n, name in enumerate(names)
    ]
    for container in daemon.client.submit(jobs):
        daemon.client.cancel(container["uuid"])
    completer = ShellComplete(cli, {}, "crunch-dispatch", "")
    offered = completer.get_completions(["show", "--config", str(daemon.config)], "nap-")
    assert sorted(item.value for item in offered) == ["nap-1", "nap-2"]
