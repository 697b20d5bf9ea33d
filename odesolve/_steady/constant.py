"""Integrating until Newton's method can finish, and the state that it finds is the one that the solution settles to."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._adjoints.sensitivity import controlled
from .._core.norms import largest
from .._core.random import scattered
from .._core.results import RESULTS, SUCCESS, first_failure
from .._core.times import beside
from .._core.trees import cast, select
from .._core.types import Scalar
from .._driver.integrator import Integrator, Pause, State
from .._driver.problem import Outcome, Problem, with_void_rows
from .._driver.systems import system_of
from .._linalg.growing import fastest_growing
from .._system.modes import spectrum_of
from .._system.steady.derivative import Settling, settled
from .._system.steady.relaxation import Finish, Relaxation, Relaxed, finish
from .._tracing.flow import count, frozen, repeat, when
from .future import next_change

# Unless it is within the tolerance, the state must be so many times nearer than it began. One that circles is not.
_APPROACH = 100
_ROUNDING = 1e3  # The ulps of a row's terms that a steady state may leave in it.
# A state is at rest if it has stayed within the tolerance while the time grew by this factor.
_RESTING = 4
# One at rest is given up as unstable once a mode should have grown by so many e-foldings.
_UNEXCITED = 200
# A path that is differentiated goes on for so many of the slowest time scale.
_TAIL = 20


class _Search(NamedTuple):
    state: State
    due: Array  # The time of the next look.
    peaks: Array  # The largest size of each component at a look.
    rest: tuple[Array, Array]  # Since when the state has been within the tolerance of which one.
    y: Array  # The steady state, or else the last one.
    slowest: Array  # The longest time scale there.
    is_found: Scalar
    is_unstable: Scalar


def _slowest_time(relaxation: Relaxation) -> Array:
    """Of the modes that decay, by inverse iteration."""

    def iterate(_: Scalar, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        image = relaxation.correction(relaxation.matrix.system.mass_times(carry[0]))
        size = relaxation.size(image)
        return image / jnp.where(size > 0, size, 1), size

    scales = relaxation.scales
    return count(3, iterate, (scales * scattered(scales, 0.5), jnp.zeros_like(scales[0])))[1]


class _Seeker:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.integrator = problem, Integrator(problem)
        self.dynamics, self.t0 = self.integrator.driver.method.dynamics, problem.t0
        self.flat, system = system_of(self.dynamics, self.integrator.accuracy)
        self.system, self.y0 = system.for_derivatives(), self.flat.ravel(self.integrator.y0)
        ts = problem.impulses and problem.impulses.ts
        self.last_impulse = -np.inf if ts is None else jnp.max(cast(ts, self.t0.dtype), initial=-np.inf)

    def state(self, y: Array) -> Array:
        return self.integrator.observed(self.flat.unravel(y))

    def _counted(self, x: Array) -> Array:
        return x if self.dynamics.counted is None else jnp.where(self.dynamics.counted, x, 0)

    def _is_near(self, t: Array, y: Array, peaks: Array, relaxed: Relaxed) -> Scalar:
        """Within the root of the tolerance. What the linearised equations leave out of the rest is then within it."""
        tolerances = self.system.tolerances((t, y))
        change, way = (self._counted(abs(relaxed.y - x)) for x in (y, self.y0))
        reach = jnp.sqrt(self.system.rtol) * jnp.maximum(peaks, abs(relaxed.y)) + tolerances
        has_approached = largest(change / tolerances) <= jnp.maximum(largest(way / tolerances) / _APPROACH, 1)
        return jnp.all(change <= reach) & has_approached

    def _is_root(self, t: Array, y: Array, found: Finish, is_resting: Scalar) -> Scalar:
        """Newton's method is slow at a multiple root, where only a solution that is at rest will do."""
        relaxation, relaxed, tolerances = found.relaxation, found.relaxed, self.system.tolerances((t, y))
        rounding = _ROUNDING * self.system.traits.eps * relaxation.terms(jnp.maximum(abs(y), abs(relaxed.y)))
        is_resting &= ~jnp.any(self._counted(abs(relaxed.first)) > tolerances)
        return jnp.all(
            abs(relaxed.rate) <= jnp.maximum(rounding, jnp.where(is_resting, relaxation.terms(tolerances), 0))
        )

    def _growth(self, t: Array, y: Array, relaxation: Relaxation, slowest: Array) -> Array:
        """The rate of a mode that grows, or 0. A species that is absent stays so, as does a state that is steady."""
        is_excited = ((y != 0) & (y != self.y0)) | (self.system(t, y) != 0)
        least = 0.03 / jnp.where(slowest > 0, slowest, np.inf)
        rate = jnp.maximum(1e5 * least, 1e-5 * relaxation.size(relaxation.terms(relaxation.scales)))
        scales = self.system.tolerances((t, y))
        spectrum = spectrum_of(self.system, relaxation.matrix.jacobian, scales, is_excited, rate, 1e-3 * least)
        wanted = (least > 0) & jnp.any(is_excited)
        return when(wanted, lambda _: fastest_growing(spectrum, least).rate, jnp.zeros_like(least))

    def _judged(self, search: _Search, found: Finish, t: Array, y: Array) -> _Search:
        """At a root near the state."""
        slowest = _slowest_time(found.relaxation)
        growth = self._growth(t, y, found.relaxation, slowest)
        is_unstable = cast(growth, t.dtype) * (t - search.rest[0]) > _UNEXCITED
        search = search._replace(slowest=cast(slowest, t.dtype), is_found=growth == 0, is_unstable=is_unstable)
        if not self.system.traits.autonomous:
            scale = jnp.where(search.slowest > 0, search.slowest, 1)
            tolerances = self.state(found.relaxed.y + self.system.tolerances((t, y))), self.state(found.relaxed.y)
            change = when(search.is_found, lambda _: next_change(self.problem, t, scale, *tolerances), t + np.inf)
            due = jnp.where(change < np.inf, jnp.maximum(search.due, change), search.due)
            search = search._replace(is_found=search.is_found & (change == np.inf), due=due)
        return search._replace(y=jnp.where(search.is_found, found.relaxed.y, y))

    def _looked(self, search: _Search) -> _Search:
        t, y = search.state.point.t, self.flat.ravel(search.state.point.y)
        peaks, tolerances = jnp.maximum(search.peaks, abs(y)), self.system.tolerances((t, y))
        rest = select(jnp.all(self._counted(abs(y - search.rest[1])) <= tolerances), search.rest, (t, y))
        is_resting = t - self.t0 > _RESTING * (rest[0] - self.t0)
        found = finish(self.system, t, y, lambda relaxed: self._is_near(t, y, peaks, relaxed))
        # There is no need to look again before the present rate could have covered the way.
        relaxation, rate = found.relaxation, self.flat.ravel(self.dynamics.rate(t, search.state.point.y))
        way = jnp.minimum(relaxation.size(self._counted(found.relaxed.first)), 1) / relaxation.size(rate)
        due = t + jnp.maximum(t - self.t0, cast(jnp.where(way < np.inf, way, 0), t.dtype))
        search = search._replace(due=due, peaks=peaks, rest=rest, y=y)
        is_candidate = self._is_near(t, y, peaks, found.relaxed) & self._is_root(t, y, found, is_resting)
        state, search = search.state, search._replace(state=None)  # type: ignore[arg-type]
        search = when(is_candidate & (t > self.last_impulse), lambda x: self._judged(x, found, t, y), search)
        return search._replace(state=state)

    def _goes_on(self, search: _Search) -> Scalar:
        point, carry, _ = search.state
        is_endless = point.t > float(jnp.finfo(point.t.dtype).max) ** 0.5
        return self.integrator.is_running(point, carry) & ~(search.is_found | search.is_unstable | is_endless)

    def _advanced(self, search: _Search) -> _Search:
        """The first stretch is empty, as the start may be steady."""
        attempts = search.state.carry.counts.attempts
        most = jnp.where(search.due == -np.inf, attempts, np.iinfo(attempts.dtype).max)
        until = jnp.maximum(search.due, beside(search.state.point.t, 1))
        state = self.integrator.advance(search.state, Pause(most, 0, until))
        return self._looked(search._replace(state=state._replace(rows=None)))

    def search(self) -> _Search:
        no, zero = jnp.array(False), jnp.zeros_like(self.t0)
        start = _Search(self.integrator.init(), zero - np.inf, abs(self.y0), (self.t0, self.y0), self.y0, zero, no, no)
        return repeat(self._goes_on, self._advanced, start)


def steady_outcome(problem: Problem) -> Outcome:
    seeker = _Seeker(problem)
    search = frozen(seeker.search)
    point, carry, _ = search.state
    code = first_failure(carry.code, search.is_unstable, RESULTS.unstable_steady_state)
    code = first_failure(code, ~search.is_found, RESULTS.no_steady_state)
    path = seeker.integrator.path(point.t + _TAIL * search.slowest, controlled)
    y = settled(search.y, Settling(seeker.system, point.t, seeker.y0, code == SUCCESS, path))
    ys = jax.tree.map(lambda x: x[None], seeker.state(y))
    faults = seeker.integrator.faulty_equations(point, code)
    outcome = Outcome(
        point.t[None], ys, None, carry.counts, code, problem.resume, point.t, False, (None,) * 4, {}, None, faults
    )
    inputs = problem, seeker.dynamics.equation.constants
    return outcome if problem.is_checked else with_void_rows(outcome, code != SUCCESS, inputs)
