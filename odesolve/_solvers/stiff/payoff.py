"""Whether it pays to leave an explicit method that stability holds down, if a stiff step costs as much as many."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._core.trees import cast, select
from ..._core.types import Packed, Scalar
from ..explicit import ExplicitMethod
from ..method import Accuracy, Interval
from .base import StiffMethod

# Up to this size a stiff step is never much the dearer.
LARGEST_SMALL = 64
# A stint of the stiff method takes about so many steps, however short its span, and this many to find its stride.
_STINT, _RUN_UP = 100, 40
_MOST_RATIO, _MOST_CAUTION = 1000, 16


class Window(NamedTuple):
    """A run of explicit attempts that cost as much as one stiff step, or `caution` times that."""

    start: Packed
    age: Scalar
    caution: Scalar  # It doubles whenever the stiff method gives up.
    was_calm: Scalar  # Whether one stiff step could have spanned the last.
    attempts: Scalar  # In the whole solve.


class Always:
    ratio, run_up = 1.0, 0

    def init(self, y0: Packed) -> Window | None:
        return None

    def after(self, window: Window, step: Interval, y0: Packed, returns: Scalar) -> tuple[Window | None, Scalar]:
        """The window after an attempt, and whether to go stiff. The stiff method `returns` to the explicit one."""
        return None, True


class Payoff(Always):
    """`ratio` is that of a stiff step's cost to an explicit one's."""

    def __init__(self, ratio: float, accuracy: Accuracy) -> None:
        self.ratio, self.run_up, self.accuracy = ratio, _RUN_UP, accuracy

    def init(self, y0: Packed) -> Window:
        return Window(list(y0), jnp.int32(0), jnp.int32(1), jnp.array(False), jnp.int32(0))

    def _is_calm(self, start: Packed, y: Packed) -> Scalar:
        """A method of order 5 can follow a relative change of about rtol^(1/6). Steps at their limit are noisy too."""
        change, size = (self.accuracy.norm(x, start, y) for x in ([b - a for a, b in zip(start, y, strict=True)], y))
        return ~(change > 3 + 0.1 * size ** (5 / 6))

    def after(self, window: Window, step: Interval, y0: Packed, returns: Scalar) -> tuple[Window, Scalar]:
        caution = jnp.where(returns, jnp.minimum(2 * window.caution, _MOST_CAUTION), window.caution)
        is_over = jnp.logical_or(returns, window.age >= round(self.ratio) * caution)
        was_calm = jnp.where(is_over, self._is_calm(window.start, y0) & jnp.logical_not(returns), window.was_calm)
        left = (self.accuracy.t1 - step.t0) / step.length
        is_pressed = cast(window.attempts, left.dtype) + 1.5 * left > (self.accuracy.max_steps or np.inf)
        start, age = select(is_over, list(y0), window.start), jnp.where(is_over, 0, window.age + 1)
        pays = is_pressed | (was_calm & (left > _STINT * self.ratio))
        return Window(start, age, caution, was_calm, window.attempts + 1), pays


def payoff_at(ratio: float, accuracy: Accuracy) -> Always:
    return Payoff(min(ratio, _MOST_RATIO), accuracy) if ratio > 2 and accuracy.tolerances is not None else Always()


def payoff_of(nonstiff: ExplicitMethod, stiff: StiffMethod) -> Always:
    size, stages = stiff.flat.size, nonstiff.tableau.num_stages - 1
    if size <= LARGEST_SMALL or stiff.equation.traced is None:
        return Always()
    field = stiff.equation.traced.cost
    return payoff_at(stiff.step_cost(field) / (stages * (field + 0.5 * size)), stiff.accuracy)
