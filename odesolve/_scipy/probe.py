"""Looking for state in a function before JAX traces it, which would leave tracers there."""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._tracing.fingerprint import codes
from .arguments import Arguments

_MOST_OBJECTS, _LARGEST = 2000, 2**16


def _held_by(x: Any) -> Iterator[Any]:
    if isinstance(x, types.FunctionType):
        yield from (x.__defaults__, *(x.__globals__.get(name) for code in codes(x.__code__) for name in code.co_names))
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


def has_state(fn: Callable[[Any, np.ndarray], Any], roots: Any, given: Arguments) -> bool:
    """Whether a second call changes what the `roots` hold. An index past the end raises, as JAX would clip it."""
    states = []
    for distance in (0, 1e-9):
        try:
            with np.errstate(all="ignore"):
                fn(given.t0 + distance * np.clip(given.t1 - given.t0, -1, 1), given.y0 * (1 + distance))
        except IndexError:
            raise
        except Exception:  # It may need JAX's arrays.
            pass
        states.append(_state(roots))
    return states[0] != states[1]
