"""The exit codes that scripts rely on."""

from dispatcher.client.replies import Json

FAILED = 1
BAD_INPUT = 2
NO_SERVER = 3
TIMED_OUT = 124
RUN_FAILED = 125
NOT_STARTED = 127
SIGNALLED = 128

_BY_OUTCOME = {"timeout": TIMED_OUT, "start_failed": NOT_STARTED, "oom": SIGNALLED + 9}


def of_container(container: Json) -> int:
    if container["outcome"] == "exited":
        return int(container["exit_code"])
    return _BY_OUTCOME.get(container["outcome"], RUN_FAILED)
