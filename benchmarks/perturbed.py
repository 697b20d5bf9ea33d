"""The 33 singularly perturbed problems of Jeff Cash's test set for two-point solvers, each at three values of ε.

They are numbered as in the tests of the R package bvpSolve, by Soetaert, Cash and Mazzia. 23 is Troesch's problem.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import cos, exp, expm1, log, pi, sin, sqrt
from scipy.special import erf


class Problem(NamedTuple):
    number: int
    fun: Callable[..., Any]  # Of `(x, y, ε, values)`.
    fixed: list[int]  # The components that are given at both ends.
    values: Callable[[float], Any]  # Of ε: those at the left end, and then those at the right.
    epsilons: tuple[float, float, float]
    span: tuple[float, float] = (0.0, 1.0)
    size: int = 2
    exact: Callable[[Any, float], Any] | None = None  # The first component, of `(x, ε)`.

    def bc(self, ya: Any, yb: Any, e: float, values: Any) -> Any:
        return np.concatenate([ya[self.fixed], yb[self.fixed]]) - values

    def solve(self, solve_bvp: Callable[..., Any], e: float, **options: Any) -> Any:
        """From a guess of zero on 11 nodes."""
        args, guess = (e, self.values(e)), (np.linspace(*self.span, 11), np.zeros((self.size, 11)))
        return solve_bvp(lambda x, y: self.fun(x, y, *args), lambda a, b: self.bc(a, b, *args), *guess, **options)


def _forcing(x: Any, e: float) -> Any:
    return (1 + e * pi**2) * cos(pi * x)


def _shock(x: Any, e: float) -> Any:
    return erf(x / sqrt(2 * e)) / erf(1 / sqrt(2 * e))


def _corner(x: Any, e: float) -> Any:
    return x * erf(x / sqrt(2 * e)) + sqrt(2 * e / pi) * exp(-(x**2) / (2 * e))


def _nozzle(x: Any, y: Any, v: Any, e: float) -> Any:
    area, slope = 1 + x**2, 2 * x
    return ((1.2 - e * slope) * y * v - v / y - slope / area * (1 - 0.2 * y**2)) / (area * y)


# ε y″, as a function of x, y, v = y′ and ε.
_EQUATIONS: dict[int, Callable[..., Any]] = {
    1: lambda x, y, v, e: y,
    2: lambda x, y, v, e: v,
    3: lambda x, y, v, e: y - (2 + cos(pi * x)) * (v + pi * sin(pi * x)) - _forcing(x, e),
    4: lambda x, y, v, e: (1 + e) * y - v,
    5: lambda x, y, v, e: y + x * (v + pi * sin(pi * x)) - _forcing(x, e),
    6: lambda x, y, v, e: -x * (v + pi * sin(pi * x)) - e * pi**2 * cos(pi * x),
    7: lambda x, y, v, e: y - x * (v + pi * sin(pi * x)) - _forcing(x, e),
    **dict.fromkeys([8, 18], lambda x, y, v, e: -v),
    9: lambda x, y, v, e: -e * (4 * x * v + 2 * y) / (e + x**2),
    10: lambda x, y, v, e: -x * v,
    **dict.fromkeys([11, 12, 13, 14], lambda x, y, v, e: y - _forcing(x, e)),
    15: lambda x, y, v, e: x * y,
    16: lambda x, y, v, e: -(pi**2) / 4 * y / e,
    17: lambda x, y, v, e: -3 * e**2 * y / (e + x**2) ** 2,
    19: lambda x, y, v, e: pi / 2 * sin(pi * x / 2) * exp(2 * y) - exp(y) * v,
    20: lambda x, y, v, e: 1 - v**2,
    21: lambda x, y, v, e: y + y**2 - exp(-2 * x / sqrt(e)),
    22: lambda x, y, v, e: -v - y**2,
    23: lambda x, y, v, e: np.sinh(y / e),
    24: _nozzle,
    **dict.fromkeys(range(25, 31), lambda x, y, v, e: y - y * v),
}
_CLOSED_FORMS: dict[int, Callable[..., Any]] = {
    1: lambda x, e: (exp((x - 2) / sqrt(e)) - exp(-x / sqrt(e))) / expm1(-2 / sqrt(e)),
    2: lambda x, e: expm1((x - 1) / e) / expm1(-1 / e),
    **dict.fromkeys([3, 5, 11], lambda x, e: cos(pi * x)),
    4: lambda x, e: exp(x - 1) + exp(-(1 + e) * (1 + x) / e),
    6: lambda x, e: cos(pi * x) + _shock(x, e),
    7: lambda x, e: cos(pi * x) + x + _corner(x, e) / _corner(1, e),
    8: lambda x, e: 1 + expm1(-x / e) / expm1(-1 / e),
    9: lambda x, e: 1 / (e + x**2),
    10: lambda x, e: 1 + _shock(x, e),
    12: lambda x, e: cos(pi * x) + exp((x - 1) / sqrt(e)),
    13: lambda x, e: cos(pi * x) + exp(-(x + 1) / sqrt(e)),
    14: lambda x, e: cos(pi * x) + exp((x - 1) / sqrt(e)) + exp(-(x + 1) / sqrt(e)),
    16: lambda x, e: sin(pi * x / (2 * e)),
    17: lambda x, e: x / sqrt(e + x**2),
    18: lambda x, e: exp(-x / e),
    20: lambda x, e: 1 + e * (np.logaddexp((x - 0.745) / e, (0.745 - x) / e) - log(2)),
    21: lambda x, e: exp(-x / sqrt(e)),
}
# The values at the ends, where there is no closed form.
_ENDS = {15: (1, 1), 19: (0, 0), 22: (0, 0.5), 23: (0, 1), 24: (0.9129, 0.375), 25: (-1 / 3, 1 / 3), 26: (1, -1 / 3)}
_ENDS |= {27: (1, 1 / 3), 28: (1, 1.5), 29: (0, 1.5), 30: (-7 / 6, 1.5)}
_SPANS = dict.fromkeys([3, 4, 5, 6, 7, *range(9, 16)], (-1.0, 1.0)) | {17: (-0.1, 0.1)}
_THIN, _MILD = (1e-2, 1e-4, 1e-6), (1e-1, 1e-2, 1e-3)
_EPSILONS = {
    **dict.fromkeys([1, 12, 13, 14, 21], (1e-3, 1e-6, 1e-9)),
    **dict.fromkeys([9, 15], (1e-2, 1e-3, 1e-4)),
    **dict.fromkeys([20, *range(24, 31)], _MILD),
    16: (1 / 5, 1 / 19, 1 / 99),
    17: (1e-3, 1e-4, 1e-6),
    19: (1e-1, 1e-3, 1e-5),
    23: (1 / 5, 1 / 10, 1 / 20),
}


def _of_second_order(number: int) -> Problem:
    exact, span = _CLOSED_FORMS.get(number), _SPANS.get(number, (0.0, 1.0))

    def fun(x: Any, y: Any, e: float, _: Any) -> Any:
        return np.vstack([y[1], equation(x, y[0], y[1], e) / e])

    def values(e: float) -> Any:
        return np.array(_ENDS[number], float) if exact is None else exact(np.array(span), e)

    equation = _EQUATIONS[number]
    return Problem(number, fun, [0], values, _EPSILONS.get(number, _THIN), span, 2, exact)


def _beam(x: Any, y: Any, e: float, _: Any) -> Any:
    height, angle, moment, shear = y
    tension = 1 / cos(angle) + e * shear * np.tan(angle)
    return np.vstack([sin(angle), moment, -shear / e, ((height - 1) * cos(angle) - moment * tension) / e])


def _channel(x: Any, y: Any, e: float, _: Any) -> Any:
    return np.vstack([y[1:], (y[1] * y[2] - y[0] * y[3]) / e])


def _swirl(x: Any, y: Any, e: float, _: Any) -> Any:
    return np.vstack([y[1], (y[0] * y[3] - y[2] * y[1]) / e, y[3:], -(y[2] * y[5] + y[0] * y[1]) / e])


PROBLEMS = [
    *map(_of_second_order, range(1, 31)),
    Problem(31, _beam, [0, 2], lambda e: np.zeros(4), (0.1, 0.05, 0.01), size=4),
    Problem(32, _channel, [0, 1], lambda e: np.array([0.0, 0, 1, 0]), (1e-2, 1e-3, 1e-4), size=4),
    Problem(33, _swirl, [0, 2, 3], lambda e: np.array([-1.0, 0, 0, 1, 0, 0]), _MILD, size=6),
]
