"""The benchmarks still run. Their figures are not judged here."""

import importlib
import pkgutil
import runpy
import sys
import tempfile

import pytest

import bench
from bench import exits, fleet, harness, latency, memory, throughput
from bench.__main__ import OTHERS, USUAL
from bench.harness import one_instance, serve


def test_the_one_command_knows_every_benchmark():
    names = {module.name for module in pkgutil.iter_modules(bench.__path__)} - {"__main__"}
    runnable = {name for name in names if hasattr(importlib.import_module(f"bench.{name}"), "main")}
    assert runnable - {"workflow", "variants"} == {*USUAL, *OTHERS}  # Those need a trace.


def test_the_harness_measures_a_real_server(monkeypatch):
    monkeypatch.setattr(harness, "IN_MEMORY", ())  # Many hosts keep /tmp in memory.
    with serve(**one_instance(latency.CLOCK["vcpus"])) as server:
        throughput.run_containers(server, throughput.PROGRAM, 3)
        assert latency.submit_to_start_ms(server) > 0
        assert all(memory.resident_bytes(server).values())
    assert not server.node_processes()


def test_a_directory_in_memory_is_refused(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    with pytest.raises(SystemExit, match=r"/dev/shm is on tmpfs.*set TMPDIR"), serve():
        pass


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("name", USUAL + OTHERS)
def test_help_runs_nothing(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit):
        runpy.run_module(f"bench.{name}", run_name="__main__")
    assert capsys.readouterr().out.startswith("usage:")


@pytest.mark.parametrize(
    "script, option, words",
    [(exits, "--workers", "300 exits need"), (fleet, "--watch", "at least 20")],
)
def test_a_run_too_small_to_measure_is_refused(script, option, words, capsys):
    with pytest.raises(SystemExit):
        script.main([option, "1"])
    assert words in capsys.readouterr().err
