"""What progress is shown on."""

import abc
import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any

_WIDTH = 40


class Screen(abc.ABC):
    """One run's progress, from 0 to 1."""

    @abc.abstractmethod
    def show(self, fraction: float) -> None: ...

    def close(self) -> None:
        self.show(1.0)


class Lines(Screen):
    """A percentage on standard output, each time that it has risen by more than `increase`."""

    def __init__(self, increase: float) -> None:
        self.increase, self.shown = increase, 0.0
        print("0.00%", flush=True)

    def show(self, fraction: float) -> None:
        # The loop has compared the same numbers more precisely.
        if fraction > self.shown and (fraction - self.shown > self.increase - 1e-6 or fraction == 1):
            self.shown = fraction
            print(f"{100 * fraction:.2f}%", flush=True)


class Tqdm(Screen):
    """`new_bar` makes a bar of tqdm's with a total of 100."""

    def __init__(self, new_bar: Callable[[], Any]) -> None:
        self.bar = new_bar()

    def show(self, fraction: float) -> None:
        self.bar.update(max(100 * fraction - self.bar.n, 0))

    def close(self) -> None:
        self.bar.n = 100
        self.bar.close()


class Bar(Screen):
    """A bar on standard error that needs no other package. Once it is full it can be used again."""

    shown = -1

    def show(self, fraction: float) -> None:
        if (percent := int(100 * fraction)) != self.shown:
            filled = "#" * (percent * _WIDTH // 100)
            print(f"\r[{filled:{_WIDTH}}] {percent:3}%", end="\n" * (percent == 100), file=sys.stderr, flush=True)
        self.shown = -1 if percent == 100 else percent


class Shared:
    """Shows the mean progress of several `workers`, which may report from their own threads."""

    def __init__(self, screen: Screen, workers: int) -> None:
        self._screen, self._workers, self._lock = screen, workers, threading.Lock()
        self._fractions: dict[Hashable, float] = {}

    def report(self, worker: Hashable, fraction: float) -> None:
        with self._lock:
            if fraction <= self._fractions.get(worker, -1):  # A new run has begun.
                self._fractions.clear()
            self._fractions[worker] = fraction
            self._screen.show(mean := sum(self._fractions.values()) / self._workers)
            if mean == 1:
                self._fractions.clear()
