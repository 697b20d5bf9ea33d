"""A mask such as `times <= t`, which compares known numbers with one unknown.

It is constant between two of those numbers. So where its values are needed, each such interval is a way of its own.
"""

import bisect
import operator
from typing import Any

import numpy as np

from .graph import DOUBLE, WHOLE, Node, kind
from .values import Array, Recording, Scalar

_LOGICAL = frozenset("bitwise_and bitwise_or bitwise_xor invert logical_and logical_not logical_or".split())  # noqa: SIM905
_ORDERS = {"less": operator.lt, "less_equal": operator.le, "greater": operator.gt, "greater_equal": operator.ge}
_MIRRORED = {"less": "greater", "less_equal": "greater_equal", "greater": "less", "greater_equal": "less_equal"}
# Each number costs a run of the function.
_MOST_NUMBERS = 2048


def _ordered(table: np.ndarray, op: str, x: Scalar) -> np.ndarray:
    """`op(table, x)`, by bisection. The numbers for which it holds are put first."""
    numbers = np.unique(table[table == table])[:: 1 if op.startswith("less") else -1]
    count = bisect.bisect_left(numbers.tolist(), True, key=lambda number: not _ORDERS[op](number, x))
    return np.isin(table, numbers[:count])


def _compared(recording: Recording, node: Node) -> np.ndarray | None:
    a, b = node.args
    table, x, op = (a, b, node.op) if a.is_known else (b, a, _MIRRORED.get(node.op, node.op))
    are_plain = all(kind(part)[1] in (DOUBLE.dtype, WHOLE.dtype) for part in node.args)
    if not (are_plain and table.is_known and not kind(x)[0] and np.size(table.like) <= _MOST_NUMBERS):
        return None
    numbers, unknown = np.asarray(table.like), Scalar(recording, x)
    if op in _ORDERS:
        return _ordered(numbers, op, unknown)
    is_equal = _ordered(numbers, "less_equal", unknown) & _ordered(numbers, "greater_equal", unknown)
    return is_equal == (op == "equal")


def _flags(recording: Recording, node: Node) -> Any:
    if node.is_known:
        return node.like
    if node.op in _ORDERS or node.op in ("equal", "not_equal"):
        return _compared(recording, node)
    if node.op not in _LOGICAL:
        return None
    parts = [_flags(recording, x) for x in node.args]
    return None if any(x is None for x in parts) else getattr(np, node.op)(*parts)


def flags_of(mask: Any) -> np.ndarray | None:
    """Its values on this way through the function, or `None` if it is no such mask."""
    is_mask = type(mask) is Array and mask.dtype == bool and not mask.node.is_known
    return _flags(mask.recording, mask.node) if is_mask else None
