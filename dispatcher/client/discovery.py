"""Finds the server: by the environment, else by a config or the default state directory."""

import os
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from dispatcher.client.errors import Denied, Unreachable
from dispatcher.client.leader import Role, ask_roles, await_leader
from dispatcher.client.transport import ServerAddress
from dispatcher.config.paths import ArvadosFile, default_state_dir, overlooked, read_config
from dispatcher.model.errors import ADD_A_TOKEN, InvalidInput

URL_VARIABLE = "CRUNCH_DISPATCH_URL"
TOKEN_VARIABLE = "CRUNCH_DISPATCH_TOKEN"


def locator(config: Path | None, url: str = "", token: str = "") -> Callable[[], ServerAddress]:
    """`url` and `token` take the place of the environment's."""
    source = "url" if url else URL_VARIABLE
    url = (url or os.environ.get(URL_VARIABLE, "")).strip()
    token = (token or os.environ.get(TOKEN_VARIABLE, "")).strip()
    state_dir = default_state_dir()
    if config and not (url and token):
        state_dir, configured, internal_urls = _read_config(config)
        if not url and internal_urls and not os.access(state_dir / "url", os.R_OK):
            url, source = ",".join(each.rstrip("/") for each in internal_urls), "InternalURLs"
        if not (token := token or configured):
            raise Denied(f"{config} has no ManagementToken, so nobody gets in. {ADD_A_TOKEN}")
    urls = list(dict.fromkeys(filter(None, map(str.strip, url.split(",")))))
    if url:
        for each in urls or [url]:
            _check_url(each, source)
        url = urls[0] if len(urls) == 1 else url
        # A generated token goes only to the server that made it.
        if not token and url.rstrip("/") != _read(state_dir / "url"):
            raise Denied(f"{source} is set, so set {TOKEN_VARIABLE} too.")

    def locate() -> ServerAddress:
        server = ServerAddress(url or _read(state_dir / "url"), token or _read(state_dir / "token"))
        if not server.url:
            raise Unreachable(f"no server is running in {state_dir}. {_advice(config, state_dir)}")
        if not server.token:
            raise Denied(
                f"{server.url} needs the ManagementToken of its config: "
                f"give that file as --config, or set {TOKEN_VARIABLE}.",
                f"If the file has none, nobody gets in. {ADD_A_TOKEN}",
            )
        if not (server.token.isascii() and server.token.isprintable()):
            raise Denied("the token holds characters that no token has. Copy it again.")
        return _leader_among(urls, server.token) if len(urls) > 1 else server

    return locate


def _advice(config: Path | None, state_dir: Path) -> str:
    if isinstance(config, ArvadosFile):
        return f"Start one with `crunch-dispatch serve --arvados --config {config}`."
    if any(state_dir.glob("arvados-*/url")):
        return "For the one that serves an Arvados cluster, give --arvados."
    if hint := overlooked(config):
        return hint
    serve = f"crunch-dispatch serve{f' --config {config}' if config else ''}"
    other = "" if config else f", name one with --config or {URL_VARIABLE}"
    return f"Start one with `{serve}`{other}, or use `run --local`."


def _leader_among(urls: list[str], token: str) -> ServerAddress:
    roles = await_leader(urls, token)
    leader = next((url for url, role in roles.items() if role is Role.LEADER), None)
    if leader is None:
        found = "; ".join(f"{url} {roles[url].value}" for url in urls)
        if Role.DENYING in roles.values():
            raise Denied(f"{found}. Set {TOKEN_VARIABLE} to the ManagementToken.")
        raise Unreachable(f"no dispatcher leads: {found}. Look at their logs.")
    others = [url for url in urls if url != leader]
    return ServerAddress(leader, token, lambda: Role.LEADER in ask_roles(others, token).values())


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except PermissionError:
        raise Denied(
            f"you may not read {path}. Set {URL_VARIABLE} and {TOKEN_VARIABLE} instead."
        ) from None


def _check_url(url: str, source: str) -> None:
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        valid = parts.scheme in ("http", "https") and bool(host) and parts.port != 0
    except ValueError:
        valid = False
    if not (valid and url.isascii() and url.isprintable()) or any(mark in url for mark in " @,"):
        raise InvalidInput(
            f"{source}: must look like http://127.0.0.1:9006, or several with commas"
        )


def _read_config(path: Path) -> tuple[Path, str, list[str]]:
    """Pick out the state directory, token and InternalURLs. The schema is slow to import."""
    from dispatcher.config.yaml_text import load_text_scalars

    body, cluster_id = load_text_scalars(read_config(path), str(path)).data or {}, "local"
    try:
        if "Clusters" in body:
            ((cluster_id, body),) = body["Clusters"].items()
        ours, internal_urls = body.get("Dispatch") or {}, []
        on_arvados = isinstance(path, ArvadosFile) or str(ours.get("Queue")).lower() == "arvados"
        if on_arvados:
            service = (body.get("Services") or {}).get("DispatchCloud") or {}
            internal_urls = [url for url in service.get("InternalURLs") or () if url != "SAMPLE"]
        given = ours.get("StateDir") or str(default_state_dir(cluster_id if on_arvados else ""))
        state_dir = os.path.expanduser(given.removeprefix("file://"))
        token = (body.get("ManagementToken") or "").strip()
        return Path(os.path.abspath(path.parent / state_dir)), token, internal_urls
    except (AttributeError, TypeError, ValueError):
        raise InvalidInput(
            f"{path}: not a valid config. `crunch-dispatch config check --config {path}` says why."
        ) from None
