"""Follows docs/tutorial.md. Each `sh` block is run, and must print the `text` block after it."""

import re
import shlex
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"


def steps():
    block = r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?"
    return re.findall(block, PAGE.read_text(), re.M | re.S)


def script(steps, folder):
    """All of them in one shell. Each one's output goes to a file named by its position."""
    lines = ["set -euo pipefail"]
    for position, (command, expected) in enumerate(steps):
        output = folder / str(position)
        step = f"{{ {command}}} > {output} 2>&1"
        if command.startswith("crunch-dispatch serve"):
            step = f"{command.strip()} > {output} 2>&1 & server=$!\n"
            step += f"until grep -qs listening {output}; do kill -0 $server; sleep 0.05; done"
        elif command.startswith("crunch-dispatch status"):
            # A reader is slower than the containers' start.
            first = shlex.quote(expected.splitlines()[0])
            step = f"for _ in {{1..10}}; do {step}; grep -qF {first} {output} && break; done"
        lines.append(step)
    return "\n".join(lines)
