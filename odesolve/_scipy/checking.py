"""Checking the compiled functions against the user's own, at the samples of a solve."""

import math
from typing import Any

import numpy as np

from .functions import Binder, Source
from .samples import TIME, VALUES

# The trace is checked in so many of the pieces between switches. Each check is a call of Python.
_MOST_PIECES = 64


class MismatchError(Exception):
    """It holds a function's name, and the time at which it gave another value than its trace."""


class Checker:
    """Of many stretches it checks ever fewer, but each piece between the switches once."""

    def __init__(self, binder: Binder) -> None:
        self._binder, self._stretches, self._marks = binder, 0, set[float]()

    def __call__(self, rows: np.ndarray, is_last: bool) -> None:
        rows, start = self._chosen(rows, is_last), VALUES + len(self._binder.given.y0)
        points = list(zip(rows[:, TIME].real, rows[:, VALUES:start], strict=True))
        for source, (function, _, uses_jax, *_) in self._binder.compiled.values() if points else ():
            program = function.program
            compiled, start = rows[:, start : start + program.size], start + program.size
            if not (uses_jax and program.is_checked):  # JAX takes long for each operation outside `jit`.
                with np.errstate(all="ignore"):
                    self._compare(source, uses_jax, points, compiled)
                program.is_checked = is_last and program.is_recorded

    def _chosen(self, rows: np.ndarray, is_last: bool) -> np.ndarray:
        self._stretches += 1
        is_due, marks = is_last or self._stretches.bit_count() == 1, rows[:, 0].real.tolist()
        new = set(marks) - self._marks if len(self._marks) < _MOST_PIECES else set()
        self._marks |= new
        flags = [x in new if x else is_due for x in marks]
        return rows if all(flags) else rows[flags]

    def _own(self, source: Source, t: Any, y: np.ndarray) -> np.ndarray:
        try:
            return self._binder.call(source, t, y).ravel()
        except Exception:
            return np.full(math.prod(source.shape), np.nan)

    def _compare(self, source: Source, uses_jax: bool, points: list[Any], compiled: np.ndarray) -> None:
        """A function that uses JAX may not run on NumPy's arrays at all."""
        own = np.array([self._own(source, t, y) for t, y in points])
        agrees = abs(own - compiled) <= 1e-9 * abs(own)
        if agrees.all() or (uses_jax and np.isnan(own).all()):
            return
        for i in np.flatnonzero(~agrees.all(axis=1)):
            are_finite = np.isfinite([own[i], compiled[i]])
            is_far = abs(own[i] - compiled[i]) > self._noise(source, points[i], own[i])
            if np.where(are_finite.all(axis=0), is_far, are_finite.any(axis=0)).any():
                raise MismatchError(source.name, points[i][0])

    def _noise(self, source: Source, point: tuple[Any, np.ndarray], value: np.ndarray) -> np.ndarray:
        """What rounding can explain, where terms cancel or the point is on a switch."""
        t, y = point
        eps, shifts = np.finfo(t.dtype).eps, np.random.default_rng(0).uniform(-2, 2, (4, len(y))).astype(t.dtype)
        near = [self._own(source, t * (1 + size), y * (1 + size * x)) for x in shifts for size in (64 * eps, -64 * eps)]
        return 4 * np.max(abs(np.array(near) - value), axis=0) + eps**0.4 * abs(value)
