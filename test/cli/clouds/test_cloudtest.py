import asyncio
import json
import signal
import socket
from dataclasses import replace

import pytest

from dispatcher.config.load import load_config
from dispatcher.service.cloudtest import choose_types, run_cloud_tests
from dispatcher.service.cloudtest_report import CloudStep, Observer
from dispatcher.worker.ssh.connector import SshNode
from test.cli.clouds.conftest import ALWAYS
from test.drivers import end_to_end
from test.support.polling import until


def steps_of(account):
    config = load_config(account.config)
    quiet = Observer(*[lambda *_: None] * 3)
    [report] = asyncio.run(
        run_cloud_tests(config, choose_types(config, None, None), quiet, asyncio.Event())
    )
    return {result.step: result for result in report.steps}


def failures(steps):
    return [step for step, result in steps.items() if result.status == "failed"]


def test_each_clouds_cheapest_type_is_tried_though_one_cloud_fails(account):
    account.configure(a={"Outages": ALWAYS}, b={"IgnoredDestroys": 1})
    result = account.run("cloudtest", "--json")
    a, b = json.loads(result.stdout)["items"]
    assert (result.returncode, a["ok"], b["ok"], b["instance_type"]) == (1, False, True, "b-cheap")
    assert [(s["step"], s["detail"]) for s in a["steps"]] == [
        ("list", "bad credentials (AuthFailure)")
    ]
    assert [step["step"] for step in b["steps"]] == list(CloudStep)
    assert "cloud a failed at: list" in result.stderr
    assert not account.billed()


def test_a_misspelt_type_is_bad_input(account):
    result = account.run("cloudtest", "--type", "a-daer")
    assert result.returncode == 2 and "try one of: a-dear" in result.stderr


@pytest.mark.parametrize(
    ("faults", "settings", "step", "words"),
    [
        ({"Refusals": 1}, {}, "create", "change ImageID"),
        ({"LostAnswers": 1, "Lags": 3}, {"TimeoutBooting": "1m"}, "create", "no answer"),
        ({"Lags": ALWAYS}, {}, "listed", "no listing shows"),
        ({"Stopped": 1}, {}, "listed", "no valid host"),
        ({}, {"BootProbeCommand": "false"}, "boot", "BootProbeCommand"),
    ],
)
def test_a_failed_step_is_named_and_nothing_is_left(account, faults, settings, step, words):
    account.configure({"TimeoutBooting": "0.3s"} | settings, a=faults)
    steps = steps_of(account)
    assert failures(steps) == [step]
    assert words in steps[step].detail + steps[step].advice
    assert steps["destroy"].status == "ok" and not account.billed()


def test_a_first_boot_that_has_failed_is_not_waited_for(account):
    probe = "echo first boot failed to install podman >&2; false"
    account.configure({"TimeoutBooting": "20s", "BootProbeCommand": probe}, a={})
    steps = steps_of(account)
    assert failures(steps) == ["boot"] and "install podman" in steps["boot"].detail
    assert not steps["boot"].detail.startswith("after ") and not account.billed()


def test_a_static_host_is_not_waited_for(account):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        host = {"Address": f"127.0.0.1:{closed.getsockname()[1]}", "User": "crunch"}
        account.configure(
            {"Driver": "static", "TimeoutBooting": "20s"},
            a={"Hosts": [host], "KnownHosts": "hosts"},
        )
        del account.body["InstanceTypes"]["a-dear"]
        end_to_end.write_config(account.body, account.folder)
        (account.folder / "hosts").touch()
        steps = steps_of(account)
    assert failures(steps) == ["connect"] and "is not in" in steps["connect"].detail
    assert not steps["connect"].detail.startswith("after ")
    assert "security group" not in steps["connect"].advice


def test_no_connection_points_at_the_network(account):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        account.configure({"TimeoutBooting": "0.3s"}, a={"Port": closed.getsockname()[1]})
        steps = steps_of(account)
    assert failures(steps) == ["connect"] and not account.billed()
    for words in ("security group", "private address", "Bastion"):
        assert words in steps["connect"].advice


def test_tags_that_do_not_stick_and_a_destroy_that_fails_are_both_told(account, monkeypatch):
    monkeypatch.setattr("dispatcher.service.cloudtest.LISTING_LAG_S", 0.2)
    monkeypatch.setattr("dispatcher.service.cloudtest.DESTROY_S", 2)
    account.configure(a={"IgnoredTags": 1, "FailedDestroys": ALWAYS})
    steps = steps_of(account)
    assert failures(steps) == ["tags", "destroy"]
    assert "IdleBehavior" in steps["tags"].detail
    assert "Protected" in steps["destroy"].detail and "purge" in steps["destroy"].advice


def test_too_little_ram_warns_with_the_setting(account, monkeypatch):
    real_report = SshNode.report

    async def report(node):
        return replace(await real_report(node), ram_bytes=900 * 2**20)

    monkeypatch.setattr(SshNode, "report", report)
    steps = steps_of(account)
    assert not failures(steps) and steps["ram"].status == "warning"
    assert steps["ram"].advice == "set InstanceTypes.a-cheap.UsableRAM to 900MiB"


def test_wrong_output_fails(account, monkeypatch):
    async def read_log(*_):
        return b"other\n"

    monkeypatch.setattr(SshNode, "read_log", read_log)
    assert failures(steps_of(account)) == ["container"]


@pytest.mark.parametrize(
    ("number", "faults"),
    [
        (signal.SIGINT, {}),
        (signal.SIGTERM, {"LostAnswers": 1, "Lags": 3}),
        (signal.SIGHUP, {"Lags": ALWAYS}),
    ],
)
def test_a_signal_during_the_create_leaves_nothing_even_with_no_terminal(account, number, faults):
    account.configure(a={"Gate": 1} | faults)
    with account.start("cloudtest") as process:
        try:
            until((account.folder / "clouds/a/creating").exists)
            process.stdout.close()
            process.send_signal(number)
            assert b"cleaning up" in process.stderr.readline()
            assert b"not been answered" in process.stderr.readline()
            process.stderr.close()
            assert account.billed()
            (account.folder / "clouds/a/gate").touch()
            assert process.wait(60) == 128 + number
        finally:
            process.kill()
    assert not account.billed()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_purge_finds_what_a_kill_or_a_second_ctrl_c_leaves(account, number):
    account.configure(a={"Gate": 1})
    with account.start("cloudtest") as process:
        try:
            until((account.folder / "clouds/a/creating").exists)
            process.send_signal(signal.SIGINT)
            assert b"cleaning up" in process.stderr.readline()
            process.send_signal(number)
            process.wait(60)
        finally:
            process.kill()
    assert account.billed()
    assert account.run("purge", "--yes").returncode == 0
    assert not account.billed()


def test_it_works_beside_a_dispatcher_whose_instance_stays(account):
    with account.serving() as client:
        client.submit({"command": ["true"], **end_to_end.SMALL})
        until(lambda: list(client.containers(state="Complete")))
        before = account.billed()
        result = account.run("cloudtest")
        assert result.returncode == 0, result.stdout
        assert len(before) == 2 and account.billed() == before
        assert [instance["id"] in before for instance in client.instances()] == [True]
