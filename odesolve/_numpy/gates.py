"""`np.where` and `np.select`, whose choices may be NaN or infinite where they are not taken.

Reverse mode would multiply that by zero, which gives NaN. So a choice is recorded again from inputs that have a
derivative only where it is taken. Its value stays the same.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .graph import CALL, DOUBLE, GATE, Node, blank, kind
from .operands import is_unknown, value_of
from .signatures import SPECIAL, UFUNCS
from .values import Recording, Value

_ELEMENTWISE = (UFUNCS | SPECIAL) - {"matmul"}
# These, or their derivatives, can be NaN or infinite for operands of ordinary size.
_UNBOUNDED = frozenset(
    """
    arccos arccosh arcsin arctanh cbrt cosh divide exp expm1 float_power log log10 log1p log2 power reciprocal sinh sqrt
    """.split()  # noqa: SIM905
)
# A choice is followed back through so many operations.
_DEEPEST = 12


def _is_double(node: Node) -> bool:
    """Whether it is an unknown one, or an array of them."""
    return node.like is DOUBLE or (not node.is_known and kind(node)[1] == DOUBLE.dtype)


def _is_unbounded(node: Node) -> bool:
    last = node.args[-1]
    if node.op in ("float_power", "power") and last.is_known:
        return bool(np.any(last.like < 0) or np.any(last.like % 1))
    return node.op in _UNBOUNDED and not (node.op == "divide" and last.is_known)


class _Gates:
    """Those of one choice, which is taken where the `mask` is true."""

    def __init__(self, recording: Recording, mask: Node) -> None:
        self._recording, self._mask = recording, mask
        self._rebuilt: dict[Node, Node | None] = {}

    def _added(self, op: str, args: Sequence[Node], options: Any = None) -> Node:
        shape = np.broadcast_shapes(*(kind(x)[0] for x in args))
        return self._recording.add(op, tuple(args), blank(shape, DOUBLE.dtype), options)

    def rebuilt(self, node: Node, depth: int = _DEEPEST) -> Node | None:
        """`None` if nothing unbounded leads to it, element by element."""
        is_elementwise = node.op in _ELEMENTWISE or (node.op is CALL and node.options.function == "where")  # type: ignore[attr-defined]
        if not (depth and is_elementwise and _is_double(node)):
            return None
        if node not in self._rebuilt:
            self._rebuilt[node] = self._from_gated(node, [self.rebuilt(x, depth - 1) for x in node.args])
        return self._rebuilt[node]

    def _from_gated(self, node: Node, rebuilt: list[Node | None]) -> Node | None:
        if not (any(rebuilt) or _is_unbounded(node)):
            return None
        pairs = zip(rebuilt, node.args, strict=True)
        args = [new or (self._added(GATE, (self._mask, old)) if _is_double(old) else old) for new, old in pairs]
        return self._added(node.op, args, node.options)


def _gated(recording: Recording, mask: Any, choice: Any) -> Any:
    if not (isinstance(choice, Value) and is_unknown(mask)):
        return choice
    node = _Gates(recording, mask.node).rebuilt(choice.node)
    return choice if node is None else value_of(recording, node)


def _are_plain(masks: Sequence[Any], choices: Sequence[Any]) -> bool:
    """A gate makes an array of one of Python's numbers, which would widen a narrow result."""
    are_flags = all(isinstance(x, Value) and x.dtype == bool for x in masks)
    return are_flags and all(getattr(x, "dtype", float) in (bool, int, float) for x in choices)


def _of_where(recording: Recording, mask: Any, *choices: Any) -> tuple[Any, ...]:
    if len(choices) != 2 or not _are_plain([mask], choices):
        return mask, *choices
    return mask, _gated(recording, mask, choices[0]), _gated(recording, np.logical_not(mask), choices[1])


def _of_select(recording: Recording, masks: Any, choices: Any = None, *others: Any) -> tuple[Any, ...]:
    if not (type(masks) is type(choices) is list and len(masks) == len(choices) and _are_plain(masks, choices)):
        return (masks,) if choices is None else (masks, choices, *others)
    gated, is_open = [], np.True_
    for mask, choice in zip(masks, choices, strict=True):
        gated.append(_gated(recording, mask & is_open, choice))
        is_open = np.logical_not(mask) & is_open
    return masks, gated, *others


# Each takes the recording and the positional arguments of a call, and gives those to be recorded.
GATED: dict[Any, Any] = {np.select: _of_select, np.where: _of_where}
