"""Timing that survives a noisy machine, and rows of the tables that report it."""

import contextlib
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax


class Row(NamedTuple):
    work: str
    figure: str
    target: str = ""
    missed: bool = False
    speedup: float | None = None  # Over another library.


def race(calls: Mapping[str, Callable[[], Any]], seconds: float = 4.0, burst: int = 5) -> dict[str, float]:
    """The best time of each call. They take turns in short bursts, so that all see the same conditions."""
    for call in calls.values():
        jax.block_until_ready(call())
    best = dict.fromkeys(calls, math.inf)
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for name, call in calls.items():
            for _ in range(burst):
                start = time.perf_counter()
                jax.block_until_ready(call())
                best[name] = min(best[name], time.perf_counter() - start)
    return best


@contextlib.contextmanager
def one_core() -> Iterator[None]:
    """All threads of this process share one core, unless they drive an accelerator. It needs Linux."""

    def allow(cores: set[int]) -> None:
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)

    cores = os.sched_getaffinity(0)
    allow({min(cores)} if jax.default_backend() == "cpu" else cores)
    yield
    allow(cores)


def first_calls(runs: Sequence[tuple[str, str]], module: str = "first_call") -> list[float]:
    """For each library and workload, the best time of three fresh processes."""

    def once(library: str, name: str) -> float:
        command = [sys.executable, "-m", f"benchmarks.{module}", library, name]
        return float(subprocess.run(command, capture_output=True, check=True).stdout)

    found = [[once(*run) for run in runs] for _ in range(3)]
    return list(map(min, zip(*found, strict=True)))


def peak_memory() -> int:
    """In bytes, of this process alone. `ru_maxrss` would start from the peak of the process that launched it."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 0.5 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def times(ratio: float) -> str:
    if ratio < 0.01:
        return f"{ratio:.1g}×"
    return f"{ratio:.2f}×" if ratio < 2 else f"{ratio:.1f}×" if ratio < 20 else f"{ratio:.0f}×"


def versus(work: str, ours: float, theirs: float, target: float | None = None) -> Row:
    speedup = theirs / ours
    figure = f"{duration(ours)} / {duration(theirs)}, {times(speedup)}"
    return Row(work, figure, f"≥ {target}×" if target else "", speedup < (target or 0), speedup)


def costing(work: str, with_it: float, without: float, most: float | None = None) -> Row:
    """What a feature adds to our own time."""
    figure = f"{duration(with_it)} / {duration(without)}, {times(with_it / without)} as long"
    return Row(work, figure, f"≤ {most}×" if most else "", with_it > (most or math.inf) * without)


def growth(work: str, small: float, large: float, show: Callable[[float], str] = duration, about: float = 10) -> Row:
    figure = f"{show(small)} to {show(large)}, {times(large / small)}"
    return Row(work, figure, f"About {about:.2g}×", large > 1.2 * about * small)
