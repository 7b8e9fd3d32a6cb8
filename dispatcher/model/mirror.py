"""Containers with files at absolute paths. On a node, their work directory mirrors `/`."""

import posixpath

from dispatcher.model.container import Spec

WORK = "/work"


def needs_mirror(spec: Spec) -> bool:
    for step in spec.steps:
        if step.workdir is not None or step.stdin or step.stdout or step.stderr:
            return True
    for entry in spec.inputs + spec.outputs:
        if entry.path.startswith("/"):
            return True
    return bool(spec.volumes)


def absolute(path: str) -> str:
    return posixpath.normpath(posixpath.join(WORK, path))
