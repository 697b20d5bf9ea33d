"""Python's own numbers, where they differ from NumPy's.

`True + True` is 2, a division by zero raises, and an integer has no width. An unknown integer is kept as a double, so
one that outgrows 64 bits is rounded as it would be at its next use with a float.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .graph import DOUBLE, EXTREME, FLAG, INTEGER, IS_EXACT, TRUNCATE, WHOLE, Node, as_double
from .operands import node_of
from .values import COMPARISONS, PYTHON_NUMBERS, Recording, Scalar

_TYPES = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
_BITWISE = np.bitwise_and, np.bitwise_or, np.bitwise_xor
_DIVISIONS = np.true_divide, np.floor_divide, np.remainder
# These need every digit of an integer.
_OF_DIGITS = np.floor_divide, np.remainder, *_BITWISE
_ROUNDED = "add", "multiply", "rint", "subtract"


def type_of(x: Any) -> type:
    """The type of Python's that it is, or that it would become."""
    if type(x) is Scalar:
        return x.python or _TYPES[x.dtype.kind]
    return _TYPES[np.result_type(x).kind] if isinstance(x, np.generic) else type(x)


def _integer(recording: Recording, double: Node) -> Scalar:
    return Scalar(recording, recording.add(INTEGER, (double,), WHOLE), int)


def to_python(recording: Recording, x: Any, cls: type | None = None, rounding: np.ufunc | None = None) -> Any:
    """`cls(x)`. An integer is made by truncation, or by this `rounding`."""
    if type(x) is not Scalar:
        x = x.item() if hasattr(x, "item") else x
        return to_python(recording, x, cls, rounding) if type(x) is Scalar else _of_known(x, cls, rounding)
    own = type_of(x)
    if (cls := cls or own) is not int:
        return Scalar(recording, x.astype(cls, copy=False).node, cls)
    double = x.astype(float)
    if own is not float:
        return _integer(recording, double.node)
    recording.may_raise |= rounding is None
    return _integer(recording, rounding(double).node if rounding else recording.add(TRUNCATE, (double.node,), DOUBLE))


def _of_known(x: Any, cls: type | None, rounding: np.ufunc | None) -> Any:
    return x if cls is None else cls(x if rounding is None else rounding(x))


def as_python(x: Any) -> Any:
    """A scalar as Python's own number."""
    if type(x) is Scalar:
        return to_python(x.recording, x)
    return x.item() if isinstance(x, np.generic) else x


def _as_float(x: Any) -> Any:
    return x if type(x) is not Scalar else x.copy() if x.python in (float, complex) else x.astype(float)


def _require_digits(recording: Recording, x: Any) -> None:
    """An integer that has been rounded makes the result NaN, and the caller falls back on the function itself."""
    if type(x) is int and abs(x) > 2**53:
        recording.refuse("needs every digit of an integer above 2⁵³")
    if type(x) is Scalar and x.python is int and (node := as_double(x.node)).op in _ROUNDED:
        recording.guard(recording.add(IS_EXACT, (node,), FLAG))


def in_python(recording: Recording, ufunc: np.ufunc, *operands: Any) -> Any:
    types = set(map(type_of, operands))
    are_whole = types <= {bool, int}
    if recording.catches and ufunc in _DIVISIONS and operands[1] == 0:
        raise ZeroDivisionError
    if ufunc is np.power:
        are_whole = _is_whole_power(recording, are_whole, *operands)
    for x in operands if are_whole and ufunc in _OF_DIGITS else ():
        _require_digits(recording, x)
    if ufunc is np.invert and are_whole:
        return -1 - operands[0]
    if ufunc in _BITWISE or ufunc is np.invert or (types <= {int} and ufunc in COMPARISONS.values()):
        return as_python(
            recording.ufunc(ufunc, "__call__", [x.copy() if type(x) is Scalar else x for x in operands], {})
        )
    found = recording.ufunc(ufunc, "__call__", list(map(_as_float, operands)), {})
    is_integer = are_whole and found.node.like is DOUBLE and ufunc is not np.true_divide
    if is_integer and ufunc is np.power:
        found = np.rint(found)
    return _integer(recording, found.node) if is_integer else as_python(found)


def _is_whole_power(recording: Recording, are_whole: bool, base: Any, exponent: Any) -> bool:
    """A negative power of an integer is a float. A fractional power of a negative float is complex, and here NaN."""
    if recording.catches and exponent < 0 and base == 0:
        raise ZeroDivisionError
    return are_whole and bool(exponent >= 0)


def extreme(name: str, items: Sequence[Any]) -> Any:
    """`max` or `min`, which need no branch. They pass over a NaN, unless that comes first."""
    recording = next(x.recording for x in items if type(x) is Scalar)
    are_python = all(x.python if type(x) is Scalar else type(x) in PYTHON_NUMBERS for x in items)

    def further(a: Any, b: Any) -> Any:
        if type(a) is not Scalar and type(b) is not Scalar:
            return max(a, b) if name == "max" else min(a, b)
        nodes = (node_of(recording, _as_float(x) if type(x) is Scalar else float(x)) for x in (a, b))
        return Scalar(recording, recording.add(EXTREME, tuple(nodes), DOUBLE, name))

    found = functools.reduce(further, items)
    if all(type_of(x) is int for x in items):
        found = _integer(recording, found.node)
        return found if are_python else found.copy()
    return as_python(found) if are_python else found
