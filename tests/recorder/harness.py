"""Comparing recorded expressions with the same ones in NumPy and SciPy.

A case is the text of an expression. Its free names are its operands, which are cut from `y`, so that the recorder knows
none of their values. `points` gives each name an array, whose rows are its values at the points to be compared. The
first point is an ordinary one, at which derivatives are compared too. A whole batch of cases is compiled at once.
"""

import ast
import cmath
import functools
import itertools
import math
import warnings

import jax
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.special

from odesolve._numpy.form import function_of
from odesolve._numpy.record import as_array_like, record
from odesolve._numpy.refusals import UntraceableError
from odesolve._numpy.values import Array, Scalar

MODULES = {"cmath": cmath, "itertools": itertools, "math": math, "np": np, "scipy": scipy}
STEP = 1e-6


def lines(text):
    """The cases in a text that has one or more on each line, with ` ; ` between them."""
    return [case.strip() for line in text.strip().splitlines() for case in line.split(" ; ")]


def batches(groups, quick):
    """Parameters for a test, from the cases under each name. Those that are not `quick` are slow."""
    return [pytest.param(x, id=name, marks=[] if name in quick else pytest.mark.slow) for name, x in groups.items()]


def _leaves(x):
    return [leaf for part in x for leaf in _leaves(part)] if type(x) in (list, tuple) else [x]


def _is_view(x, operand):
    while type(x) is Array and x is not operand and x.source is not None:
        x = x.source.base
    return x is operand or (type(x) is np.ndarray and np.shares_memory(x, operand))


class Case:
    """Operands whose names begin with `o` are written to, and so count among the results. A first `t` is the time."""

    def __init__(self, text, points, functions):
        self.text, names = text, {x.id for x in ast.walk(ast.parse(text)) if type(x) is ast.Name}
        self.operands = {name: x for name, x in points.items() if name in names}
        written = "".join(f"{name}, " for name in self.operands if name[0] == "o")
        self.fn = eval(f"lambda {', '.join(self.operands)}: (({text}), {written})", MODULES | functions)
        parts = [y for x in self.operands.values() for y in ([x.real, x.imag] if x.dtype.kind == "c" else [x])]
        self.ys = np.concatenate([x.reshape(len(x), x[0].size) for x in parts], 1, dtype=float)
        self.is_smooth = all(x.dtype in (float, complex) for x in self.operands.values()) and "float32" not in text
        self.rules = frozenset(name for name, _ in calls_in(text)) or text

    def _cut(self, y):
        start, found = 0, []
        for x in self.operands.values():
            parts = []
            for _ in range(1 + (x.dtype.kind == "c")):
                part, start = y[start : start + x[0].size].reshape(x.shape[1:]), start + x[0].size
                parts.append(part if x.ndim > 1 else y[start - 1])
            found.append((parts[0] + 1j * parts[1] if len(parts) == 2 else parts[0]).astype(x.dtype))
        return found

    def _flat(self, fn, t, y, args):
        """The results as one real vector. It notes the shape and dtype of each, and whether it is a view."""
        operands = self._cut(y)
        operands[:1] = [t] if "t" in self.operands else operands[:1]
        results = [x if type(x) is Scalar else as_array_like(x, y, np.asarray) for x in _leaves(fn(*operands))]
        self.kinds = [
            (x.shape, x.dtype, x.ndim * x.size > 0 and any(_is_view(x, a) for a in operands)) for x in results
        ]
        parts = [part for x in results for part in ([x.real, x.imag] if x.dtype.kind == "c" else [x])]
        parts = [x.astype(float).ravel() for x in parts]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def recorded(self):
        """As in a solve, it is refused too if JAX lacks an option."""
        function = function_of(record(self._flat, self.fn, (), self.ys[0]).result)
        try:
            function.program.lowered.require_rules(function.numbers, function.arrays, self.ys[0])
        except (NotImplementedError, TypeError, ValueError) as error:
            raise UntraceableError(str(error)) from error
        return function

    def expected(self, y):
        """`None` if it raises for these values."""
        try:
            return self._flat(self.fn, y[:1].sum(), y.copy(), ())
        except (ArithmeticError, IndexError, ValueError):
            return None

    def results(self, flat):
        start = 0
        for shape, dtype, _ in self.kinds:
            size = math.prod(shape) * (1 + (dtype.kind == "c"))
            part, start = flat[start : start + size], start + size
            yield dtype, part.reshape(2, -1).T.copy().view(complex)[:, 0] if dtype.kind == "c" else part


def _weights(size):
    return 1.5 + np.cos(np.arange(size))


def _evaluator(function, has_slope):
    def value(y):
        return function.bound()(y[:1].sum(), y)

    def with_slope(y):
        found, pull = jax.vjp(value, y)
        return found, pull(_weights(found.size))[0]

    return with_slope if has_slope else lambda y: (value(y), None)


def _value_fault(case, y, found, agree):
    if (expected := case.expected(y)) is None:
        return f"gives {found} at {y}, where it should raise" if np.isfinite(found).all() else None
    for (dtype, ours), (_, theirs) in zip(case.results(found), case.results(expected), strict=True):
        are_alike = agree(case, ours, theirs, dtype) if dtype.kind in "fc" else ours == theirs
        if len(wrong := np.flatnonzero(~are_alike)):
            first, where = wrong[:3], f" at {y}" if len(y) < 13 else ""
            return f"has {ours[first]} for {theirs[first]} in {len(wrong)} places {first}{where}"
    return None


def _slope_fault(case, slope):
    y, direction = case.ys[0], np.sin(1 + np.arange(case.ys.shape[1]))
    change = (case.expected(y + STEP * direction) - case.expected(y - STEP * direction)) / (2 * STEP)
    if not np.isfinite(change).all():
        return None
    expected, found = change @ _weights(len(change)), slope @ direction
    return None if abs(found - expected) <= 1e-6 * (1 + abs(change).sum()) else f"has the slope {found} for {expected}"


def _faults(cases, agree):
    """Derivatives are dear to compile, so they are compared in the first smooth case of each set of functions."""
    evaluators, places, runs, with_slopes = [], {}, [], set()
    for case in cases:
        case._flat(case.fn, case.ys[0, :1].sum(), case.ys[0].copy(), ())
        kinds = case.kinds
        try:
            function = case.recorded()
        except UntraceableError as error:
            yield case, f"is refused: {error!r:.140}"
            continue
        if case.kinds != kinds:
            yield case, f"has the shapes, dtypes and views {case.kinds} for {kinds}"
            continue
        # Other spellings of one call have the same program, which is compiled once.
        if (key := (function.program, function.numbers.tobytes(), case.ys.tobytes())) not in places:
            places[key] = len(evaluators)
            evaluators.append((function, case.is_smooth and case.rules not in with_slopes, case.ys))
            with_slopes |= {case.rules} if case.is_smooth else set()
        runs.append((case, places[key]))

    @jax.jit
    def run(numbers, ys):
        triples = zip(evaluators, numbers, ys, strict=True)
        return [_evaluator(function._replace(numbers=x), has_slope)(y) for (function, has_slope, _), x, y in triples]

    numbers = [jax.device_put(x.numbers) for x, _, _ in evaluators]
    found = [run(numbers, ys) for ys in zip(*(ys for _, _, ys in evaluators), strict=True)]
    for case, place in runs:
        faults = (_value_fault(case, y, np.asarray(x[place][0]), agree) for y, x in zip(case.ys, found, strict=True))
        if fault := next(filter(None, faults), None):
            yield case, fault
        if (slope := found[0][place][1]) is not None and (fault := _slope_fault(case, np.asarray(slope))):
            yield case, fault


def check(texts, points, agree, **functions):
    """`agree(case, found, expected, dtype)` says which elements of an inexact result are right."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"), np.printoptions(15, linewidth=400):
        faults = [f"{case.text} {x}" for case, x in _faults([Case(x, points, functions) for x in texts], agree)]
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


def check_refused(text, points, **functions):
    """NumPy itself takes it."""
    case = Case(text, points, functions)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        assert case.expected(case.ys[0]) is not None
        with pytest.raises(UntraceableError):
            case.recorded()


def are_close(found, expected, dtype, ulps, floor=0.0):
    """To so many units in the last place, or to a `floor`. A denormal number may be zero."""
    eps, tiny = float(np.finfo(dtype).eps), float(np.finfo(dtype).tiny)
    is_near = abs(found - expected) <= ulps * eps * np.maximum(abs(expected), floor) + 2 * tiny
    if dtype.kind == "c":  # Which part of a complex number is infinite, and which NaN, depends on the C library.
        return np.where(np.isfinite(expected), is_near, ~np.isfinite(found))
    return np.where(np.isfinite(expected), is_near, (found == expected) | (np.isnan(found) & np.isnan(expected)))


@functools.cache
def calls_in(text):
    """Each call in a case, with the name of its function as it is written."""
    return [(ast.unparse(x.func), x) for x in ast.walk(ast.parse(text)) if type(x) is ast.Call]
