"""Threads for a client's side tasks."""

import queue
import signal
import threading
from collections.abc import Callable

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Background:
    """Tasks on threads that never hold up an exit, while the main thread can take signals."""

    def __init__(self, *tasks: Callable[[], object]) -> None:
        self._ended: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._left = len(tasks)
        for task in tasks:
            threading.Thread(target=self._run, args=(task,), daemon=True).start()

    def join(self, timeout_s: float | None = None) -> bool:
        """Raise the first failure. Return False if no task ends for `timeout_s`."""
        while self._left:
            try:
                error = self._ended.get(timeout=timeout_s)
            except queue.Empty:
                return False
            self._left -= 1
            if error:
                raise error
        return True

    def _run(self, task: Callable[[], object]) -> None:
        # The kernel may pick any thread for a signal, and only the main one would act on it.
        signal.pthread_sigmask(signal.SIG_BLOCK, ENDING)
        try:
            task()
        except Exception as error:
            self._ended.put(error)
        else:
            self._ended.put(None)
