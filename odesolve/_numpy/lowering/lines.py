"""A graph's form as a list of lines, and their evaluation in JAX."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..graph import BRANCH, CALL, EXTREME, Call, Kind
from .arrays import OPERATIONS, typed
from .elementwise import ELEMENTWISE, OF_FLOORED

_FLOORS = frozenset({BRANCH, EXTREME, "fmax", "maximum", "where"})
# These are NaN on a part of the real line, and so is their derivative. A quotient is at single points.
_PARTIAL = frozenset(
    "arccos arccosh arcsin arctanh float_power log log10 log1p log2 power sqrt".split()  # noqa: SIM905
)
# The operand of a `max` that may be NaN is computed twice. That is not done within more than so many others.
_MOST_NESTED = 3

Values = dict[int, Any]
"""By the places of their lines."""


class Line(NamedTuple):
    """A node, with its arguments as places among the lines."""

    op: str
    options: Hashable
    kind: Kind
    args: tuple[int, ...]

    @property
    def name(self) -> Any:
        return self.options.function if isinstance(self.options, Call) else self.op


def _downstream(lines: Sequence[Line], begins: Callable[[int, Line], bool]) -> set[int]:
    """The lines at which something `begins`, and those that follow from them."""
    found = set[int]()
    for i, line in enumerate(lines):
        if begins(i, line) or not found.isdisjoint(line.args):
            found.add(i)
    return found


class Lines:
    def __init__(self, lines: Sequence[Line]) -> None:
        self.all = lines
        floored = _downstream(lines, lambda _, x: x.name in _FLOORS)
        self._flat = {i for i, x in enumerate(lines) if x.op in OF_FLOORED and x.args[0] in floored and _is_real(x)}
        self._may_be_nan = _downstream(lines, lambda _, x: x.op in _PARTIAL or x.op in (CALL, "divide"))
        self._guarded = self._guarded_extremes()

    def _guarded_extremes(self) -> set[int]:
        """Those that may pass over an operand whose derivative is NaN, as `max(0, sqrt(y))` does."""
        partial = _downstream(self.all, lambda i, x: x.op in _PARTIAL and i not in self._flat and not self._is_whole(x))
        guarded, depths = set[int](), list[int]()
        for i, line in enumerate(self.all):
            depths.append(max((depths[j] for j in line.args), default=0))
            if line.op is EXTREME and line.args[1] in partial and depths[line.args[1]] < _MOST_NESTED:
                guarded.add(i)
                depths[i] = max(depths[i], depths[line.args[1]] + 1)
        return guarded

    def _is_whole(self, line: Line) -> bool:
        """Whether it is a power with a whole exponent that is part of the program."""
        exponent = self.all[line.args[-1]]
        is_fixed = line.op == "power" and type(exponent.options) is bytes
        return is_fixed and not np.any(np.frombuffer(exponent.options, exponent.kind[1]) % 1)  # type: ignore[call-overload]

    def _needed(self, place: int, values: Values) -> set[int]:
        """The lines that have no value yet, and that this one needs whichever branches are taken."""
        needed, waiting = set(), [place]
        while waiting:
            if (i := waiting.pop()) not in needed and i not in values:
                needed.add(i)
                line = self.all[i]
                waiting += line.args[:1] if line.op is BRANCH or i in self._guarded else line.args
                if line.op is BRANCH:
                    waiting += self._needed(line.args[1], values) & self._needed(line.args[2], values)
        return needed

    def value(self, place: int, values: Values) -> Any:
        """It adds to the `values` those that it computes."""
        for i in sorted(self._needed(place, values)):
            (shape, dtype), value = self.all[i].kind, self._applied(i, values)
            if jnp.shape(value) != shape:
                raise TypeError(f"JAX gives the shape {jnp.shape(value)} where NumPy gives {shape}.")
            values[i] = typed(dtype, value)
        return typed(self.all[place].kind[1], values[place])

    def _applied(self, place: int, values: Values) -> Any:
        op, options, (_, dtype), args = line = self.all[place]
        if op is BRANCH:
            return self._chosen(values, dtype, *args)
        if op is EXTREME:
            return self._extreme(values, jnp.maximum if options == "max" else jnp.minimum, *args)
        operands = self._promoted(line, values)
        if op in OPERATIONS:
            return OPERATIONS[op](*([] if options is None else [options]), *operands)
        return (OF_FLOORED if place in self._flat else ELEMENTWISE)[op](*operands)

    def _promoted(self, line: Line, values: Values) -> list[Any]:
        """NumPy computes with integers and floats in double precision, where JAX might take single."""
        dtypes = [self.all[i].kind[1] for i in line.args]
        is_arithmetic = line.op in ELEMENTWISE or (line.op is CALL and line.name not in ("select", "where"))
        widest = (
            np.result_type(line.kind[1], *dtypes) if is_arithmetic and len(set(dtypes) | {line.kind[1]}) > 1 else None
        )
        if widest is None or widest.kind not in "fc":
            return [values[i] for i in line.args]
        real = np.finfo(widest).dtype
        return [
            typed(real, values[i]) if x.kind in "biu" else values[i] for i, x in zip(line.args, dtypes, strict=True)
        ]

    def _chosen(self, values: Values, dtype: np.dtype, condition: int, first: int, second: int) -> Array:
        """What only one side needs is computed inside a branch, so that its NaN reaches no derivative."""
        if first in values and second in values:
            return jnp.where(values[condition], values[first], values[second])
        sides = (lambda i=i: typed(dtype, self.value(i, dict(values))) for i in (first, second))
        return lax.cond(values[condition], *sides)

    def _extreme(self, values: Values, further: Callable[..., Array], first: int, second: int) -> Array:
        """As in Python, it is the first if the second is NaN."""
        a = self.value(first, values)
        if second not in values:
            b = self.value(second, dict(values))
            return lax.cond(b != b, lambda: a, lambda: further(a, self.value(second, dict(values))))
        b = values[second]
        return further(a, jnp.where(b != b, a, b) if second in self._may_be_nan else b)


def _is_real(line: Line) -> bool:
    return line.kind[1].kind == "f"
