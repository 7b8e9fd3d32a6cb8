"""examples/align, in an image that is built from this machine's bwa and samtools."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from test.support.host_files import programs_layer
from test.support.registry import busybox_layer

EXAMPLE = Path(__file__).parents[1] / "examples" / "align"
SAMPLES = ("007", "liver", "lung")


def call(folder, *argv):
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.real
def test_its_results_equal_those_of_the_tools_run_by_hand(podman, registry, tmp_path):
    folder = tmp_path / "align"
    shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns("data", "results"))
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

    call(folder, sys.executable, "make_data.py")
    [command] = re.findall(r"^crunch-dispatch (.*)", (folder / "README.md").read_text(), re.M)
    argv = [sys.executable, "-m", "dispatcher", *command.split(), "--config", "../config.json"]
    printed = call(folder, *argv)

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
    assert call(folder, "samtools", "view", "-c", "-F", "4", "results/merged.bam") == "6000\n"
    coverage = call(folder, "samtools", "coverage", "hand.bam")
    assert printed == (folder / "results/coverage.tsv").read_text() == coverage
