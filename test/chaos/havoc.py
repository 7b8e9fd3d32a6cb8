"""Kills the processes of one dispatcher, each found through its own state directory."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

from crunch_run import processes
from crunch_run.state import pidfile
from crunch_run.teardown import end_everything
from test.support.daemon import start
from test.support.polling import until

START_UP_SHARE = 1 / 3
LIFE_S_MAX = 1.5


class Havoc:
    def __init__(self, config, seed):
        self.config = config
        self.state = config.parent / "state"
        self.log = config.parent / "log"
        self.landed = Counter()
        self.process = None
        self._rng = random.Random(seed)
        self._start_up_s = 1.0

    def lives(self, kills):
        """Yields before each life that gets as far as serving. Leaves a dispatcher running."""
        early = set(self._rng.sample(range(kills), round(kills * START_UP_SHARE)))
        for number in range(kills):
            if number in early:
                self._die_while_starting()
            else:
                self.serve()
                yield
                self._die_while_serving()
        self.serve()

    def serve(self):
        began = time.monotonic()
        self._launch()
        until(lambda: self._url.exists() or self.process.poll() is not None, 120)
        assert self.process.poll() is None, self.log.read_text()[-3000:]
        self._start_up_s = time.monotonic() - began

    def clean_up(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        for directory in self._runner_directories():
            end_everything(directory)

    @property
    def _url(self):
        return self.state / "url"

    def _launch(self):
        with self.log.open("a") as log:
            self.process = start("serve", "--config", self.config, stdout=log, stderr=log)

    def _die_while_starting(self):
        """Most of a start is imports, so the wait begins when the state directory is opened."""
        self._launch()
        until(lambda: self._has_opened_its_state() or self.process.poll() is not None, 120)
        deadline = time.monotonic() + self._rng.uniform(0, 0.1) * self._start_up_s
        until(lambda: time.monotonic() > deadline or self._url.exists())
        self._kill_dispatcher()

    def _has_opened_its_state(self):
        fds = f"/proc/{self.process.pid}/fd"
        with suppress(OSError):
            paths = [os.readlink(f"{fds}/{fd}") for fd in os.listdir(fds)]
            return any(path.startswith(str(self.state)) for path in paths)

    def _die_while_serving(self):
        life_s = self._rng.uniform(0.05, LIFE_S_MAX)
        # On a loaded machine, work may take a while to reach a node.
        deadline = time.monotonic() + self._rng.choice([0, self._start_up_s])
        until(lambda: self._alive("supervisor") or time.monotonic() > deadline)
        for kind in self._rng.choices(["supervisor", "server"], [3, 1], k=4):
            time.sleep(life_s / 5)
            self._kill_one(kind)
        time.sleep(life_s / 5)
        self._kill_dispatcher()
        self._kill_one("supervisor")

    def _kill_dispatcher(self):
        self.landed["start-up"] += not self._url.exists()
        # The port is about to be anyone's, so clients must stop using it.
        self._url.unlink(missing_ok=True)
        self.process.kill()
        assert self.process.wait() == -signal.SIGKILL, self.log.read_text()[-3000:]
        self._url.unlink(missing_ok=True)
        self.landed["dispatcher"] += 1

    def _kill_one(self, kind):
        if alive := self._alive(kind):
            processes.send(self._rng.choice(alive), signal.SIGKILL)
            self.landed[kind] += 1

    def _alive(self, kind):
        find = _busy_supervisors if kind == "supervisor" else _servers
        found = [process for path in self._runner_directories() for process in find(path)]
        return sorted(filter(processes.is_alive, found))

    def _runner_directories(self):
        return [*self.state.glob("*/*/lo-*/runner")]


def _busy_supervisors(directory):
    with suppress(FileNotFoundError):
        for attempt in os.listdir(directory / "attempts"):
            facts = pidfile.read_facts(f"{directory}/attempts/{attempt}")
            if "result" not in facts and (process := pidfile.supervisor_in(facts)):
                yield process


def _servers(directory):
    """Supervisors are on the same roster, but leave for the root directory."""
    with suppress(FileNotFoundError):
        for name in os.listdir(directory / "runners"):
            pid, start_ticks, _ = name.split(".")
            with suppress(OSError):
                if os.readlink(f"/proc/{pid}/cwd") != "/":
                    yield processes.Process(int(pid), int(start_ticks))
