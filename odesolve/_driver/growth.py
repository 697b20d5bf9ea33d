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
from .._control.norm import Measured, Norm, Taken
from .._core.power import single_power
from .._core.random import scattered
from .._core.times import Times
from .._core.trees import cast, select, stop_gradient
from .._core.types import Packed, Scalar
from .._linalg.growing import Growing, fastest_growing
from .._solvers.method import Interval
from .._system.modes import spectrum_of
from .._system.system import absolute_tolerance
from .._terms.dynamics import StiffDynamics
from .._tracing.flow import when

# A search is due after this share of the solve, which no step may exceed by much.
_SHARE, _LONGEST_SHARE = 1 / 9, 1 / 7
# It is also due after so many attempts: as a rule, and while a mode is growing.
_QUIET, _ALERT = 512, 64
# And when the steps have grown so much since the shortest, unless they are still below this share of the solve.
_LENGTHENING, _LEAST_SHARE = 16, 1 / 100
# The largest h|λ| at which every stiff method follows growth, if that is at least so much in each radian.
_RESOLVED, _BRISK = 0.7, 0.4
# A mode that has not shown after so many e-foldings is not in the solution, as when a symmetry keeps it out.
_UNEXCITED = 80
_SLOWEST = 0.3  # The least h|λ| that is searched for.
_SEED = 1e-3  # In absolute tolerances.


class Watch(NamedTuple):
    searched: Array  # The end of the last step that was searched.
    countdown: Scalar  # Attempts until the next search.
    shortest: Array  # Of the steps since then.
    mode: Growing
    is_confirmed: Scalar  # Whether the last search found it. It is dropped when two in a row do not.
    grown: Array  # The e-foldings that it has had.
    seeds: Scalar  # Whether the next accepted step is to be followed by a seed.


class GrowthWatch(Norm):
    name = "growth"

    def __init__(self, dynamics: StiffDynamics, times: Times) -> None:
        self._flat, self._times = dynamics.flat, stop_gradient(times)
        self._system = dynamics.system.for_derivatives()
        self._y0 = stop_gradient(self._flat.ravel(dynamics.equation.y0))
        self._seed = _SEED * absolute_tolerance(self._system.rtol, self._system.atol, self._y0)

    def init(self, y0: Packed) -> Watch:
        t0, zero = self._times.t0, jnp.zeros_like(self._times.t0)
        return Watch(t0, jnp.int32(_QUIET), zero, Growing(zero, zero), np.False_, zero, np.False_)

    def measure(self, state: Watch, taken: Taken, error: Error) -> Measured:
        watch, step, trial = state, taken.step, taken.trial
        (t0, t1, *_), h = self._times, step.length
        # An endless solve is taken to last some times as long as it has, and to have room for its first step.
        span = jnp.where(t1 < np.inf, t1 - t0, (step.t1 - t0) * (jnp.where(step.t0 > t0, 0.5, 2) / _SHARE))
        is_watched = jnp.logical_not(trial.is_explicit) & (error.size < 1) & (h > 0)
        is_due = (
            (step.t1 - watch.searched > _SHARE * span) | ((t1 == np.inf) & (step.t0 == t0)) | (watch.countdown <= 0)
        )
        is_due |= h > jnp.maximum(_LENGTHENING * watch.shortest, _LEAST_SHARE * span)

        def limited(carry: tuple[Array, Watch]) -> tuple[Array, Watch]:
            search = functools.partial(self._searched, step, trial.y1, span)
            watch = when(is_due & (h < _LONGEST_SHARE * span), search, carry[1])
            size = _error(watch, h, span, cast(trial.hint.order, h.dtype))
            return size, watch._replace(grown=watch.grown + jnp.where(size < 1, h * watch.mode.rate, 0))

        may_limit = is_due | (watch.mode.modulus > 0) | (h > _LEAST_SHARE * span)
        size, watch = when(is_watched & may_limit, limited, (jnp.zeros_like(error.size), watch))
        shortest = jnp.where(h > 0, jnp.minimum(watch.shortest, h), watch.shortest)
        watch = watch._replace(countdown=watch.countdown - cast(is_watched, np.int32), shortest=shortest)
        return Measured(error.raised_to(size), watch, watch.seeds)

    def after(self, measured: Watch, taken: Taken, end: Any, accepted: Scalar) -> Watch:
        return measured._replace(seeds=measured.seeds & ~accepted)

    def nudged(self, y: Packed, nudge: Scalar) -> Packed:
        """Steps that spanned an oscillation have damped it far more than the equation does, even to nothing.

        So when it begins to grow it gets a new start, far within the tolerance and with no change of sign.
        """
        values = self._flat.ravel(y)
        fixed = stop_gradient(values)
        seed = jnp.sign(fixed) * abs(scattered(fixed, 0.8)) * jnp.maximum(self._seed, 8 * self._flat.eps * abs(fixed))
        return list(self._flat.unravel(jnp.where(nudge & self._is_excited(fixed), values + seed, values)))

    def _is_excited(self, y: Array) -> Array:
        """A species that is absent stays so, as does a component that has never moved."""
        return (y != 0) & (y != self._y0)

    def _searched(self, step: Interval, y1: Packed, span: Array, old: Watch) -> Watch:
        """At the end of the step, so that one which leaps into an instability is rejected."""
        y, h = self._flat.ravel(y1), step.length
        system = self._system.frozen()
        jacobian, scales = system.jacobian(step.t1, y), system.tolerances((step.t1, y))
        rates = cast(1 / h, y.dtype), cast(1 / span, y.dtype)
        spectrum = spectrum_of(system, jacobian, scales, self._is_excited(y), *rates)
        least = jnp.where(old.mode.modulus > 0, jnp.minimum(0.5 * old.mode.modulus, _SLOWEST / h), _SLOWEST / h)
        found = Growing(*(cast(x, h.dtype) for x in fastest_growing(spectrum, cast(least, y.dtype))))
        is_found, is_new = found.modulus > 0.5 * old.mode.modulus, found.modulus > 2 * old.mode.modulus
        mode = select(~is_found & old.is_confirmed, old.mode, found)
        seeds = old.seeds | (is_new & (h * mode.modulus > 2) & (mode.rate < 0.9 * mode.modulus))
        countdown = jnp.where(mode.modulus > 0, np.int32(_ALERT), np.int32(_QUIET))
        return Watch(step.t1, countdown, h, mode, is_found, jnp.where(is_new, 0, old.grown), seeds)


def _error(watch: Watch, h: Array, span: Array, order: Array) -> Array:
    """A method of this `order` damps by about (h|λ|) to that power, which must be less than the mode grows."""
    (modulus, rate), of_length = watch.mode, single_power(h / (_LONGEST_SHARE * span), order)
    weakness = jnp.maximum(_BRISK * modulus / rate, 1)
    of_mode = single_power(h * modulus / _RESOLVED, order) * single_power(weakness, order / (order - 1))
    return jnp.maximum(of_length, jnp.where((modulus > 0) & (watch.grown < _UNEXCITED), of_mode, 0))
