"""Runs a command in a process of its own, forked from one that has done the slow imports."""

import multiprocessing
import os
import sys

from dispatcher.cli.main import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        __name__,
        "pytest",
        "alembic.command",
        "sqlalchemy.dialects.sqlite",
        "azure.mgmt.compute.operations",
        "azure.mgmt.network.operations",
        *(f"dispatcher.drivers.{name}.driver" for name in ("azure", "ec2", "openstack")),
        *(f"dispatcher.service.{name}" for name in ("catalog", "cloudtest", "daemon", "purge")),
    ]
)


def fork(args, env, stdout, stderr):
    """Returns the started Process, whose output is appended to those two paths."""
    args = [os.fspath(arg) for arg in args]
    process = _CONTEXT.Process(target=_main, args=(args, {**os.environ, **env}, stdout, stderr))
    process.start()
    return process


def finish(process, timeout_s):
    process.join(timeout_s)
    overdue = process.is_alive()
    process.kill()
    process.join()
    assert not overdue, f"the command had not ended after {timeout_s} s"
    return process.exitcode


def _main(args, env, stdout, stderr):
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in ((1, stdout), (2, stderr)):
        with open(path, "a") as file:
            os.dup2(file.fileno(), descriptor)
    sys.argv[1:] = args
    main()
