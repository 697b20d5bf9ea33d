"""Error control for the derivative of a solve: one more norm, that of the local error of a stand-in tangent."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from .._control.controller import Controller, Error
from .._control.norm import Measured, Taken
from .._core.avals import avals_of, on_set_mesh
from .._core.random import scattered
from .._core.results import RESULTS, code_of
from .._core.trees import cast, marker, scale, stop_gradient, with_tangent_of, zeros_like
from .._core.types import Packed, PyTree, Scalar
from .._driver.problem import Problem, Sensitivity
from .._driver.replay import Replayed
from .._events.source import Room
from .._loop.build import Revision
from .._loop.program import Inputs, Recalled
from .._loop.revising import Reviser, revisable
from .._solvers.method import Accuracy, Method, Point
from .._solvers.tableau import ButcherTableau
from .._terms.base import is_term
from .._terms.lifting import structure_of
from .._tracing.closure import closure_convert
from .sparing import SparingControl
from .stand_in import Functions, StandIn
from .tables import uncontrolled
from .tangent_error import Control, Judged, Standing
from .tangent_norm import Limits, unit_of

# Without `max_steps`, the derivative may shorten so many attempts.
_UNBOUNDED_BUDGET = 2**17
# With it, that is half of all attempts, and so many for each knot of a differentiated table. Then control is loosened.
_BUDGET_FOR_A_KNOT = 32
# The derivative may take `max_steps` further steps, up to so many. The tape has to have room for them.
_MOST_SPARE_STEPS = 2**15


def controlled(problem: Problem, method: Method, controller: Controller, accuracy: Accuracy, room: Room) -> Any:
    equation = method.dynamics.equation
    if not (controller.is_adaptive and equation.layout.size):
        return None
    if method.dynamics.is_constrained and structure_of(equation.terms) is None:
        method = problem.solver._bind(equation.with_mass_nudged(), accuracy)
    return _Marking(method, controller, problem.solver.func, room)


class _Marking(Sensitivity):
    """It marks what to revise. A `Control` does that, and only in a solve that is being differentiated."""

    def __init__(self, method: Method, controller: Controller, func: Callable[..., PyTree], room: Room) -> None:
        equation = method.dynamics.equation
        self.method, self.controller, self.max_steps = method, controller, room.max_steps
        self.spare_steps = 0 if room.has_rows else min(room.max_steps or 0, _MOST_SPARE_STEPS)
        t, y = on_set_mesh(avals_of((equation.t0, equation.y0)))
        self._rate = Partial(*closure_convert(functools.partial(_rate, method, func), t, y))
        self._of_y0 = marker(equation.y0, equation.t0.dtype) if method.dynamics.is_constrained else None

    def init(self, y0: Packed) -> Standing:
        return Standing(np.int32(0), np.False_)

    def measure(self, state: Standing, taken: Taken, error: Error) -> Measured:
        trial, recalled = taken.trial, taken.recalled
        filtered = Partial(*closure_convert(lambda x: self.method.filtered(x or [], trial), trial.error))
        plain = Judged(error, self.init([]), False, recalled.past and zeros_like(trial.stages.coefficients))
        judged = revisable(Control.widen, plain, taken.before, recalled, filtered, taken.attempts)
        is_held_down = judged.standing.held_down > state.held_down
        is_spare = bool(self.spare_steps) and is_held_down & (state.held_down < self.spare_steps)
        trial = trial._replace(cache=self.method.told(trial.cache, judged.is_stiff))
        return Measured(judged.error, judged.standing, None, is_spare, taken._replace(trial=trial, tangent=judged.row))

    def blame(self, state: Standing, code: Scalar, attempts: Scalar) -> tuple[Scalar, Scalar]:
        ran_out = (code == code_of(RESULTS.max_steps_reached)) & (state.held_down >= cast(attempts // 2, np.int32))
        return ran_out & (state.held_down > 0), state.is_singular

    def _first(self, point: Point) -> Point:
        """A DAE's first state depends on the parameters, so only a marker tells whether `y0` is differentiated."""
        t, y = point[:2]
        if self._of_y0 is not None:
            change = self._of_y0 * cast(unit_of(stop_gradient(y)), t.dtype)
            y = [with_tangent_of(scale(change, scattered(x, 1.1)), x) for x in y]
            y = self.method.dynamics.consistent(t, y)[0]
        return Point(t, list(y), self.method.restart(t, y, point.memory), point.integrals)

    def revision(self, replay: Callable[[Method, Point, Recalled], Replayed]) -> Revision:
        def functions(point: Point, recalled: Recalled) -> Functions:
            step = replay(self.method, point, recalled._replace(choice=recalled.choice.attempt))
            return Functions(Replayed(self._first(point), [], [], None), step, self._rate(point.t, point.y))  # type: ignore[arg-type]

        controller, method = self.controller, self.method
        t0, t1 = controller.times[:2]
        dtmin, forces_dtmin = cast(controller.dtmin, t0.dtype), jnp.asarray(controller.forces_dtmin)
        budget = _UNBOUNDED_BUDGET if self.max_steps is None else (self.max_steps + self.spare_steps) // 2
        traits = _Traits(
            budget, method.is_stiff, method.dynamics.equation.has_field, method.explicit, method.dynamics.counted
        )
        limits = Limits(t0, t1, *controller.tolerances(), dtmin, forces_dtmin)
        return Revision(functions, limits, functools.partial(_plan, traits))


def _rate(method: Method, func: Callable[..., PyTree], t: Array, y: Packed) -> PyTree:
    """dy/dt of an ODE. For other terms, something that reads what they read at `t`."""
    equation = method.dynamics.equation
    if equation.has_field:
        return list(method.dynamics.slope(equation.field(t, y)))
    terms, state = equation.terms, equation.layout.unpack(y)
    if is_term(terms):  # One that serves only its own solver may have no product.
        return jax.tree.leaves(terms.vf_prod(t, state, equation.args, terms.contr(equation.t0, t)))
    return jax.tree.leaves(func(terms, t, state, equation.args))


class _Traits(NamedTuple):
    """What a `Control` needs to know of the solve. It holds no tracers."""

    budget: int
    is_stiff: bool
    is_ode: bool
    explicit: ButcherTableau | None
    counted: np.ndarray | None


def _plan(traits: _Traits, functions: Functions, given: Inputs, active: Inputs, talks: bool) -> Reviser | None:
    stand_in = StandIn(functions, given, active, traits.is_ode)
    if stand_in.is_zero or not functions.step.out_avals.error:
        return None
    if talks or not stand_in.can_be_pushed():
        why = "holds a collective" if talks else "has a reverse derivative that cannot be transposed"
        warnings.warn(
            uncontrolled(f"since the field {why}", "Compare with a solve at tighter tolerances"), stacklevel=1
        )
        return None
    stand_in.tables.warn_if_long()
    needs_every_step = traits.is_stiff or functions.step.out_avals.coefficients is not None
    kind = SparingControl if stand_in.moves_a_network and not needs_every_step else Control
    knots = sum(read.rows for read in stand_in.tables.groups if not read.by_state)
    return kind(stand_in, traits.budget + _BUDGET_FOR_A_KNOT * knots, traits.explicit, traits.counted)
