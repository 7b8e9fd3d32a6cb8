import pytest

from dispatcher.model.container import Outcome
from dispatcher.model.instance_type import InstanceType
from dispatcher.model.resources import Resources
from dispatcher.simulation.planning.figures import Figures, figures_of
from dispatcher.simulation.replay import Execution, Lease, Schedule, Task


def test_figures_match_a_schedule_worked_by_hand():
    kind = InstanceType("vm", "vm", vcpus=2, ram_bytes=400, price=3600)
    host = InstanceType("host", "host", vcpus=1, ram_bytes=200, price=3600, owned=True)
    asked = Resources(100, 100)
    tasks = [Task("a", "", 100, 36, asked), Task("b", "", 100, 44, asked, after=("a",))]
    leases = [Lease("1", kind, 100, 130), Lease("2", kind, 140, 280), Lease("3", host, 0, 999)]
    executions = [
        Execution("a", "1", 110, 128, Outcome.PREEMPTED),
        Execution("a", "2", 150, 186, Outcome.EXITED),
        Execution("b", "3", 256, 300, Outcome.EXITED),
    ]
    assert figures_of(tasks, Schedule(leases, executions, {})) == Figures(
        cost=60 + 140 + 200,
        mean_wait_s=(50 + 70) / 2,
        p95_wait_s=50,
        makespan_s=200,
        vcpu_use=pytest.approx(80 / 600),
        ram_use=pytest.approx(80 / 1200),
        instances=3,
        peak_instances=2,
        tasks_run=2,
        preempted_attempts=1,
        lost_vcpu_hours=pytest.approx(0.005),
        cost_by_type={"vm": 200, "host": 200},
        median_user_wait_s=(50 + 70) / 2,
        mean_wait_s_by_user={},
    )
