"""What `run` does with the user's own files, before, while and after its job runs."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from dispatcher.cli.submitting.jobs import JobRequest
from dispatcher.cli.terminal import complain
from dispatcher.client.api import ApiClient
from dispatcher.client.background import Background
from dispatcher.client.own_files.paths import has_own_files, own_files
from dispatcher.client.own_files.whereabouts import with_whereabouts
from dispatcher.client.replies import Json, succeeded
from dispatcher.client.watch import ContainerWatch
from dispatcher.model.errors import DispatchError

if TYPE_CHECKING:
    from dispatcher.client.own_files.download import Downloader
    from dispatcher.client.own_files.upload import Upload


class JobFiles:
    """Uploads a job's files as its block begins, and downloads the outputs as containers end.

    It moves nothing for a job with no such files. A server that uses them `in_place` gets a copy
    only of a folder from which some files are left out.
    """

    def __init__(self, client: ApiClient, job: JobRequest, in_place: bool) -> None:
        self.client = client
        self._job = job
        self._moves_files = has_own_files(job.entries)
        if in_place:
            inputs = own_files(job.entries, "inputs")
            self._moves_files = any(item["url"].leave_out for *_, item in inputs)
        self._cleanup = ExitStack()
        self._upload: Upload | None = None
        self._downloader: Downloader | None = None

    def __enter__(self) -> Self:
        if self._moves_files:
            # A `run` with no files starts sooner without these.
            from dispatcher.client.own_files.download import Downloader
            from dispatcher.client.own_files.upload import MissingInputs, Upload

            try:
                self._upload = upload = Upload(self.client, self._job.entries, complain)
            except MissingInputs as error:
                raise self._job.located(error) from None
            self._cleanup.enter_context(upload.sent())
            self._job = replace(self._job, entries=upload.entries)
            own = upload.area, upload.run
            self._downloader = Downloader(self.client, os.getcwd(), complain, own)
            self._cleanup.callback(self._downloader.close)
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.__exit__(*error)

    @property
    def lifetime_s(self) -> float | None:
        return self._upload.lifetime_s if self._upload else None

    def submit(self) -> list[Json]:
        return self._job.submit(self.client)

    def follow(self, watch: ContainerWatch, threads: Background) -> None:
        if self._downloader:
            self._downloader.follow(watch, threads)
        else:
            threads.join()

    def download_what_has_ended(self, submission: str) -> None:
        """The rest has been cancelled, but what had finished is worth having."""
        if self._downloader:
            containers = list(self.client.containers(submission=submission))
            self._downloader.download(containers)
            self.finish(containers)

    def located(self, containers: Sequence[Json]) -> list[Json]:
        places = self._downloader.downloaded_to if self._downloader else {}
        return with_whereabouts(self.client, containers, places)

    def finish(self, containers: Sequence[Json]) -> None:
        """Raises if a download has failed. Otherwise the server may drop its copies."""
        if self._downloader and self._upload:
            try:
                self._downloader.raise_problems()
            except DispatchError as error:
                hint = f"to try again: crunch-dispatch fetch {containers[0]['submission']}"
                raise DispatchError(*error.problems, hint) from None
            self._upload.release(may_be_rerun=not all(map(succeeded, containers)))
