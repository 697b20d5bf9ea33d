"""Newton's method for f(y) = 0 that keeps whatever the equation conserves, without being told what that is.

An implicit Euler step of length h multiplies each mode by r = 1 / (1 − hλ). If h is far beyond every time scale, r is 0
for a mode that decays and 1 for one that is conserved. The step is then Newton's in the first kind, and two filters
1 − r take out what rounding has put into the second.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._core.avals import zeros_of
from ..._core.norms import largest
from ..._core.random import scattered
from ..._core.trees import select
from ..._core.types import PyTree, Scalar
from ..._tracing.closure import closure_convert
from ..._tracing.flow import fold, repeat
from ..roots import Matrix
from ..system import System

_MOST_SHORTENINGS, _MOST_ITERATIONS = 12, 16
# A derivative takes so many. Each gives it one more order, or more digits of a slow mode.
CORRECTIONS = 4
# The iteration goes on while each correction is at most this share of the last.
_CONTRACTION = 0.25


class Relaxation(NamedTuple):
    """M − hJ at a state, with its factors. None of it has a derivative."""

    matrix: Matrix
    factors: PyTree
    scales: Array  # Of the components.

    def of_system(self, system: Any) -> "Relaxation":
        """With `None`, only its own arrays, which is all that a loop need carry."""
        return self._replace(matrix=self.matrix._replace(system=system))

    def _solved(self, b: Array) -> Array:
        system, jacobian, h = self.matrix
        return system.solve_differentiably(jacobian, h, self.factors, b)

    def kept(self, v: Array) -> Array:
        """What a step leaves of a change in the state."""
        return self._solved(self.matrix.system.mass_times(v))

    def conserved(self, f: Array) -> Array:
        """The part of a rate that lies in the modes which are conserved."""
        return fold(lambda v, _: self.kept(v), self._solved(f), np.arange(3))

    def with_totals(self, b: Array) -> Array:
        """A v such that M v has the conserved totals of `b`. Rounding scales them in each solve, so it is refined."""
        mass_times = self.matrix.system.mass_times
        return fold(lambda v, _: v + self._solved(b - mass_times(v)), jnp.zeros_like(b), np.arange(3))

    def correction(self, f: Array) -> Array:
        return fold(lambda v, _: v - self.kept(v), self._solved(self.matrix.tau * f), np.arange(2))

    def terms(self, sizes: Array) -> Array:
        """About the largest term in each row of J, times a change of these `sizes`."""
        system, jacobian, _ = self.matrix
        return jnp.maximum(*(abs(system.times(jacobian, v)) for v in (sizes, sizes * scattered(sizes, 0.3))))

    def size(self, v: Array) -> Array:
        return largest(v / self.scales)


def relaxation_at(system: System, t: Array, y: Array) -> Relaxation:
    """Its step is as long as rounding allows. That is endless unless something is conserved."""
    sizes = jnp.maximum(abs(y), jnp.minimum(system.scales((t, y)), 1))
    scales, eps = jnp.maximum(sizes, 1e-3 * jnp.max(sizes)), system.traits.eps
    blank = Relaxation(Matrix(system, system.jacobian(t, y), jnp.ones((), y.dtype)), None, scales)
    terms, allowed = blank.terms(scales), eps**0.25
    fastest = jnp.where((fastest := blank.size(terms)) > 0, fastest, 1)

    def with_step(h: Array, factors: PyTree = None) -> Relaxation:
        matrix = blank.matrix._replace(tau=h)
        return blank._replace(matrix=matrix, factors=matrix.factors() if factors is None else factors)

    def attempt(carry: tuple[Scalar, Array, PyTree, Scalar]) -> tuple[Scalar, Array, PyTree, Scalar]:
        done, h, _, _ = carry
        own = with_step(h)
        noises = (system.solve(own.factors, (eps * h) * x) for x in (terms, terms * scattered(y, 0.8)))
        is_sound = (drift := jnp.maximum(*map(own.size, noises))) <= allowed
        shorter = jnp.minimum(h * jnp.where(drift < 0.1, 0.3 * allowed / drift, allowed), 0.3 * allowed / eps / fastest)
        return done + 1, jnp.where(is_sound | (done == _MOST_SHORTENINGS), h, shorter), own.factors, is_sound

    longest = 1 / (eps**2 * fastest)
    like = closure_convert(lambda: with_step(longest).factors)[0].out_avals
    start = jnp.int32(0), longest, zeros_of(like), jnp.array(False)
    _, h, factors, _ = repeat(lambda carry: ~carry[3] & (carry[0] <= _MOST_SHORTENINGS), attempt, start)
    return with_step(h, factors)


class Relaxed(NamedTuple):
    y: Array
    rate: Array  # f there.
    count: Scalar  # Of the corrections that were made.
    first: Array  # The first correction.
    defect: Array  # f after that one.
    last: Array  # The size of the last correction, in tolerances.
    goes_on: Scalar


def relaxed(relaxation: Relaxation, t: Array, y: Array) -> Relaxed:
    """It corrects `y` for as long as that converges quickly, and so down to rounding if it can."""
    system = relaxation.matrix.system
    weights, floor = 1 / system.tolerances((t, y)), system.traits.eps**1.5 / jnp.min(system.rtol)

    def iterate(old: Relaxed) -> Relaxed:
        change = relaxation.correction(old.rate)
        size, is_first = largest(change * weights), old.count == 0
        rate = system(t, old.y + change)
        first, defect = select(is_first, (change, rate), (old.first, old.defect))
        new = Relaxed(
            old.y + change, rate, old.count + 1, first, defect, size, (size > floor) & (old.count < _MOST_ITERATIONS)
        )
        return select(size < _CONTRACTION * old.last, new, old._replace(first=first, goes_on=jnp.array(False)))

    rate = system(t, y)
    start = Relaxed(y, rate, jnp.int32(0), rate, rate, jnp.full((), np.inf, y.dtype), jnp.array(True))
    return repeat(lambda state: state.goes_on, iterate, start)


class Finish(NamedTuple):
    """From a state to the steady state that it is near."""

    relaxation: Relaxation  # At the steady state.
    relaxed: Relaxed
    plain: Array  # Where the iteration led with the Jacobian of the state itself.


def finish(system: System, t: Array, y: Array, is_near: Callable[[Relaxed], Scalar]) -> Finish:
    """Only the Jacobian at the steady state shows all that is conserved. So if `y` `is_near`, that is used too."""

    def attempt(done: Scalar, last: Array, plain: Array) -> tuple[Scalar, Finish]:
        relaxation = relaxation_at(system, t, jnp.where(done == 0, y, last))
        new = relaxed(relaxation, t, y)
        found = Finish(relaxation.of_system(None), new, jnp.where(done == 0, new.y, plain))
        return jnp.where(is_near(new), done + 1, np.int32(2)), found

    once, constants = closure_convert(attempt, jnp.int32(0), y, y)
    start = jnp.int32(0), zeros_of(once.out_avals[1])
    _, end = repeat(lambda x: x[0] < 2, lambda x: once(constants, x[0], x[1].relaxed.y, x[1].plain), start)
    return end._replace(relaxation=end.relaxation.of_system(system))
