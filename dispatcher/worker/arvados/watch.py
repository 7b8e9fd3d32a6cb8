"""Hears of exits as they happen, though Arvados's runner can only be polled."""

from collections.abc import Callable

from dispatcher.worker.ssh.sessions import Session

LINE_MAX_BYTES = 256


class ExitWatch(Session):
    """Our end of `commands.WATCH`."""

    keeps_link = False

    def __init__(self, on_hint: Callable[[str], None]) -> None:
        super().__init__()
        self._on_hint = on_hint
        self._asked: set[str] = set()
        self._awaited: dict[bytes, str] = {}

    def add(self, attempt_id: str, uuid: str) -> None:
        """Once for each attempt, so that a node whose hints are wrong costs little."""
        if attempt_id not in self._asked:
            self._asked.add(attempt_id)
            self._awaited[uuid.encode()] = attempt_id
            self.write(f"{uuid}\n".encode())

    def discard(self, attempt_id: str) -> None:
        self._asked.discard(attempt_id)

    def _on_stdout(self, data: bytes) -> None:
        *lines, rest = (self.stdout + data).split(b"\n")
        self.stdout = rest[-LINE_MAX_BYTES:]
        for line in lines:
            if attempt_id := self._awaited.pop(line, None):
                self._on_hint(attempt_id)
