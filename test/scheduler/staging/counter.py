"""Counts up to a total in a checkpoint of two files, and notes each step in a journal."""

import os
import signal
import sys
import time
from pathlib import Path

STEP_S = 0.1
journal, total, stopping = Path(sys.argv[1]), Path(sys.argv[2]), []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))


def note(*words):
    with journal.open("a") as file:
        print(time.time(), *words, file=file)


def weights(count):
    return b"%8d" % count * 20_000


count = added = 0
if os.path.exists("ckpt"):
    count, added = map(int, Path("ckpt/count").read_text().split())
    if Path("ckpt/weights").read_bytes() != weights(count):
        note("torn", count)
        sys.exit(9)
note("start", count)
while not stopping and not (total.exists() and count >= int(total.read_text())):
    count += 1
    added += count
    os.mkdir("next")
    Path("next/count").write_text(f"{count} {added}")
    Path("next/weights").write_bytes(weights(count))
    os.symlink(f"step-{count}", "link")
    os.rename("next", f"step-{count}")
    if count > 1 and not os.path.islink("ckpt"):
        os.rename("ckpt", "restored")
    os.rename("link", "ckpt")
    note("step", count)
    time.sleep(STEP_S)
print(count, added)
sys.exit(143 if stopping else 0)
