"""The size of the stand-in tangent's local error, as if its equation were part of the state. 1 is the tolerance."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.norms import largest, rms_norm
from .._core.times import eps
from .._core.trees import cast, scale
from .._core.types import Packed, PyTree, Scalar

# The tangent may have so many times the tolerance: if it is as smooth as the solution, and otherwise.
_SMOOTH_SLACK, _ROUGH_SLACK = 20, 3
# Neither lets its relative error in a step exceed these. An unresolved step can have so small an estimate by chance.
_SMOOTH_CEILING, _ROUGH_CEILING = 1e-2, 1e-4
# What lasts less than this share of the solve is a transient.
_BRIEF = 1 / 30
# Rounding leaves about so many ulps of the tangent's largest component in all the others.
_NOISE = 100
# Where shorter steps cannot be had, the error is held only to so many tolerances of the largest component.
_LENIENCE = 100


class Limits(NamedTuple):
    """What the controller was given."""

    t0: Array
    t1: Array
    rtol: PyTree  # A number, or a packed state.
    atol: PyTree
    dtmin: Array
    forces_dtmin: Scalar

    def for_each(self, arrays: Packed) -> tuple[list[Array], ...]:
        """`rtol` and `atol` for those of the state, and the tightest for any integrals after them."""
        given = [x if isinstance(x, list) else [] for x in (self.rtol, self.atol)]
        return tuple([*x, *[least] * (len(arrays) - len(x))] for x, least in zip(given, self.tightest, strict=True))

    @property
    def tightest(self) -> list[Array]:
        minima = ([cast(jnp.min(x), self.t0.dtype) for x in jax.tree.leaves(x)] for x in (self.rtol, self.atol))
        return [functools.reduce(jnp.minimum, x) for x in minima]

    def faded(self, duration: Array, t: Array) -> Array:
        """From 1 for a `duration` that is brief, down to 0 for a long one. An endless solve has lasted until `t`."""
        brief = _BRIEF * (jnp.where(self.t1 < np.inf, self.t1, t) - self.t0) + tiny(t)
        return brief / (brief + duration)


class Sizes(NamedTuple):
    """Of the tangent."""

    peaks: Packed  # Of each component. They fade, so steps follow no zero crossing, nor the far tail of a transient.
    reach: Array  # Of the largest component so far.

    def after(self, tangent: Packed, error: Packed, kept: Array) -> "Sizes":
        """An attempt that is too long still shows the reach of a tangent that starts from zero, unless it blew up."""
        peaks = [jnp.maximum(scale(kept, peak), abs(x)) for peak, x in zip(self.peaks, tangent, strict=True)]
        size = cast(largest(peaks), self.reach.dtype)
        is_credible = (cast(largest(error), size.dtype) < 0.5 * size) & (size < np.inf)
        return Sizes(peaks, jnp.where(is_credible, jnp.maximum(self.reach, size), self.reach))


def tiny(x: Array) -> float:
    return float(jnp.finfo(x.dtype).tiny)


def unit_of(y: Packed) -> Array:
    return jnp.where((size := largest(y)) > 0, size, 1)


def state_scales(limits: Limits, y: Packed) -> Packed:
    """The size of each component, as the tolerances see it."""
    unit = cast(unit_of(y), limits.t0.dtype)

    def size(y: Array, rtol: Array, atol: Array) -> Array:
        least = jnp.minimum(cast(atol, unit.dtype) / cast(rtol, unit.dtype), unit)
        return cast(abs(y), y.dtype) + cast(jnp.where(least > 0, least, 1e-3 * unit), y.dtype)

    return list(map(size, y, *limits.for_each(y)))


def tolerances(limits: Limits, sizes: Sizes, weight: Array, unit: Array, t: Array) -> Packed:
    """For each component. `weight` is the smallest share of any input in the tangent, and `unit` the state's size.

    `atol` never hides the largest component, so an input is controlled whatever its unit. Early in the solve, that
    component is taken to go on growing as it has.
    """
    expected = sizes.reach / jnp.maximum(1 - limits.faded(t - limits.t0, t), eps(t))

    def tolerance(peak: Array, *given: Array) -> Array:
        rtol, atol, reach, later, share, state = (
            cast(x, peak.dtype) for x in (*given, sizes.reach, expected, weight, unit)
        )
        absolute = jnp.minimum(share * atol, jnp.maximum(rtol, atol / state) * later)
        noise = min(_NOISE * eps(peak), 1e-7) * reach + tiny(peak)
        return rtol * peak + jnp.fmax(absolute, noise)

    return list(map(tolerance, sizes.peaks, *limits.for_each(sizes.peaks)))


def error_norm(limits: Limits, error: Packed, allowed: Packed, own: Array, t: Array) -> Array:
    """`own` is the norm of the solution's error in this step, which ends at `t`.

    Slack saves steps, but is safe only if the solution's own error vouches that the step resolves the tangent too. So
    it fades as the tangent gets the rougher. It lasts through the first transients, which add little to the whole.
    """
    norm = cast(rms_norm([abs(x) / bound for x, bound in zip(error, allowed, strict=True)]), own.dtype)
    rtol = jnp.maximum(*limits.tightest)
    most = jnp.clip(_SMOOTH_CEILING / rtol, 1, _SMOOTH_SLACK)
    least = jnp.clip(_ROUGH_CEILING / rtol, 1, _ROUGH_SLACK + _SMOOTH_SLACK * limits.faded(t - limits.t0, t))
    return norm / jnp.clip(most * jnp.sqrt(most * own / (norm + tiny(norm))), least, most)


def usable_error(limits: Limits, sizes: Sizes) -> Array:
    """The largest error of one step that leaves the derivative usable."""
    tolerance, noise = sum(limits.tightest), _NOISE * max(map(eps, sizes.peaks))
    relative = jnp.clip(_LENIENCE * tolerance, noise, jnp.maximum(tolerance, _SMOOTH_CEILING))
    return relative * sizes.reach + tiny(sizes.reach)
