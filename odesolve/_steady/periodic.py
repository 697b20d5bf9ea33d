"""The state that repeats after each period: a steady state of P(y) − y, where P is the solve over one period.

P is applied until Newton's method can finish. Its Jacobian, the monodromy matrix, is dense.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from .._adjoints.sensitivity import controlled
from .._control.tolerance import per_component
from .._core.avals import zeros_of
from .._core.dtypes import promote_state
from .._core.memory import require_memory
from .._core.norms import largest
from .._core.results import RESULTS, SUCCESS, code_of, first_failure
from .._core.trees import cast, select
from .._core.types import PyTree, Scalar
from .._driver.integrator import integrate
from .._driver.problem import Outcome, Problem, with_void_rows
from .._linalg.dense import dense_solver, product
from .._linalg.pencil import DensePencil
from .._loop.while_loop import while_loop
from .._system.steady.derivative import Path, Settling, settled
from .._system.steady.relaxation import Finish, Relaxed, finish
from .._system.system import System, Traits
from .._terms.flat import Flat
from .._tracing.closure import closure_convert
from .._tracing.flow import count, frozen, repeat

# Each solve is so much tighter than the tolerances, since a slow mode multiplies its error.
TIGHTER = 30
# The rounding errors of a period's steps add up to about so many ulps.
_ROUNDING = 100
# What is not linear on the way to the root must be this share of the damping, or less.
_NONLINEAR = 0.1
_SQUARINGS = 32
# A state that is at rest is given up as unstable once a mode should have grown by so many e-foldings.
_UNEXCITED = 200
# A path that is differentiated goes on for so many e-foldings of the slowest mode.
_TAIL = 20


class _Search(NamedTuple):
    last: Outcome  # Of the last period, with the counts of all.
    y: Array
    periods: Scalar
    decay: Array  # The e-foldings of the slowest mode in a period.
    is_found: Scalar
    is_unstable: Scalar


def _decay(found: Finish, is_excited: Array) -> Array:
    """The e-foldings in a period of the slowest mode that is not conserved. They are negative if it grows."""
    relaxation = found.relaxation
    jacobian, scales = relaxation.matrix.jacobian, relaxation.scales
    decaying = -jax.vmap(relaxation.correction, 1, 1)(jacobian)
    monodromy = (decaying + product(jacobian, decaying)) * scales[None] / scales[:, None]

    def squared(k: Scalar, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        size = jnp.maximum(jnp.max(abs(carry[0])), float(jnp.finfo(scales.dtype).tiny))
        return product(carry[0] / size, carry[0] / size), carry[1] - jnp.log(size) * jnp.exp2(-cast(k, size.dtype))

    excited = jnp.where(is_excited[None] & is_excited[:, None], monodromy, 0)
    return count(_SQUARINGS, squared, (excited, jnp.zeros_like(scales[0])))[1]


class _Seeker:
    def __init__(self, problem: Problem, rtol: PyTree, atol: PyTree) -> None:
        self.problem = problem._replace(y0=promote_state(problem.y0, problem.t0.dtype), is_checked=False)
        self.flat = flat = Flat.of(self.problem.y0)
        self.y0, size = flat.ravel_tree(self.problem.y0), flat.size
        require_memory(16 * size**2 * flat.dtype.itemsize, f"The map of a period on {size:,} states", "Use fewer.")
        self.period = jax.jit(lambda function, y: function(y))
        self._solve = Partial(*closure_convert(self._solved, self.y0))
        traits = Traits(DensePencil(size, dense_solver(size)), None, True, "forward", "forward", True, True, flat.eps)
        function = Partial(*closure_convert(lambda _, t, y: self.mapped(y) - y, None, problem.t0, self.y0))
        rtol, atol = (flat.spread(per_component("rtol", x, self.problem.y0, flat.dtype)) for x in (rtol, atol))
        traits = dataclasses.replace(traits, eps=_ROUNDING * flat.eps if flat.eps < 1e-10 else flat.eps)
        self.system = System(function, None, None, rtol, atol, None, None, None, Partial(lambda: None), traits)

    def _solved(self, y: Array) -> Outcome:
        problem = self.problem._replace(y0=self.flat.unravel_tree(y), sensitivity=controlled)
        outcome = integrate(problem, None)
        return outcome._replace(ys=self.flat.ravel_tree(jax.tree.map(lambda x: x[0], outcome.ys)))

    def mapped(self, y: Array) -> Array:
        outcome = self.period(self._solve, y)
        return jnp.where(outcome.code == SUCCESS, outcome.ys, np.nan)

    def _can_go_on(self, search: _Search) -> Scalar:
        most = self.problem.max_steps
        return (search.last.code == SUCCESS) & (True if most is None else search.last.counts.steps < most)

    def _after_period(self, search: _Search) -> _Search:
        new = self.period(self._solve, search.y)
        counts = jax.tree.map(jnp.add, search.last.counts, new.counts)
        return search._replace(last=new._replace(counts=counts), y=new.ys, periods=search.periods + 1)

    def _looked(self, search: _Search) -> _Search:
        t, y = self.problem.t0, search.y
        tolerances = self.system.tolerances((t, y))

        def size(x: Array, at: Array) -> Array:
            return largest(x / jnp.maximum(tolerances, self.system.tolerances((t, at))))

        def is_root(relaxed: Relaxed) -> Scalar:
            return size(relaxed.rate, relaxed.y) <= 1

        found = finish(self.system, t, y, is_root)
        relaxed = found.relaxed
        decay = _decay(found, ((y != 0) & (y != self.y0)) | (relaxed.first != 0))
        way = size(relaxed.y - y, relaxed.y)
        is_linear = size(relaxed.defect, relaxed.y) <= 1 - _NONLINEAR * jnp.expm1(-decay) * way
        # The two differ where the end depends on the path, and also by as much as a slow mode multiplies the noise.
        is_same = size(relaxed.y - found.plain, relaxed.y) <= 1 + 1 / (TIGHTER * decay)
        is_found = is_root(relaxed) & (decay > self.system.traits.eps**0.5) & is_linear & is_same
        is_unstable = is_root(relaxed) & (way <= 1) & (-decay * cast(search.periods, decay.dtype) > _UNEXCITED)
        return search._replace(
            y=select(is_found, relaxed.y, y), decay=decay, is_found=is_found, is_unstable=is_unstable
        )

    def _advanced(self, search: _Search) -> _Search:
        due = 2 * search.periods + 2
        return self._looked(repeat(lambda x: (x.periods < due) & self._can_go_on(x), self._after_period, search))

    def search(self) -> _Search:
        blank, no = zeros_of(self._solve.func.out_avals), jnp.array(False)  # type: ignore[attr-defined]
        start = _Search(blank, self.y0, jnp.int32(0), jnp.zeros_like(self.y0[0]), no, no)
        return repeat(lambda x: self._can_go_on(x) & ~(x.is_found | x.is_unstable), self._advanced, start)

    def path(self, periods: Array) -> Path:
        """For the derivative. Unless it is wanted, it has no length."""

        def final(is_wanted: Scalar) -> Array:
            def goes_on(carry: tuple[Array, Array]) -> Scalar:
                return is_wanted & (carry[0] < periods)

            start = jnp.zeros_like(periods), self.y0
            return while_loop(goes_on, lambda x: (x[0] + 1, self.mapped(x[1])), start, max_steps=None)[1]

        field = closure_convert(lambda t, y: self.mapped(y) - y, self.problem.t0, self.y0)
        return Path(Partial(*closure_convert(final, jnp.array(False))), Partial(*field), False, True)


def periodic_outcome(problem: Problem, rtol: PyTree, atol: PyTree) -> Outcome:
    """The `problem` is that of one period, with tolerances that are `TIGHTER` than these."""
    seeker = _Seeker(problem, rtol, atol)
    search = frozen(seeker.search)
    code = jnp.where(search.last.code == code_of(RESULTS.max_steps_reached), SUCCESS, search.last.code)
    code = first_failure(code, search.is_unstable, RESULTS.unstable_steady_state)
    code = first_failure(code, ~search.is_found, RESULTS.no_steady_state)
    path = seeker.path(cast(search.periods, search.decay.dtype) + jnp.where(search.is_found, _TAIL / search.decay, 0))
    y = settled(search.y, Settling(seeker.system, problem.t0, seeker.y0, code == SUCCESS, path))
    ys = jax.tree.map(lambda x: x[None], seeker.flat.unravel_tree(y))
    reached = search.last.t_reached + cast(search.periods - 1, problem.t0.dtype) * (problem.t1 - problem.t0)
    stats = {"num_periods": search.periods}
    outcome = search.last._replace(
        ts=problem.t0[None], ys=ys, code=code, t_reached=reached, looks_stiff=False, stats=stats
    )
    return outcome if problem.is_checked else with_void_rows(outcome, code != SUCCESS, (problem, seeker.system))
