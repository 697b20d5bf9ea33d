"""Keeping a stiff method's steps short enough for a mode that grows.

A long implicit step damps every fast mode, also one that should grow, and the error estimate sees nothing while that
mode is small. So the Jacobian is searched for one from time to time.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._control.controller import Error
from .._core.flow import repeat, when
from .._core.power import single_power
from .._core.random import scattered
from .._core.times import Times
from .._core.trees import cast, select, stop_gradient
from .._core.types import Packed, PyTree, Scalar
from .._linalg.pencil import Effort
from .._linalg.spectrum import KRYLOV_SIZE, Mode, least_stable_mode, rules_out_growth
from .._solvers.method import Interval, Trial
from .._terms.dynamics import StiffDynamics

# A search is due after this share of the solve, which no step may exceed by much.
_SHARE, _LONGEST_SHARE = 1 / 9, 1 / 7
# It is also due after so many attempts: as a rule, and while a mode is growing.
_QUIET, _ALERT = 512, 64
# And when the steps have grown so much since the shortest, unless they are still below this share of the solve.
_LENGTHENING, _LEAST_SHARE = 16, 1 / 100
_RESOLVED = 0.7  # The largest h|λ| at which every stiff method follows growth.
_SLOWEST_GROWTH = 1e-4  # In each radian. Less than that is taken for rounding.
# A mode that has not shown after so many e-foldings is not in the solution, as when a symmetry keeps it out.
_UNEXCITED = 80
# The most values of τ to scan, and how many if nothing bounds the spectrum.
_MOST_SHIFTS, _BLIND_SHIFTS = 8, 4
_MOST_REFINEMENTS = 2
_EFFORT = Effort(1e-6, 10)


class Watch(NamedTuple):
    searched: Array  # The end of the last accepted step that was searched.
    countdown: Scalar  # Attempts until the next search.
    shortest: Array  # Of the steps since then.
    modulus: Array  # |λ| of the mode that grows, or 0.
    rate: Array  # Its real part.
    grown: Array  # The e-foldings that it has had.


class _Search(NamedTuple):
    scale: Array  # The τ of the next part of the spectrum to scan.
    tau: Array  # That, or one that suits a suspect mode.
    start: Array
    refinements: Scalar
    modulus: Array  # Of the fastest growing mode so far, as in `Watch`.
    rate: Array


class NoWatch:
    def init(self) -> Watch | None:
        return None

    def widen(self, error: Error, step: Interval, y0: Packed, trial: Trial, watch: Any) -> tuple[Error, Any]:
        """The larger of `error` and that of missing growth, and the watch after an attempt, whatever its verdict."""
        return error, None


class GrowthWatch(NoWatch):
    def __init__(self, dynamics: StiffDynamics, times: Times) -> None:
        self._flat, self._system, self._times = dynamics.flat, dynamics.system.for_derivatives(), stop_gradient(times)
        # A whole Krylov space resolves eigenvalues far from 1 / τ too.
        self._spacing = 1e4 if self._flat.size <= KRYLOV_SIZE and self._flat.eps < 1e-10 else 1e2

    def init(self) -> Watch:
        t0, zero = self._times.t0, jnp.zeros_like(self._times.t0)
        return Watch(t0, jnp.int32(_QUIET), zero, zero, zero, zero)

    def widen(self, error: Error, step: Interval, y0: Packed, trial: Trial, watch: Watch) -> tuple[Error, Watch]:
        (t0, t1, *_), h = self._times, step.length
        span = jnp.where(t1 < np.inf, t1 - t0, (step.t1 - t0) * (0.5 / _SHARE))
        is_watched = jnp.logical_not(trial.is_explicit) & (error.size < 1) & (h > 0)
        is_due = (step.t1 - watch.searched > _SHARE * span) | (watch.countdown <= 0)
        is_due |= h > jnp.maximum(_LENGTHENING * watch.shortest, _LEAST_SHARE * span)

        def limited(carry: tuple[Array, Watch]) -> tuple[Array, Watch]:
            is_wanted = is_due & (h < _LONGEST_SHARE * span)
            watch = when(is_wanted, lambda old: self._searched(step, y0, trial.y1, span, old), carry[1])
            modulus = jnp.where(watch.grown < _UNEXCITED, watch.modulus, 0)
            excess = h * jnp.maximum(modulus / _RESOLVED, 1 / (_LONGEST_SHARE * span))
            grown = watch.grown + jnp.where(excess < 1, h * watch.rate, 0)
            return single_power(excess, cast(trial.hint.order, h.dtype)), watch._replace(grown=grown)

        may_limit = is_due | (watch.modulus > 0) | (h > _LEAST_SHARE * span)
        size, watch = when(is_watched & may_limit, limited, (jnp.zeros_like(error.size), watch))
        shortest = jnp.where(h > 0, jnp.minimum(watch.shortest, h), watch.shortest)
        watch = watch._replace(countdown=watch.countdown - cast(is_watched, np.int32), shortest=shortest)
        return Error(jnp.maximum(error.size, size), (size > error.size) | error.is_foreign), watch

    def _searched(self, step: Interval, y0: Packed, y1: Packed, span: Array, old: Watch) -> Watch:
        """At the end of the step, so that one which leaps into an instability is rejected."""
        before, y = self._flat.ravel(y0), self._flat.ravel(y1)
        is_excited = (y != before) | ((y != 0) & (old.modulus > 0))
        h, least_rate = cast(step.length, y.dtype), cast(1 / span, y.dtype)
        modulus, rate = (cast(x, span.dtype) for x in self._growing(step.t1, y, is_excited, h, least_rate))
        countdown = jnp.where(modulus > 0, np.int32(_ALERT), np.int32(_QUIET))
        return Watch(step.t1, countdown, step.length, modulus, rate, jnp.where(modulus > 0, old.grown, 0))

    def _growing(self, t: Array, y: Array, is_excited: Array, h: Array, least_rate: Array) -> tuple[Array, Array]:
        """|λ| and Re λ of the fastest mode that grows, among those that a step `h` barely resolves or misses."""
        system, reach = self._system.frozen(), self._spacing**0.5
        jacobian, scales = system.jacobian(t, y), system.tolerances((t, y))
        start = jnp.where(is_excited, scattered(y, 0.4), 0)
        first = h / (0.5 * _RESOLVED * reach)

        def scan(search: _Search) -> _Search:
            factors = system.factor(jacobian, search.tau)

            def operator(v: Array) -> Array:
                return system.solve(factors, system.mass_times(scales * v), _EFFORT) / scales

            return self._judged(search, least_stable_mode(operator, search.start), start, least_rate)

        def goes_on(search: _Search) -> Scalar:
            return self._may_grow(jacobian, scales, first, search.scale)

        zero = jnp.zeros_like(h)
        end = repeat(goes_on, scan, _Search(first, first, start, jnp.int32(0), zero, zero))
        return end.modulus, end.rate

    def _judged(self, search: _Search, mode: Mode, start: Array, least_rate: Array) -> _Search:
        """A mode that may grow is looked at again, from its own vector and with its own τ."""
        modulus = mode.modulus / search.tau
        matters = (mode.modulus < 10 * self._spacing**0.5) & (modulus > jnp.maximum(search.modulus, least_rate))
        is_sure = mode.doubt < jnp.minimum(0.1 * abs(mode.growth), 1e-3)
        grows = matters & is_sure & (mode.growth > jnp.maximum(_SLOWEST_GROWTH, least_rate / modulus))
        is_suspect = (
            matters & ~is_sure & (mode.doubt > _SLOWEST_GROWTH) & (mode.growth > -jnp.minimum(3 * mode.doubt, 0.5))
        )
        found = select(grows, (modulus, modulus * mode.growth), (search.modulus, search.rate))
        again = _Search(search.scale, 0.5 / modulus, mode.vector, search.refinements + 1, *found)
        onward = _Search(search.scale / self._spacing, search.scale / self._spacing, start, jnp.int32(0), *found)
        return select(is_suspect & (search.refinements < _MOST_REFINEMENTS), again, onward)

    def _may_grow(self, jacobian: PyTree, scales: Array, first: Array, tau: Array) -> Scalar:
        """Whether a mode may grow whose |λ| is in the range of this τ, or beyond."""
        system, least = self._system, 1 / (self._spacing**0.5 * tau)
        diagonal = system.traits.pencil.diagonal(jacobian)
        if diagonal is None or system.mass is not None:
            return tau > first / self._spacing ** (_BLIND_SHIFTS - 0.5)
        times = functools.partial(system.times, abs(jacobian))
        return (tau > first / self._spacing**_MOST_SHIFTS) & ~rules_out_growth(diagonal, times, scales, least)
