"""Checking the compiled functions against the user's own, at the samples of a solve."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .functions import Compiled, Source
from .plan import TIME, VALUES

Point = tuple[Any, np.ndarray]
Own = Callable[[Any, np.ndarray], Any]
"""The user's function, of a time and a state."""


class MismatchError(Exception):
    """It holds a function's name, and the reason for calling it back."""


def _values(own: Own, point: Point, size: int) -> np.ndarray:
    try:
        return np.ravel(own(*point))
    except Exception:
        return np.full(size, np.nan)


def _noise(own: Own, point: Point, value: np.ndarray) -> np.ndarray:
    """What rounding can explain, where terms cancel or the point is on a switch. It is infinite beside a NaN."""
    t, y = point
    eps, shifts = np.finfo(t.dtype).eps, np.random.default_rng(0).uniform(-2, 2, (4, len(y))).astype(t.dtype)
    points = [(t * (1 + size), y * (1 + size * x)) for x in shifts for size in (64 * eps, -64 * eps)]
    near = np.array([_values(own, x, len(value)) for x in points])
    noise = 4 * np.max(abs(near - value), axis=0) + eps**0.4 * abs(value) + np.finfo(t.dtype).tiny / eps
    return np.where(np.any(np.isfinite(near) != np.isfinite(value), axis=0), np.inf, noise)


def compare(source: Source, own: Own, points: list[Point], compiled: np.ndarray, may_raise: bool) -> None:
    """If the function `may_raise` for reasons of ours, a point at which it gives nothing shows nothing."""
    values = np.array([_values(own, x, compiled.shape[1]) for x in points])
    for i in np.flatnonzero(~(abs(values - compiled) <= 1e-9 * abs(values)).all(axis=1)):
        are_finite = np.isfinite([values[i], compiled[i]])
        if may_raise and not are_finite[0].all():
            continue
        noise = _noise(own, points[i], values[i])
        is_far = np.where(are_finite.all(axis=0), abs(values[i] - compiled[i]) > noise, are_finite.any(axis=0))
        if np.any(is_far & (noise != np.inf)):
            raise MismatchError(source.name, f"gives another value than its trace does, at t = {points[i][0]:.6g}")


class Checker:
    """Of many stretches it checks ever fewer, but each way through the functions once."""

    def __init__(self, functions: Iterable[Compiled], args: tuple[Any, ...], size: int) -> None:
        self._functions, self._args, self._size = list(functions), args, size
        self._stretches, self._marks = 0, set[float]()

    def __call__(self, rows: np.ndarray, is_last: bool) -> None:
        """A function that uses JAX may not run on NumPy's arrays at all, and takes long for each operation."""
        rows, start = self._chosen(rows, is_last), VALUES + self._size
        points = list(zip(rows[:, TIME].real, rows[:, VALUES:start], strict=True))
        for compiled in self._functions if points else ():
            source, program, uses_jax = compiled.source, compiled.function.program, compiled.uses_jax
            values, start = rows[:, start : start + program.size], start + program.size
            if not (uses_jax and program.is_checked):
                with np.errstate(all="ignore"):
                    compare(source, functools.partial(source.call, args=self._args), points, values, uses_jax)
                program.is_checked = is_last and program.is_recorded

    def _chosen(self, rows: np.ndarray, is_last: bool) -> np.ndarray:
        self._stretches += 1
        is_due, marks = is_last or self._stretches.bit_count() == 1, rows[:, 0].real.tolist()
        flags = []
        for mark in marks:
            flags.append(mark not in self._marks if mark else is_due)
            self._marks.add(mark)
        return rows if all(flags) else rows[flags]
