"""Uploads the user's own files to a server that cannot see them, and downloads the outputs.

A path keeps its place below `transfer://ID/`, so one step finds there what another has written.
"""

import os
import secrets
import signal
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from crunch_run.protocol import Refused
from crunch_run.staging import patterns
from crunch_run.staging.listing import Listing, TreeEntry, look_at
from dispatcher.cli.signals import Interrupted
from dispatcher.cli.submitting.jobs import JobRequest
from dispatcher.cli.terminal import complain
from dispatcher.client.api import ApiClient
from dispatcher.client.errors import Unreachable
from dispatcher.client.own_files.paths import OwnPath, own_files, with_urls
from dispatcher.model.errors import DispatchError, InvalidInput, NotFound
from dispatcher.model.files import with_own_paths
from dispatcher.storage.transfers.body import BodyReceiver, Expected, packed, shared_mark

TRANSFERS = "/api/v1/transfers"


@contextmanager
def uploaded(client: ApiClient, job: JobRequest) -> Iterator[JobRequest]:
    """Run the job that this yields to its end within the block."""
    uploader = FileUploader(client, job)
    try:
        uploader.upload()
    except BaseException:
        uploader.release()
        raise
    try:
        yield uploader.job
    except InvalidInput:
        uploader.release()
        raise
    except (Interrupted, OSError, DispatchError) as cause:
        hung_up = isinstance(cause, Interrupted) and cause.number == signal.SIGHUP
        if hung_up or isinstance(cause, DispatchError):
            uploader.abandon()
        else:
            # The rest has been cancelled, but what had finished is worth having.
            uploader.download_outputs()
        raise
    uploader.download_outputs()


class FileUploader:
    """Moves one job's files through a transfer directory on the server.

    `job` is the job with its URLs pointing there. Files below a storage root that both sides can
    see are left where they are.
    """

    def __init__(self, client: ApiClient, job: JobRequest) -> None:
        self._client = client
        self._id = secrets.token_hex(16)
        self._route = f"{TRANSFERS}/{self._id}"
        inputs, outputs = (
            [(i["url"], str(i.get("path"))) for *_, i in own_files(job.entries, field)]
            for field in ("inputs", "outputs")
        )
        self._shared = _shared_roots(client, [url for url, _ in outputs])
        self._inputs = {url for url, _ in inputs if self._needs_transfer(url)}
        self._outputs: dict[str, set[str]] = defaultdict(set)
        for url, path in outputs:
            if self._needs_transfer(url):
                self._outputs[url].add(path)
        if missing := list(self._missing_inputs(job)):
            raise job.located(InvalidInput(*missing))
        self.job = replace(
            job,
            entries=with_urls(
                job.entries, lambda url: self._on_server(url) if self._needs_transfer(url) else url
            ),
        )

    def upload(self) -> None:
        if not self._inputs and not self._outputs:
            return
        for url in self._outputs:
            _check_writable(url)
        listings = list(_listings(self._inputs))
        size = sum(item.size for _, items in listings for item in items)
        self._client.call("PUT", self._route, {"bytes": size})
        for path, items in listings:
            query = {"path": path.lstrip("/")}
            self._client.upload(f"{self._route}/files", query, partial(_packed, path, items))

    def download_outputs(self) -> None:
        try:
            # One failure does not stop the rest.
            if problems := list(filter(None, map(self._download, self._outputs))):
                raise DispatchError(*problems)
        except BaseException:
            self.abandon()
            raise
        self.release()

    def release(self) -> None:
        if self._inputs or self._outputs:
            self._client.patience_s = 0
            with suppress(DispatchError):  # It expires by itself.
                self._client.call("DELETE", self._route)

    def abandon(self) -> None:
        if self._outputs:
            complain(
                "outputs that were not downloaded stay on the server for "
                f"Dispatch.Transfers.Lifetime, in transfers/{self._id}* of its state directory"
            )

    def _download(self, url: str) -> str | None:
        """Only to a place that the user named. Returns what went wrong."""
        paths = sorted(self._outputs[url])
        receive = partial(_receive, Path(url), Expected(paths))
        try:
            with suppress(NotFound):  # The container's own ending says why it is missing.
                body = {"path": url[1:], "outputs": paths}
                self._client.download(f"{self._route}/download", body, receive)
        except Unreachable:
            raise
        except (Refused, OSError, DispatchError) as error:
            return f"cannot download {url!r}: {with_own_paths(_cause(error))}"
        return None

    def _missing_inputs(self, job: JobRequest) -> Iterator[str]:
        """Those that no step can write either, before the work is paid for."""
        absent = {
            url for url in self._inputs if not os.path.exists(url) and not patterns.split(url)
        }
        written = set(map(Path, self._outputs))
        above = {folder for path in written for folder in path.parents}
        for index, number, item in own_files(job.entries, "inputs"):
            if item["url"] in absent and item.get("optional") in (None, False, "false"):
                path = Path(item["url"])
                if path not in above and written.isdisjoint([path, *path.parents]):
                    cause = f"no such file or directory: {str(path)!r}"
                    yield f"[{index}].inputs[{number}].url: {cause}"

    def _needs_transfer(self, url: str) -> bool:
        return isinstance(url, OwnPath) and not any(map(Path(url).is_relative_to, self._shared))

    def _on_server(self, url: str) -> str:
        return f"transfer://{self._id}{url}"


def _shared_roots(client: ApiClient, outputs: Sequence[str]) -> list[str]:
    return [
        root["path"]
        for root in client.call("GET", f"{TRANSFERS}/roots")["items"]
        if root["mark"]
        and root["mark"] == shared_mark(root["path"])
        and not (root["read_only"] and any(Path(o).is_relative_to(root["path"]) for o in outputs))
    ]


def _check_writable(url: str) -> None:
    """Before the work is paid for."""
    nearest = next(folder for folder in Path(url, "_").parents if os.path.exists(folder))
    if nearest == Path(url) and not nearest.is_dir():
        nearest = nearest.parent
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InvalidInput(f"cannot write {url!r}: {str(nearest)!r} is not a writable directory")


def _listings(urls: set[OwnPath]) -> Iterator[tuple[str, list[TreeEntry]]]:
    """What is missing is left out: an earlier step may write it, or else the server names it."""
    whole: set[Path] = set()
    for url in sorted(urls, key=lambda url: Path(url).parts):
        if not whole.isdisjoint([Path(url), *Path(url).parents]):
            continue
        wild = None if os.path.exists(url) else patterns.split(url)
        path, glob = wild or (url.rstrip("/"), None)
        listing = Listing(os.path.realpath)
        if os.path.exists(path):
            with _reading(url):
                listing.add(look_at("", path), glob)
        for name, why in listing.skipped:
            complain(f"not uploaded: {os.path.join(path, name).rstrip('/')!r} {why}")
        if listing.items:
            whole.add(Path(url))
            yield path, listing.items


def _packed(path: str, items: list[TreeEntry]) -> Iterator[bytes]:
    with _reading(path):
        yield from packed(items)


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (Refused, OSError) as error:
        culprit = getattr(error, "filename", None) or path
        raise InvalidInput(f"cannot upload {culprit!r}: {_cause(error)}") from None


def _receive(destination: Path, expected: Expected, chunks: Iterator[bytes]) -> None:
    with closing(BodyReceiver(destination, expected)) as receiver:
        for chunk in chunks:
            receiver.feed(chunk)
        receiver.commit()


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
