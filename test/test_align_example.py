"""examples/align with this machine's bwa and samtools: its results, and what a second run does."""

import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from test.service.conftest import own_daemon  # noqa: F401
from test.support.daemon import COMMAND, cli, gate, start
from test.support.host_files import programs_layer
from test.support.polling import until
from test.support.registry import busybox_layer

EXAMPLE = Path(__file__).parents[1] / "examples" / "align"
SAMPLES = ("007", "brain", "heart", "liver", "lung", "skin")
pytestmark = pytest.mark.real


def call(folder, *argv):
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "align"
    shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns("data", "results"))
    call(folder, sys.executable, "make_data.py")
    return folder


def test_its_results_equal_those_of_the_tools_run_by_hand(podman, registry, folder, tmp_path):
    layers = [busybox_layer(), programs_layer("bwa", "samtools")]
    pushed = registry.push_layers("test/align:1", layers)
    # As after the README's build, the engine has the image under a name that no registry knows.
    podman.run("pull", "--tls-verify=false", pushed)
    podman.run("tag", pushed, "localhost/crunch-align:1")
    config = {
        "Dispatch": {"EngineEnvironment": podman.environment},
        "Containers": {"RuntimeEngine": "podman"},
        "InstanceTypes": {"small": {"VCPUs": 4, "RAM": "8GiB"}},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))

    printed, _ = (
        call(folder, *COMMAND, *command.split(), "--config", "../config.json")
        for command in re.findall(
            r"^crunch-dispatch (.*)", (folder / "README.md").read_text(), re.M
        )
    )

    def alignments(bam):
        return call(folder, "samtools", "view", bam).splitlines()

    call(folder, "bwa", "index", "data/reference.fa")
    for sample in SAMPLES:
        group, reads = rf"@RG\tID:{sample}\tSM:{sample}", [f"data/{sample}_{n}.fq" for n in "12"]
        call(folder, "bwa", "mem", "-R", group, "-o", "hand.sam", "data/reference.fa", *reads)
        call(folder, "samtools", "sort", "-o", f"{sample}.bam", "hand.sam")
        assert alignments(f"results/bam/{sample}.bam") == alignments(f"{sample}.bam")
    call(folder, "samtools", "merge", "hand.bam", *(f"{sample}.bam" for sample in SAMPLES))
    assert alignments("results/merged.bam") == alignments("hand.bam")
    assert call(folder, "samtools", "view", "-c", "-F", "4", "results/merged.bam") == "12000\n"
    coverage = call(folder, "samtools", "coverage", "hand.bam")
    assert printed == (folder / "results/coverage.tsv").read_text() == coverage
    assert read_groups(folder, "results/samples/kidney.bam") == {"kidney.1", "kidney.2"}
    assert read_groups(folder, "results/samples/spleen.bam") == {"spleen.1"}


def read_groups(folder, bam):
    return set(re.findall(r"\tRG:Z:(\S+)", call(folder, "samtools", "view", bam)))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("server", ["local", "remote"])
def test_a_second_run_neither_repeats_nor_damages_finished_work(folder, server, request):
    where = ["--local"]
    if server == "remote":
        where = ["--config", request.getfixturevalue("own_daemon").config]
    job, sheet = folder / "align.yaml", folder / "samples.csv"
    job.write_text(re.sub(r"  image: .*\n", "", job.read_text()))
    lines = sheet.read_text().splitlines(keepends=True)

    def run(*options, code=0):
        """The containers that were not reused."""
        args = "align.yaml", "--each", "samples.csv", "--reuse", "--json", *where, *options
        done = cli("run", *args, cwd=folder, text=True)
        assert done.returncode == code, done.stderr
        items = json.loads(done.stdout)["items"]
        return [f"{c['name']} {c['row']}".strip() for c in items if not c["reused_from"]], items

    # Two samples are added to four.
    sheet.write_text("".join(lines[:5]))
    assert len(run()[0]) == 10
    sheet.write_text("".join(lines))
    ran, items = run()
    new = [f"{step} sample={name}" for step in ("align", "stats") for name in ("heart", "brain")]
    assert (ran, len(items)) == ([*new, "merge"], 14)
    assert read_groups(folder, "results/merged.bam") == set(SAMPLES)

    # Only the last step is changed.
    edit(job, "samtools coverage", "samtools coverage --no-header")
    assert run()[0] == ["merge"]
    assert (folder / "results/coverage.tsv").read_text().startswith("chr1\t")

    # One sample is run again with a mistyped flag.
    good = (folder / "results/bam/liver.bam").read_bytes()
    edit(job, "sort -m", "sort --mem")
    _, (_, failed, *_) = run("--rows", "2", code=1)
    assert (failed["row"], failed["exit_code"]) == ("sample=liver", 1)
    assert (folder / "results/bam/liver.bam").read_bytes() == good
    assert (folder / f"results/bam/.crunch-failed/{failed['uuid']}/liver.bam").read_bytes() == b""
    edit(job, "sort --mem", "sort -m")

    # A sample is dropped from the sheet.
    sheet.write_text("".join(line for line in lines if not line.startswith("lung")))
    assert run()[0] == ["merge"]
    assert (folder / "results/bam/lung.bam").exists()
    assert read_groups(folder, "results/merged.bam") == set(SAMPLES) - {"lung"}
    assert "lung" not in (folder / "results/mapped.txt").read_text()


def test_a_run_whose_terminal_closed_can_be_fetched(folder, own_daemon, tmp_path):  # noqa: F811
    daemon, go, elsewhere = own_daemon, tmp_path / "go", tmp_path / "elsewhere"
    align = "bwa index in/reference.fa && bwa mem in/reference.fa in/liver_1.fq > out"
    args = "--input", "data:in", "--output", "out", "--", "sh", "-c", f"{gate(go)}; {align}"
    with start(*daemon.args("run", *args), cwd=folder) as running:
        [container] = until(lambda: daemon.client.page(state="Running")["items"])
        running.send_signal(signal.SIGHUP)
        assert f"fetch --wait {container['submission']}" in running.communicate()[1].decode()
    go.touch()
    assert daemon.cli("wait", container["uuid"], cwd=folder).returncode == 0
    assert not (folder / "out").exists()
    assert str(folder / "out") not in daemon.cli("show", container["uuid"], text=True).stdout

    elsewhere.mkdir()
    assert daemon.cli("fetch", container["submission"], cwd=elsewhere).returncode == 0
    assert call(elsewhere, "samtools", "view", "-c", "-F", "4", "out") == "1000\n"
