"""The size of the stand-in tangent's local error, as if its equation were part of the state. 1 is the tolerance."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.norms import largest, least_entry
from .._core.times import eps
from .._core.trees import cast, scale
from .._core.types import Packed, PyTree, Scalar

# The tangent may have so many times the tolerance: if it is as smooth as the solution, and otherwise.
_SMOOTH_SLACK, _ROUGH_SLACK = 20, 3
# Neither lets its relative error in a step exceed these. An unresolved step can have so small an estimate by chance.
_SMOOTH_CEILING, _ROUGH_CEILING = 1e-2, 1e-4
# One that sums several inputs' has less, since what is rough may be one input's small share of it.
_MIXED_SLACK, _MIXED_CEILING = 0.03, 1e-3
# It has this much more while all of it is so small that `atol` alone would not control it.
_TINY_SLACK = 5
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

    def tightest(self) -> list[Array]:
        return [least_entry(x, self.t0.dtype) for x in (self.rtol, self.atol)]

    def for_each(self, arrays: Packed) -> list[list[Array]]:
        """`rtol` and `atol` for those of the state, and the tightest for any integrals after them."""
        given = [x if isinstance(x, list) else [] for x in (self.rtol, self.atol)]
        filled = ([*x, *[least] * (len(arrays) - len(x))] for x, least in zip(given, self.tightest(), strict=True))
        return [[cast(x, abs(y).dtype) for x, y in zip(part, arrays, strict=True)] for part in filled]

    def scales(self, y: Packed) -> Packed:
        """The size of each component, as the tolerances see it."""

        def size(x: Array, rtol: Array, atol: Array) -> Array:
            least = jnp.minimum(atol / rtol, unit := cast(unit_of(y), rtol.dtype))
            return cast(abs(x) + jnp.where(least > 0, least, 1e-3 * unit), x.dtype)

        return list(map(size, y, *self.for_each(y)))


class Sizes(NamedTuple):
    """Of the tangent."""

    peaks: Packed  # Of each component. They fade, so steps follow no zero crossing, nor the far tail of a transient.
    reach: Array  # Of the largest component so far.


class Yardstick(NamedTuple):
    """What the error is measured against. It is worked out before the first step."""

    t0: Array
    brief: Array  # The length of a transient. An endless solve has none.
    rtol: list[Array]
    atol: list[Array]
    share: list[Array]  # Of the tangent's reach, which its absolute tolerance does not exceed.
    smooth_slack: Array
    rough_slack: Array  # Its most, early in the solve.
    least_slack: Array
    usable: Array  # The largest error of a step that leaves the derivative usable, relative to its reach.

    @classmethod
    def of(
        cls, limits: Limits, tangent: Packed, unit: Array, weight: Array, leeway: float, is_mixed: bool
    ) -> "Yardstick":
        """`unit` is the state's size, and `weight` any input's least share in the `tangent`.

        `leeway` is for a control that checks only some steps. It widens a smooth tangent's slack, and takes away a
        rough one's, which would put off the next check.
        """
        (rtols, atols), loosest = limits.for_each(tangent), jnp.maximum(*limits.tightest())
        noise, rough_slack = _NOISE * max(map(eps, tangent)), jnp.maximum(_ROUGH_CEILING / loosest, 1)
        shares = [jnp.maximum(rtol, scale(1 / unit, atol)) for rtol, atol in zip(rtols, atols, strict=True)]
        return cls(
            limits.t0,
            jnp.where(limits.t1 < jnp.inf, _BRIEF * (limits.t1 - limits.t0), 0) + tiny(unit),
            rtols,
            [scale(weight, x) for x in atols],
            [scale(jnp.minimum(rough_slack, _TINY_SLACK), x) for x in shares],
            leeway * jnp.clip((_MIXED_CEILING if is_mixed else _SMOOTH_CEILING) / loosest, 1, _SMOOTH_SLACK),
            rough_slack,
            jnp.full_like(unit, _MIXED_SLACK if is_mixed else max(_ROUGH_SLACK / leeway, 1)),
            jnp.clip(_LENIENCE * loosest, noise, jnp.maximum(loosest, _SMOOTH_CEILING)),
        )

    def sizes_after(self, old: Sizes, tangent: Packed, worst: Array, length: Array) -> Sizes:
        """After a step whose `worst` error is given. One that is too long still shows a reach, unless it blew up."""
        kept = self.brief / (self.brief + length)
        peaks = [jnp.maximum(scale(kept, peak), abs(x)) for peak, x in zip(old.peaks, tangent, strict=True)]
        size = cast(largest(peaks), old.reach.dtype)
        return Sizes(peaks, jnp.where((worst < 0.5 * size) & (size < jnp.inf), jnp.maximum(old.reach, size), old.reach))

    def tolerances(self, sizes: Sizes, t: Array) -> Packed:
        """`atol` never hides the largest component, so an input is controlled whatever its unit.

        Early in the solve, that component is taken to go on growing as it has.
        """
        expected = sizes.reach * (1 + self.brief / (t - self.t0 + eps(t) * self.brief))

        def tolerance(peak: Array, rtol: Array, atol: Array, share: Array) -> Array:
            noise = min(_NOISE * eps(peak), 1e-7) * cast(sizes.reach, peak.dtype) + tiny(peak)
            return rtol * peak + jnp.fmax(jnp.minimum(atol, scale(expected, share)), noise)

        return list(map(tolerance, sizes.peaks, self.rtol, self.atol, self.share))

    def slack(self, norm: Array, own: Array, t: Array) -> Array:
        """For a tangent whose error has this `norm`, in a step to `t` in which the solution's has its `own`.

        Slack saves steps, but is safe only if the solution's error vouches that the step resolves the tangent too. So
        it fades as the tangent gets the rougher. It lasts through the first transients, which add little to the whole.
        """
        early = _SMOOTH_SLACK * (self.brief / (self.brief + (t - self.t0))) ** 2
        least, most = jnp.minimum(self.rough_slack, self.least_slack + early), self.smooth_slack
        return jnp.clip(most * jnp.sqrt(most * own / (norm + tiny(norm))), least, most)


def tiny(x: Array) -> float:
    return float(jnp.finfo(x.dtype).tiny)


def unit_of(y: Packed) -> Array:
    return jnp.where((size := largest(y)) > 0, size, 1)
