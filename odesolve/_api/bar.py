"""A progress bar on standard error."""

import sys
import threading
from collections.abc import Hashable

_WIDTH = 40


class Bar:
    """The mean progress of several `workers`, which may report from their own threads. It can be used again."""

    def __init__(self, workers: int) -> None:
        self._workers, self._lock = workers, threading.Lock()
        self._fractions: dict[Hashable, float] = {}
        self._shown = -1

    def report(self, worker: Hashable, fraction: float) -> None:
        with self._lock:
            if fraction <= self._fractions.get(worker, -1):  # The last run was interrupted.
                self._fractions.clear()
            self._fractions[worker] = fraction
            percent = int(100 * sum(self._fractions.values()) / self._workers)
            if percent != self._shown:
                filled = "#" * (percent * _WIDTH // 100)
                print(f"\r[{filled:{_WIDTH}}] {percent:3}%", end="\n" * (percent == 100), file=sys.stderr, flush=True)
            self._shown = percent
            if percent == 100:
                self._fractions, self._shown = {}, -1
