"""Drives the real zipapp, as a dispatcher would."""

import json
import os
import subprocess
import sys

import psutil

from test.support.polling import until

# Set RUNNER_TEST_PYTHON to try the runner on another interpreter, such as the oldest supported.
PYTHON = os.environ.get("RUNNER_TEST_PYTHON", sys.executable)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def job(attempt, *commands, env=None, image=None, **fields):
    """A command that is a string is a shell script."""
    argvs = [["sh", "-c", c] if isinstance(c, str) else c for c in commands]
    steps = [{"command": argv, "env": env or {}, "image": image} for argv in argvs]
    defaults = {"number": 1, "engine": "process", "kill_grace_s": 60, "timeout_s": None}
    return {
        "attempt": attempt,
        "container": f"c-{attempt}",
        "job": {**defaults, "steps": steps, **fields},
    }


class Node:
    def __init__(self, zipapp, root):
        self.path = root / "node"
        self.argv = [PYTHON, "-I", "-S", str(zipapp), "--dir", str(self.path)]
        self.stderr = root / "stderr"
        self.servers = []

    def serve(self, wrapper=()):
        with self.stderr.open("ab") as stderr:
            self.servers.append(Server([*wrapper, *self.argv, "--serve"], stderr))
        return self.servers[-1]

    def command(self, *arguments, stdin=""):
        argv = [*self.argv, *arguments]
        return subprocess.run(argv, input=stdin, capture_output=True, text=True, timeout=60)

    def pidfile(self, attempt):
        return self.path / "attempts" / attempt / "pid"

    def facts(self, attempt):
        lines = filter(None, self.pidfile(attempt).read_text().splitlines())
        return {name: fact for line in lines for name, fact in json.loads(line).items()}

    def supervisor(self, attempt):
        return self.facts(attempt)["supervisor"][0]


class Server:
    def __init__(self, argv, stderr):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=stderr)
        self.exits = {}
        self.count = 0
        assert self.receive() == {"event": "hello", "protocol": 1}

    def write(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def send(self, op, **fields):
        self.count += 1
        self.write(json.dumps({"id": self.count, "op": op, **fields}).encode() + b"\n")

    def receive(self):
        message = json.loads(self.process.stdout.readline().decode("ascii"))
        if message.get("event") == "exit":
            self.exits[message["status"]["attempt"]] = message["status"]
        if "bytes" in message:
            message["data"] = self.process.stdout.read(message["bytes"])
        return message

    def reply(self):
        while (message := self.receive()).get("id") != self.count:
            pass
        return message

    def ask(self, op, **fields):
        self.send(op, **fields)
        return self.reply()

    def start(self, attempt, *commands, **fields):
        return self.ask("start", **job(attempt, *commands, **fields))["status"]

    def result(self, attempt):
        """Waits for the exit event, and asks nothing."""
        while attempt not in self.exits:
            self.receive()
        return self.exits[attempt]["result"]

    def run(self, attempt, *commands, **fields):
        self.start(attempt, *commands, **fields)
        return self.result(attempt)

    def log(self, attempt, stream="stdout"):
        data = b""
        while chunk := self.ask("read", attempt=attempt, stream=stream, offset=len(data))["data"]:
            data += chunk
        return data

    def pids(self, attempt, count):
        """Waits until the command has printed this many PIDs."""
        until(lambda: self.log(attempt).count(b"\n") >= count)
        return [int(word) for word in self.log(attempt).split()[:count]]

    def phases(self):
        return {status["attempt"]: status["phase"] for status in self.ask("list")["attempts"]}

    def close(self):
        """Returns only once nobody holds the server's stdout."""
        if not self.process.stdin.closed:
            self.process.communicate(timeout=30)
        return self.process.returncode
