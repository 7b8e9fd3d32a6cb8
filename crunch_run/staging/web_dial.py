"""HTTP connections that never reach a cloud's metadata service."""

from __future__ import annotations

import http.client
import ipaddress
import socket
import ssl
from functools import cache
from urllib.parse import SplitResult

CONNECT_TIMEOUT_S = 15.0
SILENCE_TIMEOUT_S = 60.0

# The metadata and host-agent addresses that are not link-local.
_METADATA = tuple(
    ipaddress.ip_network(network)
    for network in (
        "fd00:ec2::/32",  # AWS
        "168.63.129.16",  # Azure
        "fd20:ce::254",  # Google
        "100.100.100.200",  # Alibaba
        "192.0.0.192",  # Oracle
        "fd00:c1::a9fe:a9fe",  # Oracle
    )
)
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class Forbidden(Exception):
    pass


def is_forbidden(text: str) -> bool:
    """`text` is an address as the resolver gives it."""
    address = ipaddress.ip_address(text.partition("%")[0])
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return address.is_link_local or any(address in network for network in _METADATA)


def dial(url: SplitResult) -> http.client.HTTPConnection:
    """Connects to the very addresses that it checked, so a second answer from DNS is no way in."""
    host, secure = url.hostname or "", url.scheme == "https"
    default_port = 443 if secure else 80
    port = url.port or default_port
    connection = http.client.HTTPConnection(host, port)
    connection.default_port = default_port  # Keeps it out of the Host header, which S3 signs.
    addresses = [
        str(found[4][0]) for found in socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)
    ]
    for address in addresses:
        if is_forbidden(address):
            raise Forbidden(f"{address} is a link-local or metadata address")
    stream = _connect(addresses, port)
    stream.settimeout(SILENCE_TIMEOUT_S)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sock = _tls().wrap_socket(stream, server_hostname=host) if secure else stream
    return connection


def _connect(addresses: list[str], port: int) -> socket.socket:
    for address in addresses[:-1]:
        try:
            return socket.create_connection((address, port), CONNECT_TIMEOUT_S)
        except OSError:
            continue
    return socket.create_connection((addresses[-1], port), CONNECT_TIMEOUT_S)


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
