"""Both lines of py-tes, which refuse any field or state that they do not know."""

import json
import os
from pathlib import Path

import pytest

from test.clients.conftest import TOKEN, call, installed

pytestmark = pytest.mark.real

PROGRAM = Path(__file__).with_name("py_tes_user.py")


@pytest.mark.parametrize(("venv", "version"), [("py-tes", "1.1."), ("snakemake", "0.4.2")])
def test_every_call_works(site, data, bash_image, venv, version):
    python = installed(venv) / "bin/python"
    assert call(python, "-c", "import tes; print(tes.__version__)").startswith(version)
    (data / "file").write_text("from a file ")
    printed = call(python, PROGRAM, site.url, bash_image, data, env=os.environ | {"TOKEN": TOKEN})
    seen = json.loads(printed)

    tasks = seen["tasks"]
    assert {name: task["state"] for name, task in tasks.items()} == {
        "good": "COMPLETE",
        "failing": "EXECUTOR_ERROR",
        "lacking": "SYSTEM_ERROR",
        "cancelled": "CANCELED",
    }
    assert (data / "upper").read_text() == "FROM A FILE AND INLINE"
    assert (tasks["good"]["name"], tasks["good"]["tags"]) == ("shout", {"project": "demo"})
    [log] = tasks["good"]["logs"]
    assert [(step["stdout"], step["stderr"]) for step in log["logs"]] == [
        ("first\n", ""),
        ("", "second\n"),
    ]
    assert [(file["path"], int(file["size_bytes"])) for file in log["outputs"]] == [
        ("/out/upper", 22)
    ]
    assert [step["exit_code"] for step in tasks["failing"]["logs"][0]["logs"]] == [3]
    assert "absent" in str(tasks["lacking"]["logs"][0]["system_logs"])

    for ids in seen["listed"]:
        assert [ids.count(task["id"]) for task in tasks.values()] == [1] * 4
    assert f"file://{site.data}" in [url.rstrip("/") for url in seen["storage"]]
    assert seen["bad task"][0] == 400 and "/etc/passwd" in seen["bad task"][1]
    assert seen["bad token"][0] == 403
