"""Backward differentiation in the NDF form of Shampine and Reichelt, SIAM J. Sci. Comput. 18 (1997), orders 1 to 5."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import Polynomial

from ..._core.errors import InputError
from ..._core.trees import cast, horner, read_row, select, stop_gradient
from ..._core.types import Packed, PyTree, Scalar
from ..._linalg.choice import LinearAlgebra
from ..._linalg.newton import Tally, newton
from ..._terms.equation import Equation
from ..._tracing.flow import branch, when
from ..method import Accuracy, Hint, Interval, Trial, Work
from ..tableau import numbers, read_method
from .base import Cache, PolynomialDense, mix
from .iterating import IteratingMethod, ReusedFactors, Stage

_HIGHEST = 5
_ORDERS = np.arange(1, _HIGHEST + 1, dtype=np.int32)
_GAMMA, _ALPHA, _ERROR = (numbers(read_method("ndf")[key]) for key in ("gamma", "alpha", "error_constant"))


def _monomials(shift: float) -> np.ndarray:
    """Column j has the coefficients of x, x², … in s (s + 1) ⋯ (s + j) / (j + 1)!, where s = x + shift."""
    basis = (Polynomial.fromroots(-shift - np.arange(j)) / math.factorial(j) for j in _ORDERS)
    return np.array([np.pad(p.coef[1:], (0, _HIGHEST - p.degree())) for p in basis]).T


# Scaling the spacing by ρ scales the coefficient of sᵐ by ρᵐ. Entry m − 1 is that part of the map between differences.
_RESPACING = np.einsum("im,mj->mij", np.linalg.inv(_monomials(0)), _monomials(0))
# The error that a step aims for at one order lower, the same and one higher: Hindmarsh et al., ACM TOMS 31 (2005).
_AIMS = np.array([1 / 6, 1 / 6, 1 / 10])
# Between these factors the step stays as it is, and so do the factors of the matrix.
_SHRINK, _GROW = 0.87, 1.2
# Looser than the other methods', as the error estimate is only a tenth to a third of the correction.
_NEWTON_TOLERANCE = 0.2


def _error_constant(order: Scalar, dtype: Any) -> Array:
    return read_row(cast(_ERROR, dtype), order - 1)


class History(NamedTuple):
    differences: Array  # ∇y to ∇⁵y. The one beyond `order` is the last correction, and the rest are zero.
    spacing: Array
    order: Scalar
    age: Scalar  # Steps since the order or the step size was changed.


class _Choice(NamedTuple):
    correction: Array
    order: Scalar
    next_order: Scalar
    next_age: Scalar


class _State(NamedTuple):
    """A history, with the point that it leads up to."""

    t: Array
    y: Array
    history: History


class BDFMethod(IteratingMethod):
    """Its memory is a `History`, and its stages are the differences at the step's end."""

    usage = 1.6, 0.14, 0.03
    largest_afresh, run_up = 8, 40

    def __init__(self, solver: Any, equation: Equation, accuracy: Accuracy, is_free: bool = False) -> None:
        super().__init__(equation, accuracy, LinearAlgebra(solver.linear_solver, solver.preconditioner, is_free))
        self.require_ode(solver)
        self.max_order, self.dense = solver.max_order, PolynomialDense(self.flat, _monomials(-1))
        self.error_order = solver.error_order(equation.terms)

    def _first_history(self, t: Scalar, y: Array, h: Array) -> History:
        spacing = stop_gradient(jnp.where(h > 0, h, 1))
        f, constraints = self.system(t, y), self.dynamics.constraints
        slope = f if constraints is None else constraints.slope(f)
        differences = jnp.where(_ORDERS[:, None] == 1, (spacing * slope)[None], 0)
        return History(differences, spacing, jnp.int32(1), jnp.int32(0))

    def init(self, first: Interval, y0: Packed, solver_state: PyTree) -> tuple[PyTree, PyTree, Work]:
        """A history is taken up only if it leads to this very point."""
        y = self.flat.ravel(y0)
        history = self._first_history(first.t0, y, self.length(first))
        if solver_state is not None:
            if not isinstance(solver_state, _State) or solver_state.y.shape != y.shape:
                raise InputError("`solver_state` must come from a `BDF` solve of a state of the same size.")
            fits = (
                (solver_state.t == first.t0)
                & jnp.all(solver_state.y == y)
                & (solver_state.history.order <= self.max_order)
            )
            history = select(fits, History(*map(cast, solver_state.history, (x.dtype for x in history))), history)
        return history, self.first_cache(first.t0, y), self.work(1)

    def solver_state(self, t: Scalar, y: Packed, memory: History) -> _State:
        return _State(t, self.flat.ravel(y), memory)

    def _restarted(self, step: Interval, y: Array, history: History) -> History:
        return branch(step.after_jump, lambda: self._first_history(step.t0, y, self.length(step)), lambda: history)

    def _predicted(self, step: Interval, y: Array, history: History, order: Scalar) -> tuple[Array, Stage]:
        """The differences at this step's spacing, and the equation for the correction."""
        h = self.length(step)
        ratio, alpha = h / history.spacing, read_row(cast(_ALPHA, y.dtype), order - 1)
        respacing = jnp.where(_ORDERS[None] <= order, ratio * horner(list(cast(_RESPACING, y.dtype)), ratio), 0)
        differences = mix(jnp.where(np.triu(np.ones((_HIGHEST, _HIGHEST), bool)), respacing, 0), history.differences)
        base, offset = y + mix(np.ones(_HIGHEST), differences), mix(_GAMMA, differences) / alpha
        return differences, Stage(self.system, step.t1, base, offset, h / alpha, 1.0)

    def _taken(self, step: Interval, differences: Array, stage: Stage, choice: _Choice) -> Trial:
        sums = mix(np.triu(np.ones((_HIGHEST, _HIGHEST))), differences) + choice.correction[None]
        kept, used = (jnp.where(_ORDERS[:, None] <= top, sums, 0) for top in (choice.order + 1, choice.order))
        history = History(kept, self.length(step), choice.next_order, choice.next_age)
        y1, error = stage.state(choice.correction), _error_constant(choice.order, sums.dtype) * choice.correction
        return Trial(self.flat.unravel(y1), history, used, self.flat.unravel(error))

    def solved(self, step: Interval, y0: Packed, memory: History, old: Cache) -> Trial:
        y, cache = self.flat.ravel(y0), self.resumed(step, old)
        history = self._restarted(step, y, memory)
        # Repeated failures mean that the history no longer describes the solution.
        order = jnp.maximum(history.order - jnp.maximum(cache.failures - 1, 0), 1)
        differences, stage = self._predicted(step, y, history, order)
        guess = select(self.trusts_predictor(step, cache), jnp.zeros_like(y), stage.reaching(y))
        correction, code, reuse, tally = newton(
            self.equations(stage, y, y),
            self.policy(cache, _NEWTON_TOLERANCE, 4, 1, 1),
            guess,
            self.rounding(y),
            cache.reuse,
            Tally(),
        )
        # The filter leaves out how far the last step's algebraic components were from their constraints.
        estimate = when(
            self.is_trapped(cache),
            lambda x: self.system.solve(reuse.factors, self.system.mass_times(x), self.effort(0.01)),
            correction,
        )
        age = jnp.where(cache.failures > 0, 0, history.age) + 1
        factor, next_order, next_age = self._plan(y, stage, history._replace(age=age), differences, estimate, order)
        choice = _Choice(correction, order, next_order, next_age)
        new = Cache(reuse, self.length(step), cache.failures, None)
        work = self.work(tally.iterations + cast(step.after_jump, np.int32), tally)
        error = _error_constant(order, y.dtype) * estimate
        trial = self.attempted(self._taken(step, differences, stage, choice), error, new, work)
        return self.concluded(trial._replace(hint=Hint(order + 1, factor, None, True, True, _AIMS[1])), code, choice)

    def _plan(
        self, y0: Array, stage: Stage, history: History, differences: Array, correction: Array, order: Scalar
    ) -> tuple[Scalar, Scalar, Scalar]:
        """The step factor, the order and the age for the next step. Changes wait until the history has settled."""
        ratio = cast(stage.h * read_row(cast(_ALPHA, y0.dtype), order - 1) / history.spacing, np.float32)
        earlier = cast(ratio ** cast(order + 1, np.float32), y0.dtype) * read_row(history.differences, order)
        estimates = read_row(differences, order - 1) + correction, correction, correction - earlier
        orders = order + np.arange(-1, 2, dtype=np.int32)
        sizes = jnp.stack([self.size(x, y0, stage.state(correction)) for x in estimates])
        constants = jnp.asarray(np.pad(_ERROR, 1, mode="edge"), np.float32)[orders]
        factors = (constants * cast(sizes, np.float32) / _AIMS.astype(np.float32)) ** (
            -1 / cast(orders + 1, np.float32)
        )
        allowed = (orders >= 1) & (orders <= self.max_order)
        if not self.is_adaptive:  # The step stays as it is, so only the size of the error counts.
            factors = 1 / (constants * cast(sizes, np.float32))
        lower, same, higher = jnp.where(allowed, factors, 0)
        best = jnp.maximum(same, jnp.maximum(lower, higher))
        settled = history.age > order
        changes = settled & ((best > _GROW) | (same < _SHRINK) | (not self.is_adaptive))
        next_order = jnp.where(changes & (best > same), jnp.where(lower >= higher, order - 1, order + 1), order)
        # Errors this far below the tolerance say nothing of the order, and a high one suits whatever limits the step.
        if self.is_adaptive:
            next_order = jnp.where(settled & (sizes[1] < 1e-4), jnp.minimum(order + 1, self.max_order), next_order)
        factor = jnp.where(changes, best, jnp.where(same < _SHRINK, same, 1))
        return cast(factor, y0.dtype), next_order, jnp.where(changes, 0, history.age)

    @property
    def reduction(self) -> Array:
        """The unknown is only the correction, whose derivative is as small as the error that the step may make."""
        return jnp.asarray(1e-3, self.flat.dtype)

    def linearised_at(self, step: Interval, y0: Array, memory: History, choice: _Choice) -> tuple[Array, Array, Array]:
        return step.t0, y0, self.length(step) / read_row(cast(_ALPHA, y0.dtype), choice.order - 1)

    def replay_reusing(
        self, step: Interval, y0: Packed, memory: History, choice: _Choice, reused: ReusedFactors | None
    ) -> Trial:
        y = self.flat.ravel(y0)
        differences, stage = self._predicted(step, y, self._restarted(step, y, memory), choice.order)
        correction = stage.differentiable(choice.correction, reused)
        return self._taken(step, differences, stage, choice._replace(correction=correction))

    def filtered(self, error: Packed, attempt: Trial) -> Packed:
        return self.flat.unravel(self.without_algebraic(self.flat.ravel(error), attempt.cache.reuse.factors))

    def restart(self, t: Scalar, y: Packed, memory: History) -> History:
        return self._first_history(t, self.flat.ravel(y), memory.spacing)
