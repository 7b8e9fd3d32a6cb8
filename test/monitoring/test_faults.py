import asyncio

import pytest

from test.drivers import end_to_end
from test.drivers.ec2.conftest import account, proxy  # noqa: F401
from test.monitoring.promtool import assert_firing
from test.support.browser import problem_shown
from test.support.faults import FAULTS
from test.support.polling import until

pytestmark = pytest.mark.real
ALERTS = {
    "quota_reached": ["QuotaReached"],
    "bad_credentials": ["BadCredentials"],
    "bad_image": ["BadImage"],
    "instance_unreachable": ["InstanceUnreachable", "Error"],  # It is also most of its fleet.
    "pull_failed": ["PullFailed"],
    "budget_spent": ["BudgetSpent"],
    "disk_full": ["DiskFull"],
    "node_disk_full": ["NodeDiskFull"],
}


def status(fault):
    env = {"CRUNCH_DISPATCH_URL": fault.url, "CRUNCH_DISPATCH_TOKEN": fault.token}
    done = end_to_end.run("status", env=env)
    return done.returncode, " ".join(done.stdout.split())


def scrape(fault):
    with fault.client._open("GET", "/metrics", {}) as reply:
        return reply.read().decode()


@pytest.mark.parametrize("kind", FAULTS)
def test_status_names_it_an_alert_fires_and_both_clear(kind, tmp_path, request):
    with FAULTS[kind](tmp_path, request.getfixturevalue) as fault:
        until(lambda: fault.problem(kind))
        code, screen = status(fault)
        assert code == (0 if kind == "pull_failed" else 1), screen
        assert kind in screen and fault.cause in screen and fault.remedy in screen, screen
        shown = asyncio.run(problem_shown(fault.url, fault.token, kind))
        assert fault.cause in shown and fault.remedy in shown, shown
        during = scrape(fault)
        fault.mend()
        until(lambda: not fault.client.call("GET", "/api/v1/status")["problems"])
        code, screen = status(fault)
        assert code == 0 and screen.endswith("Problems none"), screen
        after = scrape(fault)
    assert_firing(tmp_path, (during, ALERTS[kind]), (after, []))
