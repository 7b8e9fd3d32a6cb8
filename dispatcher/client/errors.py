"""What can go wrong between a client and its server."""

from dispatcher.model.errors import DispatchError


class Unreachable(DispatchError):
    """No whole answer came. The request may or may not have taken effect."""


class Denied(DispatchError):
    """The server does not accept the token."""
