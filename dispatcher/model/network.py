"""A container's network policy, as a request or the config writes it."""

import re

DEFAULT, NONE, ISOLATED = "default", "none", "isolated"
PORTS_MAX = 100

_NAMES = {DEFAULT: DEFAULT, NONE: NONE, ISOLATED: ISOLATED, "off": NONE, "on": ISOLATED}
# YAML 1.1 reads a bare `off` or `on` as a flag.
_NAMES |= {"false": NONE, "true": ISOLATED}
_PORT = re.compile(r"([0-9]{1,5})(?:/(tcp|udp))?")


def parse_network(value: object) -> str:
    if not isinstance(value, str | bool) or (name := _NAMES.get(str(value).lower())) is None:
        raise ValueError("must be default or none, or isolated for a bridge of its own")
    return name


def parse_ports(value: object) -> tuple[str, ...]:
    """Each once, as `8080/tcp`."""
    if not isinstance(value, list | tuple) or len(value) > PORTS_MAX:
        raise ValueError(f"must be a list of up to {PORTS_MAX} ports, such as [8080, 53/udp]")
    return tuple(dict.fromkeys(map(_port, value)))


def network_with(network: str | None, ports: tuple[str, ...]) -> str | None:
    """Ports imply the one network that can have them."""
    if ports and network not in (None, ISOLATED):
        raise ValueError(f"only an isolated network has ports, and this one is {network}")
    return ISOLATED if ports else network


def _port(value: object) -> str:
    text = str(value).strip().lower()
    match = _PORT.fullmatch(text)
    if not match or not 0 < int(match[1]) < 2**16:
        raise ValueError(f"{text[:40]!r} is not a port from 1 to 65535, such as 8080 or 53/udp")
    return f"{int(match[1])}/{match[2] or 'tcp'}"
