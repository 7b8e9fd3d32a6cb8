import fcntl
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from crunch_run.bundle import build
from test.crunch_run.client import Node, job
from test.drivers.first_boot.support import boot
from test.support.guest import Image
from test.support.polling import until

HOUR = 3600


@pytest.fixture
def image(image):
    assert boot(image, orphan_timeout_s=HOUR).returncode == 0
    return image


@pytest.fixture
def server(image, tmp_path):
    (tmp_path / "crunch-run").write_bytes(build())
    node = Node(tmp_path / "crunch-run", tmp_path)
    node.path.symlink_to(image.runner_directory)
    server = node.serve()
    yield server
    server.close()


def powers_off(image, uptime):
    """Runs what the timer runs."""
    (image.root / "proc/uptime").write_text(f"{uptime}.25 1.00\n")
    unit = (image.root / "etc/systemd/system/crunch-orphan.service").read_text()
    finished = image.sh(*re.search("ExecStart=/bin/sh (.*)", unit)[1].split())
    assert (finished.returncode, finished.stderr) == (0, "")
    return bool(image.calls("systemctl poweroff"))


def heard_at(image):
    return int((image.runner_directory / "contact").read_text().split()[1])


def test_a_vm_that_never_met_a_dispatcher_powers_off(image):
    assert not powers_off(image, heard_at(image) + HOUR - 1)
    assert powers_off(image, heard_at(image) + HOUR)


def test_a_vm_whose_first_boot_failed_powers_off(tmp_path):
    with Image(tmp_path) as image:
        image.fail("useradd", "no")
        assert boot(image, orphan_timeout_s=HOUR).returncode == 1
        assert not powers_off(image, HOUR - 1)
        assert powers_off(image, HOUR)


def test_a_list_request_puts_it_off(image, server):
    contact = image.runner_directory / "contact"
    contact.write_text(f"{contact.read_text().split()[0]} -9999 free\n")
    server.ask("list")
    assert heard_at(image) >= 0
    assert not powers_off(image, heard_at(image) + HOUR - 1)
    assert powers_off(image, heard_at(image) + HOUR)


def test_a_hold_forbids_it_across_a_reboot_until_it_is_lifted(image, server):
    server.ask("list", held=True)
    (image.root / "proc/sys/kernel/random/boot_id").write_text("another\n")
    assert not powers_off(image, 10**9)
    server.ask("list", held=False)
    assert powers_off(image, 10**9)


def test_after_a_reboot_the_time_counts_from_the_boot(image):
    (image.runner_directory / "contact").write_text("earlier 999999 free\n")
    assert not powers_off(image, HOUR - 1)
    assert powers_off(image, HOUR)


def test_an_attempt_forbids_it_until_it_is_forgotten(image, server):
    server.start("a", "sleep 600")
    assert not powers_off(image, 10**9)
    server.ask("kill", attempt="a")
    server.result("a")
    assert not powers_off(image, 10**9)
    server.ask("forget", attempt="a")
    assert powers_off(image, 10**9)


def test_nothing_starts_once_it_is_decided(image, server):
    assert powers_off(image, 10**9)
    assert "shut down" in server.ask("start", **job("a", "true"))["error"]
    assert server.ask("list")["broken"]


def test_it_waits_for_a_start_that_is_under_way(image):
    def waiting():
        with suppress(psutil.NoSuchProcess):
            return "flock" in [child.name() for child in psutil.Process().children(recursive=True)]

    with ThreadPoolExecutor(1) as thread:
        with (image.runner_directory / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            verdict = thread.submit(powers_off, image, 10**9)
            until(lambda: verdict.done() or waiting())
            (image.runner_directory / "attempts/a").mkdir(parents=True)
        assert not verdict.result()
