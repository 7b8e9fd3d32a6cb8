"""examples/snakemake, run by an unmodified Snakemake with its TES plugin."""

import os
import shutil

import pytest

from test.clients.conftest import EXAMPLES, TOKEN, TesSite, call, installed
from test.scheduler.staging.conftest import files
from test.support.host_files import programs_layer
from test.support.registry import busybox_layer

pytestmark = pytest.mark.real

REPORT = b"""\
333 numbers add up to 166833
142 numbers add up to 71071
90 numbers add up to 45045
"""


@pytest.fixture
def venv():
    return installed("snakemake")


@pytest.fixture
def site(podman, registry, venv, tmp_path):
    """Has what the example's Dockerfile would give. Python's files are mounted, to save a copy."""
    python = (venv / "bin/python").resolve()
    library = python.parents[1] / "lib" / python.name
    extensions = [python, *library.glob("lib-dynload/*.so"), *venv.rglob("*.so")]
    layers = [busybox_layer(), programs_layer("bash", "rsync", extensions=extensions)]
    variables = f"PATH={venv}/bin:/bin PIP_NO_INDEX=1 PIP_NO_DEPS=1 PIP_FIND_LINKS={venv}/wheels"
    pushed = registry.push_layers("test/snakemake:1", layers, Env=variables.split())
    podman.run("pull", "--tls-verify=false", pushed)
    podman.run("tag", pushed, "localhost/crunch-snakemake:1")
    site = TesSite(tmp_path, podman, mounts=[python.with_name("python3"), library, venv])
    yield site
    site.close()


def test_the_examples_results_equal_those_of_a_local_run(site, venv, tmp_path):
    def snakemake(name, *options):
        folder = shutil.copytree(EXAMPLES / "snakemake", tmp_path / name)
        variables = {"HOME": str(tmp_path), "SNAKEMAKE_TES_TOKEN": TOKEN}
        call(venv / "bin/snakemake", *options, cwd=folder, env=os.environ | variables)
        return folder

    local = snakemake("local", "--cores=2")
    snakemake(
        "remote",
        "--profile=profile",
        f"--tes-url={site.url}",
        f"--default-storage-prefix={site.shared}",
    )

    assert files(site.shared / "results") == files(local / "results")
    assert (site.shared / "results/report.txt").read_bytes() == REPORT
    tasks = site.tasks("snakejob.")
    assert {task["state"] for task in tasks} == {"COMPLETE"}
    sizes = sorted((task["name"].split(".")[1], task["resources"]["cpu_cores"]) for task in tasks)
    assert sizes == [*[("multiples", 2)] * 3, ("numbers", 1), ("report", 1)]
    assert TOKEN not in str(tasks)
