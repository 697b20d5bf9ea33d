"""Bounds on a number, so that each value that an integer can take may be tried in turn."""

import math
import operator
from collections.abc import Callable

import numpy as np

from .graph import CALL, CAST, EXTREME, INTEGER, SEARCH, TAKE, TIME, TRUNCATE, Call, Node, kind

Range = tuple[float, float]
EVERYTHING = -math.inf, math.inf
_DEEPEST = 12


def _corners(fn: Callable[[float, float], float]) -> Callable[[Range, Range], Range]:
    def rule(a: Range, b: Range) -> Range:
        values = [fn(x, y) for x in a for y in b]
        return EVERYTHING if any(map(math.isnan, values)) else (min(values), max(values))

    return rule


def _quotient(a: Range, b: Range) -> Range:
    return EVERYTHING if b[0] <= 0 <= b[1] else _corners(operator.truediv)(a, b)


def _rounded(fn: np.ufunc) -> Callable[[Range], Range]:
    return lambda x: (float(fn(x[0])), float(fn(x[1])))


def _remainder(a: Range, b: Range) -> Range:
    if b[0] <= 0:
        return EVERYTHING
    below = math.nextafter(b[1], 0)
    return 0, min(a[1], below) if a[0] >= 0 else below


_RULES: dict[object, Callable[..., Range]] = {
    "add": _corners(operator.add),
    "subtract": _corners(operator.sub),
    "multiply": _corners(operator.mul),
    "divide": _quotient,
    "floor_divide": lambda a, b: _rounded(np.floor)(_quotient(a, b)),
    "remainder": _remainder,
    "negative": lambda x: (-x[1], -x[0]),
    "absolute": lambda x: (max(x[0], -x[1], 0), max(x[1], -x[0])),
    **{name: _rounded(getattr(np, name)) for name in ("ceil", "floor", "rint", "trunc")},
    **dict.fromkeys(("max", "maximum"), _corners(max)),
    **dict.fromkeys(("min", "minimum"), _corners(min)),
    TRUNCATE: _rounded(np.trunc),
    INTEGER: lambda x: x,
}


def _of_index(node: Node) -> Range:
    """Of a search in an array."""
    name = node.options.function if isinstance(node.options, Call) else node.op
    sizes = [math.prod(kind(x)[0]) for x in node.args]
    if name in ("argmax", "argmin"):
        return 0, sizes[0] - 1
    return (0, max(sizes)) if name in ("searchsorted", SEARCH) else EVERYTHING


def range_of(node: Node, span: Range, depth: int = _DEEPEST) -> Range:
    """While the time lies in its `span`."""
    shape, dtype = kind(node)
    if node.op is TIME:
        return span
    if node.is_known and dtype.kind in "biuf" and 0 not in shape:
        return float(np.min(node.like)), float(np.max(node.like))
    if dtype.kind == "b":
        return 0, 1
    if node.op is CALL or node.op is SEARCH:
        return _of_index(node)
    if not depth or dtype.kind == "c":
        return EVERYTHING
    if node.op is CAST or node.op is TAKE:
        own = range_of(node.args[0], span, depth - 1)
        return own if dtype.kind == "f" else _rounded(np.trunc)(own)
    rule = _RULES.get(node.options if node.op is EXTREME else node.op)
    return EVERYTHING if rule is None else rule(*(range_of(x, span, depth - 1) for x in node.args))
