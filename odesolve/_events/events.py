"""Events and impulses within a solve.

Both end a step, whose saved rows then hold the state before the change. The change itself is pending until the next
step begins, where `replay` repeats it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.direction import directed
from .._core.materialise import materialise
from .._core.results import RESULTS, SUCCESS, first_code, first_failure
from .._core.trees import all_finite, any_of, cast, read_row, stop_gradient
from .._core.types import Packed, Scalar
from .._solvers.method import EVALUATIONS, Interval, Method, Point, Trial, total
from .._terms.conform import conform
from .._terms.equation import Equation
from .._tracing.flow import branch
from .conditions import NoConditions
from .event import Impulses


class Pending(NamedTuple):
    """What happened where the solve now stands. Each is `None` if the solve has no such thing."""

    jumped: Scalar | None  # Whether the field jumps here, or the state is about to.
    event: Scalar | None  # The element that fired, or -1.
    impulse: Scalar | None  # The place in time of the impulse that is due, or -1.

    @property
    def after_jump(self) -> Scalar:
        return False if self.jumped is None else self.jumped

    @property
    def interrupts(self) -> Scalar:
        flags = [x >= 0 for x in (self.event, self.impulse) if x is not None]
        return any_of(flags) if flags else False


class Events:
    def __init__(self, equation: Equation, conditions: NoConditions, impulses: Impulses | None, is_read: bool) -> None:
        """The dense output of every step `is_read` if switches are watched, or for a quadrature."""
        self.searches = conditions.has_reals or is_read
        self.equation, self.conditions, self._impulses, self.impulse_ts = equation, conditions, impulses, []
        if impulses is not None and len(impulses.ts):
            ts = directed(equation.direction, cast(impulses.ts, equation.t0.dtype))
            # XLA would take seconds to sort a long constant while it compiles.
            self._order = cast(jnp.argsort(materialise(stop_gradient(ts)), stable=True), np.int32)
            self.impulse_ts = [ts[self._order]]
        self.change_state = conditions.continues or bool(self.impulse_ts)

    def apply_pending(self, method: Method, point: Point, pending: Pending) -> tuple[Point, Scalar]:
        """The start of a step, and a `RESULTS` code. An event acts before an impulse, and a DAE follows any jump."""
        (t, y, memory, integrals), code = point, SUCCESS
        if self.change_state:
            y = self._after_impulse(pending.impulse, t, self.conditions.apply(pending.event, t, y))
            code = first_failure(code, ~all_finite(y), RESULTS.nonfinite_effect)
        if method.dynamics.is_constrained:
            unchanged = list(y), jnp.asarray(SUCCESS)
            y, found = branch(
                pending.after_jump, lambda: method.dynamics.consistent(t, unchanged[0]), lambda: unchanged
            )
            code = first_code(code, found)
        if self.change_state and jax.tree.leaves(memory):
            memory = branch(pending.interrupts, lambda: method.restart(t, y, point.memory), lambda: point.memory)
        return Point(t, y, memory, integrals), code

    def _after_impulse(self, place: Scalar | None, t: Array, y: Packed) -> Packed:
        equation, impulses = self.equation, self._impulses
        if place is None or impulses is None:
            return y

        def changed() -> Packed:
            state, index = equation.state(y), read_row(self._order, jnp.maximum(place, 0))
            new = impulses.effect(index, directed(equation.direction, t), state, equation.args)
            return equation.layout.pack(conform(new, state, "The `effect` of `impulses`"))

        return branch(place >= 0, changed, lambda: list(y))

    def searchable(self, method: Method, step: Interval, y0: Packed, trial: Trial) -> Trial:
        """`trial`, with the stages of its dense output if that is searched for conditions or switches."""
        if not (self.searches and method.dense.evaluations):
            return trial
        work = total(trial.work, {EVALUATIONS: method.dense.evaluations})
        return trial._replace(stages=method.dense.completed(step, y0, trial.stages), work=work)
