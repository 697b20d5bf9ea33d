"""`math` and `cmath`. Outside its domain a function gives NaN, unless the user's code may catch the error."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..graph import DOUBLE
from ..numbers import as_python, to_python
from ..values import Recording, Scalar

_RENAMED = {f"a{x}": f"arc{x}" for x in ("cos", "cosh", "sin", "sinh", "tan", "tanh")}
_BOTH = {x: x for x in "cos cosh exp isfinite isinf isnan log10 sin sinh sqrt tan tanh".split()} | _RENAMED  # noqa: SIM905
_REAL = {x: x for x in "cbrt copysign degrees exp2 expm1 fabs fmod log1p log2 radians".split()}  # noqa: SIM905
_REAL |= _BOTH | {"atan2": "arctan2", "pow": "float_power"}
# What each raises, and where.
_ERRORS: dict[str, tuple[type[Exception], Callable[..., Any]]] = {
    **dict.fromkeys(("log", "log10", "log2"), (ValueError, lambda x, *_: x <= 0)),
    **dict.fromkeys(("acos", "asin"), (ValueError, lambda x: abs(x) > 1)),
    **dict.fromkeys(("exp", "expm1"), (OverflowError, lambda x: x > math.log(np.finfo(float).max))),
    **dict.fromkeys(("cosh", "sinh"), (OverflowError, lambda x: abs(x) > math.acosh(np.finfo(float).max))),
    "acosh": (ValueError, lambda x: x < 1),
    "atanh": (ValueError, lambda x: abs(x) >= 1),
    "fmod": (ValueError, lambda x, y: y == 0),
    "gamma": (OverflowError, lambda x: x > 171.62),
    "log1p": (ValueError, lambda x: x <= -1),
    "pow": (ValueError, lambda x, y: (x < 0 and y % 1 != 0) or (x == 0 and y < 0)),
    "sqrt": (ValueError, lambda x: x < 0),
}


def _real(name: str, fn: Callable[..., Any]) -> Callable[..., Any]:
    def model(recording: Recording, *args: Any) -> Any:
        args = tuple(
            [x if type(x) is Scalar and x.node.like is DOUBLE else to_python(recording, x, float) for x in args]
        )
        if recording.catches and name in _ERRORS and _ERRORS[name][1](*args):
            raise _ERRORS[name][0]
        return as_python(fn(*args))

    return model


def _complex(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda recording, *args: as_python(fn(*(to_python(recording, x, complex) for x in args)))


def _special(op: str) -> Callable[[Scalar], Scalar]:
    return lambda x: Scalar(x.recording, x.recording.add(op, (x.node,), DOUBLE))


def _log(x: Any, base: Any = None) -> Any:
    return np.log(x) if base is None else np.log(x) / np.log(base)


def _hypot(*x: Any) -> Any:
    return np.hypot(*x) if len(x) == 2 else functools.reduce(np.hypot, x, 0.0)


def _is_close(recording: Recording, a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> Any:
    gap = abs(a - b)
    return as_python((a == b) | (np.isfinite(gap) & (gap <= np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol))))


_OF_REALS = {name: getattr(np, own) for name, own in _REAL.items()} | {"log": _log, "hypot": _hypot}
_OF_REALS |= {name: _special(name) for name in ("erf", "erfc", "gamma")} | {"lgamma": _special("gammaln")}
_OF_COMPLEX: dict[str, Any] = {name: getattr(np, own) for name, own in _BOTH.items()} | {"log": _log, "phase": np.angle}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"math.{name}": _real(name, fn) for name, fn in _OF_REALS.items()},
    **{f"cmath.{name}": _complex(fn) for name, fn in _OF_COMPLEX.items()},
    "math.ceil": lambda recording, x: to_python(recording, x, int, np.ceil),
    "math.floor": lambda recording, x: to_python(recording, x, int, np.floor),
    "math.trunc": lambda recording, x: to_python(recording, x, int),
    "math.dist": lambda recording, p, q: as_python(_hypot(*(a - b for a, b in zip(p, q, strict=True)))),
    "math.fsum": lambda recording, items: to_python(recording, sum(items), float),
    "math.isclose": _is_close,
    "math.prod": lambda recording, items, *, start=1: math.prod(items, start=start),
}
OBJECTS: dict[str, Callable[..., Any]] = {}
