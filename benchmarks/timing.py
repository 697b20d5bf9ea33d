"""Timing that survives a noisy machine, and rows of the tables that report it."""

import math
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

Row = tuple[str, ...]
VERSUS = ("Work", "odesolve", "Peer", "Ratio", "Target", "")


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


def first_calls(runs: Sequence[tuple[str, str]]) -> list[float]:
    """For each library and workload, the best time of three fresh processes."""

    def once(library: str, name: str) -> float:
        command = [sys.executable, "-m", "benchmarks.first_call", library, name]
        return float(subprocess.run(command, capture_output=True, check=True).stdout)

    rounds = [[once(*run) for run in runs] for _ in range(3)]
    return list(map(min, zip(*rounds, strict=True)))


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 0.5 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def verdict(met: bool) -> str:
    return "met" if met else "missed"


def versus(name: str, ours: float, theirs: float, target: float) -> Row:
    ratio = theirs / ours
    return name, duration(ours), duration(theirs), f"{ratio:.2f}×", f"≥ {target}×", verdict(ratio >= target)
