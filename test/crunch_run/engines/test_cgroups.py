"""The files are laid out as the kernel's documentation of each version has them."""

import shutil

from crunch_run.engines import cgroups
from crunch_run.engines.cgroups import Cgroup
from crunch_run.engines.protocol import StepUsage

V2 = {
    "cgroup.controllers": "cpuset cpu io memory pids\n",
    "job.slice/memory.current": "4096\n",
    "job.slice/memory.peak": "134217728\n",
    "job.slice/memory.events": "low 0\nhigh 0\nmax 19\noom 1\noom_kill 1\noom_group_kill 0\n",
    "job.slice/cpu.stat": "usage_usec 1500000\nuser_usec 1000000\nsystem_usec 500000\n",
}
V1 = {
    "memory/job/memory.max_usage_in_bytes": "8192\n",
    "memory/job/memory.oom_control": "oom_kill_disable 1\nunder_oom 0\noom_kill 0\n",
    "cpuacct/job/cpuacct.usage": "250000000\n",
}


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return str(root)


def test_v2_figures_outlast_their_cgroup(tmp_path):
    cgroup = Cgroup.of(b"0::/job.slice\n", lay_out(tmp_path, V2))
    assert cgroup.measure() == StepUsage(True, 2**27, 1.5)
    shutil.rmtree(tmp_path / "job.slice")
    assert cgroup.measure() == StepUsage(True, 2**27, 1.5)


def test_v2_without_a_peak_keeps_the_highest_sample(tmp_path):
    files = {**V2, "job.slice/memory.events": "max 3\noom 1\noom_kill 0\n"}
    del files["job.slice/memory.peak"]
    cgroup = Cgroup("job.slice", lay_out(tmp_path, files))
    for current in (9000, 5000):
        lay_out(tmp_path, {"job.slice/memory.current": f"{current}\n"})
        assert cgroup.measure() == StepUsage(False, 9000, 1.5)


def test_v1_is_read_by_controller(tmp_path):
    cgroup = Cgroup.of(b"4:memory:/job\n2:cpu,cpuacct:/job\n0::/other\n", lay_out(tmp_path, V1))
    assert cgroup.measure() == StepUsage(False, 8192, 0.25)


def test_delegation_is_read_from_the_users_manager(tmp_path):
    assert cgroups.delegated_controllers(str(tmp_path)) == []
    root = lay_out(tmp_path, {f"{cgroups.user_manager()}/cgroup.controllers": "memory pids\n"})
    assert cgroups.delegated_controllers(root) == ["memory", "pids"]
