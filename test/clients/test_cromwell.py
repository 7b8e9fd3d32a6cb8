"""examples/cromwell, run by Cromwell itself."""

import json
import os
from pathlib import Path

import pytest

from test.clients.conftest import EXAMPLES, TOKEN, call, installed

pytestmark = pytest.mark.real

NUMBERS = range(1, 101)


def test_a_scatter_with_globs_gives_the_right_results(site, data, bash_image):
    (data / "numbers").write_text("".join(f"{number}\n" for number in NUMBERS))
    inputs = {"multiples.numbers": str(data / "numbers"), "multiples.image": bash_image}
    (data / "inputs.json").write_text(json.dumps(inputs))
    # Java is beyond the guard on outside traffic, so it may resolve no other name.
    (data / "hosts").write_text(f"127.0.0.1 localhost {os.uname().nodename}\n")
    call(
        installed("cromwell/bin/java"),
        "-XX:TieredStopAtLevel=1",
        "-XX:+UseSerialGC",
        "-Djdk.net.hosts.file=hosts",
        f"-Dconfig.file={EXAMPLES}/cromwell/cromwell.conf",
        *("-jar", installed("cromwell/share/cromwell/cromwell.jar")),
        *("run", EXAMPLES / "cromwell/multiples.wdl"),
        *("--inputs", "inputs.json", "--metadata-output", "metadata.json"),
        cwd=data,
        env=os.environ | {"CRUNCH_DISPATCH_URL": site.url, "CRUNCH_DISPATCH_TOKEN": TOKEN},
    )

    outputs = json.loads((data / "metadata.json").read_text())["outputs"]
    assert outputs["multiples.total"] == 1683 + 735
    for divisor, paths in zip((3, 7), outputs["multiples.parts"], strict=True):
        assert [[*map(int, Path(path).read_text().split())] for path in paths] == [
            [n for n in NUMBERS if n % divisor == 0 and n % 2 == odd] for odd in (0, 1)
        ]
    assert [task["state"] for task in site.tasks("multiples.")] == ["COMPLETE"] * 3
