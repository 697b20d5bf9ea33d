"""Checking that a function written for NumPy means the same when it is traced.

Tracing raises for most that it cannot do, but not for all. `+=` on a view changes no other array, `try` and
`isinstance` take other branches, random numbers and state freeze, and an index past the end is clipped.
"""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .snapshot import names_read

OnHost = Callable[[float, np.ndarray], Any]
_MOST_OBJECTS, _LARGEST = 2000, 2**16


class UntraceableError(Exception):
    """Its text is the reason."""


def _held_by(x: Any) -> Iterator[Any]:
    if isinstance(x, types.FunctionType):
        yield from (x.__defaults__, *(x.__globals__.get(name) for name in names_read(x)))
        for cell in x.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                yield cell.cell_contents
    elif isinstance(x, types.MethodType):
        yield from (x.__func__, x.__self__)
    elif isinstance(x, functools.partial):
        yield from (x.func, x.args, x.keywords)
    elif isinstance(x, list | tuple | dict):
        yield from itertools.islice(x.values() if isinstance(x, dict) else x, _MOST_OBJECTS // 10)
    elif isinstance(method := getattr(type(x), "__call__", None), types.FunctionType):  # noqa: B004
        yield method
    if not (isinstance(x, types.ModuleType) or type(x).__module__.startswith("jax")):
        yield from list(getattr(x, "__dict__", {}).values())


def _state(roots: Any) -> list[Any]:
    """The numbers and lengths among the nearest objects that `roots` hold."""
    queue, seen, found = [roots], set(), []
    for x in itertools.islice(queue, _MOST_OBJECTS):
        if isinstance(x, int | float | complex | np.number):
            found.append(repr(x))
        elif isinstance(x, np.ndarray):
            found.append(x.tobytes() if x.size <= _LARGEST else None)  # type: ignore[arg-type]
        elif id(x) not in seen:
            seen.add(id(x))
            found.append(repr(len(x) if isinstance(x, list | dict | set) else None))
            queue.extend(_held_by(x))
    return found


def _value(fn: OnHost, t: float, y: np.ndarray) -> np.ndarray | None:
    """`None` if it needs JAX's arrays, or is not defined there."""
    try:
        with np.errstate(all="ignore"):
            return fn(t, y.copy())
    except IndexError:
        raise
    except Exception:
        return None


class Probe(NamedTuple):
    """Where a problem starts."""

    t0: float
    t1: float
    y0: np.ndarray

    def _point(self, distance: float) -> tuple[float, np.ndarray]:
        span = self.t1 - self.t0 if np.isfinite(self.t1) else np.sign(self.t1)
        sizes = np.where(self.y0 == 0, np.max(abs(self.y0), initial=0) or 1, self.y0)
        return float(self.t0 + distance * span), self.y0 + distance * sizes * np.cos(np.arange(len(sizes))) ** 2

    def require_no_state(self, fn: OnHost, roots: Any) -> None:
        """Before tracing, which would leave tracers in any. It stays where a solver's own first calls would be."""
        _value(fn, *self._point(0))  # What a first call sets up is no state.
        before = _state(roots)
        _value(fn, *self._point(1e-9))
        if _state(roots) != before:
            raise UntraceableError("It changes a variable outside itself, such as a counter or a log.")

    def require_same(self, fn: OnHost, traced: Callable[[np.ndarray, np.ndarray], Any]) -> None:
        points = self._point(0), self._point(0.3183)
        known = [(value, t, y) for t, y in points if (value := _value(fn, t, y)) is not None]
        if not known:
            return
        pairs = np.array([(value, traced(np.asarray(t), y)) for value, t, y in known])
        pairs = np.where(np.isfinite(pairs).all(axis=1, keepdims=True), pairs, 0)
        # A component may be all rounding error, as the rate of a conserved quantity is.
        sizes = np.max(abs(pairs), axis=(0, 1), initial=0)
        if np.any(abs(pairs[:, 0] - pairs[:, 1]) > 1e-5 * sizes + 1e-10 * np.max(sizes, initial=0)):
            raise UntraceableError(
                "Traced, it gives other values, as it may with `+=` on a view, `try`, `isinstance` or random numbers."
            )
