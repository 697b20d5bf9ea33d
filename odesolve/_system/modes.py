"""The modes of M y′ = J y, as the search for one that grows takes them."""

import functools

import jax.numpy as jnp
from jax import Array

from .._core.random import scattered
from .._core.types import PyTree, Scalar
from .._linalg.growing import Spectrum
from .._linalg.krylov import Linear
from .._linalg.pencil import Effort
from .._linalg.spectrum import rules_out_growth
from .system import System

# The search ends at so many times the rate in question, or at the second if no bound tells where the spectrum ends.
_FASTEST, _FASTEST_BLIND = 1e16, 1e7
_EFFORT = Effort(1e-6, 10)


def spectrum_of(
    system: System, jacobian: PyTree, scales: Array, is_excited: Array, rate: Array, least_rate: Array
) -> Spectrum:
    """In units of the `scales`, and of the modes in the flagged components."""

    def operator(tau: Array) -> Linear:
        factors = system.factor(jacobian, tau)
        return lambda v: jnp.where(has_rate, system.solve(factors, system.mass_times(scales * v), _EFFORT) / scales, 0)

    # The algebraic components add no mode, and a multiplier's would swamp the others.
    has_rate = system.mass is None or system.mass.ndim == 2 or system.mass != 0
    start = jnp.where(is_excited & has_rate, scattered(scales, 0.4), 0)
    return Spectrum(operator, functools.partial(_may_grow, system, jacobian, scales, rate), start, least_rate)


def _may_grow(system: System, jacobian: PyTree, scales: Array, rate: Array, least: Array) -> Scalar:
    diagonal = system.traits.pencil.diagonal(jacobian)
    if diagonal is None or system.mass is not None:
        return least / rate < _FASTEST_BLIND
    magnitudes = functools.partial(system.times, abs(jacobian))
    return (least / rate < _FASTEST) & ~rules_out_growth(diagonal, magnitudes, scales, least)
