"""Copies containers' logs to our own stdout and stderr."""

import re

from dispatcher.cli import describe
from dispatcher.cli.terminal import STDERR, STDOUT, complain, tell, write
from dispatcher.client.api import ApiClient
from dispatcher.client.following import follow
from dispatcher.client.replies import Json

DESCRIPTORS = {"stdout": STDOUT, "stderr": STDERR}
_ENGINES_REFUSAL = re.compile(rb"Error\b.*(unable to start container|OCI runtime)")


def announce_retry(ended: Json) -> None:
    if ended["started_at"]:
        complain(f"attempt {ended['number']} ended ({describe.ending(ended)}); trying again")


def copy_live(client: ApiClient, uuid: str, stream: str) -> None:
    """Hold back what may be the engine's error for a missing program, which we word better."""
    held, begun = b"", stream != "stderr"
    for _, chunk in follow(
        client, uuid, stream, on_retry=announce_retry if stream == "stderr" else None
    ):
        if begun or not _ENGINES_REFUSAL.match(chunk):
            write(DESCRIPTORS[stream], held + chunk)
            held, begun = b"", True
        else:
            held += chunk
    if held and not describe.lacks_its_program(client.get(uuid)):
        write(DESCRIPTORS[stream], held)


def copy_stored(client: ApiClient, container: Json) -> None:
    """Write the last attempt's output in one piece, under a heading on stderr if there is any."""
    if not container["attempts"] or describe.lacks_its_program(container):
        return
    headed = False
    for stream, descriptor in DESCRIPTORS.items():
        if container["attempts"][-1][f"{stream}_bytes"] == 0:
            continue
        for chunk in client.log(container["uuid"], stream, len(container["attempts"])):
            if not headed:
                tell(f"==> {describe.short_label(container)} <==")
                headed = True
            write(descriptor, chunk)
