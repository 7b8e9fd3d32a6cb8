"""The Python client of crunch-dispatch. The names here are its whole public surface."""

from crunch_dispatch._client import Client
from crunch_dispatch._container import Container, ExecResult, NewContainer
from dispatcher.client.errors import Denied, Unreachable
from dispatcher.model.errors import Conflict, DispatchError, InvalidInput, NotFound

__all__ = [
    "Client",
    "Conflict",
    "Container",
    "Denied",
    "DispatchError",
    "ExecResult",
    "InvalidInput",
    "NewContainer",
    "NotFound",
    "Unreachable",
]
