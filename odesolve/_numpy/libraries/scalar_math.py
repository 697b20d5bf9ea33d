"""`math` and `cmath`. Outside its domain a function gives NaN, unless the user's code may catch the error."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..graph import DOUBLE
from ..numbers import as_python, to_python
from ..operands import is_unknown
from ..values import Recording, Scalar

_RENAMED = {f"a{x}": f"arc{x}" for x in ("cos", "cosh", "sin", "sinh", "tan", "tanh")}
_BOTH = {x: x for x in "cos cosh exp isfinite isinf isnan log10 sin sinh sqrt tan tanh".split()} | _RENAMED  # noqa: SIM905
_REAL = {x: x for x in "cbrt copysign degrees exp2 expm1 fabs fmod log1p log2 radians".split()}  # noqa: SIM905
_REAL |= _BOTH | {"atan2": "arctan2", "pow": "float_power"}
_LARGEST = np.finfo(float).max
# Where each raises a `ValueError`, and where an `OverflowError`, if its arguments are finite.
_OUTSIDE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("log10", "log2"), lambda x: x <= 0),
    **dict.fromkeys(("acos", "asin"), lambda x: abs(x) > 1),
    **dict.fromkeys(("gamma", "lgamma"), lambda x: x <= 0 and x % 1 == 0),
    "acosh": lambda x: x < 1,
    "atanh": lambda x: abs(x) >= 1,
    "fmod": lambda x, y: y == 0,
    "log": lambda x, base=2: x <= 0 or base <= 0,
    "log1p": lambda x: x <= -1,
    "pow": lambda x, y: (x < 0 and y % 1 != 0) or (x == 0 and y < 0),
    "sqrt": lambda x: x < 0,
}
_TOO_LARGE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("exp", "expm1"), lambda x: x > math.log(_LARGEST)),
    **dict.fromkeys(("cosh", "sinh"), lambda x: abs(x) > math.acosh(_LARGEST)),
    "exp2": lambda x: x >= 1024,
    "gamma": lambda x: x > 171.6243769563027,
    "pow": lambda x, y: np.isinf(np.float_power(x, y)),
}


def _raise_as_python(name: str, args: tuple[Any, ...]) -> None:
    for error, conditions in (ValueError, _OUTSIDE), (OverflowError, _TOO_LARGE):
        if name in conditions and conditions[name](*args):
            raise error
    if name == "log" and len(args) == 2 and args[1] == 1:
        raise ZeroDivisionError


def _real(name: str, fn: Callable[..., Any]) -> Callable[..., Any]:
    def model(recording: Recording, *args: Any) -> Any:
        args = tuple(
            [x if type(x) is Scalar and x.node.like is DOUBLE else to_python(recording, x, float) for x in args]
        )
        if recording.catches:
            _raise_as_python(name, args)
        return as_python(fn(*args))

    return model


def _complex(name: str, fn: Callable[..., Any]) -> Callable[..., Any]:
    def model(recording: Recording, *args: Any) -> Any:
        if recording.catches and name not in ("isfinite", "isinf", "isnan", "phase", "sqrt"):
            recording.refuse(f"could catch an error of `cmath.{name}`")
        return as_python(fn(*(to_python(recording, x, complex) for x in args)))

    return model


def _special(op: str) -> Callable[[Scalar], Scalar]:
    return lambda x: Scalar(x.recording, x.recording.add(op, (x.node,), DOUBLE))


def _log(x: Any, base: Any = None) -> Any:
    if base is None:
        return np.log(x)
    return np.log(x) / (np.log(base) + 0 / base)  # The last term makes it NaN for a base of zero.


def _log_gamma(x: Any) -> Any:
    """Unlike SciPy's, it is +∞ at −∞."""
    return _special("gammaln")(np.maximum(x, -_LARGEST))


def _exact_sum(recording: Recording, items: Any) -> Any:
    """`math.fsum`, to twice the precision: the rounding error of each addition is found by Knuth's two-sum."""
    total, lost = 0.0, 0.0
    for x in (to_python(recording, x, float) for x in items):
        before, total = total, total + x
        added = total - before
        lost += (before - (total - added)) + (x - added)
    return as_python(total + np.nan_to_num(lost))


def _hypot(*x: Any) -> Any:
    return np.hypot(*x) if len(x) == 2 else functools.reduce(np.hypot, x, 0.0)


def _is_close(recording: Recording, a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> Any:
    """Where `abs_tol` decides alone it is an interval, which can be part of a schedule."""
    gap, known = abs(a - b), b if type(a) is Scalar else a
    if (
        not is_unknown([known, rel_tol, abs_tol])
        and 0 <= rel_tol < 0.5
        and 2 * rel_tol * abs(known) < abs_tol < math.inf
    ):
        return as_python(gap <= abs_tol)
    return as_python((a == b) | (np.isfinite(gap) & (gap <= np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol))))


_OF_REALS = {name: getattr(np, own) for name, own in _REAL.items()} | {"log": _log, "hypot": _hypot}
_OF_REALS |= {name: _special(name) for name in ("erf", "erfc", "gamma")} | {"lgamma": _log_gamma}
_OF_COMPLEX: dict[str, Any] = {name: getattr(np, own) for name, own in _BOTH.items()} | {"log": _log, "phase": np.angle}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"math.{name}": _real(name, fn) for name, fn in _OF_REALS.items()},
    **{f"cmath.{name}": _complex(name, fn) for name, fn in _OF_COMPLEX.items()},
    "math.ceil": lambda recording, x: to_python(recording, x, int, np.ceil),
    "math.floor": lambda recording, x: to_python(recording, x, int, np.floor),
    "math.trunc": lambda recording, x: to_python(recording, x, int, np.trunc),
    "math.dist": lambda recording, p, q: as_python(_hypot(*(a - b for a, b in zip(p, q, strict=True)))),
    "math.fsum": _exact_sum,
    "math.isclose": _is_close,
    "math.prod": lambda recording, items, *, start=1: math.prod(items, start=start),
}
OBJECTS: dict[str, Callable[..., Any]] = {}
