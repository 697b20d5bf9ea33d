"""A fixed pseudo-random direction, whose size in each entry does not depend on that entry's unit."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, Literal

from .._core.norms import largest
from .._core.random import fractions, scattered
from .._core.times import eps
from .._core.trees import any_nonzero, cast, pick, put, scale
from .._core.types import Leaves
from .._tracing.jaxprs import callee, opened, walk
from .._tracing.primitives import CALLS

Rate = Callable[[Leaves, Array, Leaves], Leaves]

# So many points are probed, and so many if the field does not read the time.
_PROBES, _AUTONOMOUS_PROBES = 24, 8
# An influence counts only if a few of them see it, and so not in the far tail of a pulse.
_AGREEING, _COMPARABLE = 3, 1e-3
_REACH = 10
# A vector may mix units. The entries of a matrix, such as a network's weights, are best left in proportion, unless one
# would then have less than this share of a say.
_LEAST_SHARE = 0.03
_ULPS = 1000  # An influence may lose so many to cancellation.


def magnitude(x: Array) -> Array:
    """Each entry's own size. A zero has a sensitivity too, and takes the mean size of its array, or else 1."""
    size = jnp.where(jnp.isfinite(x), abs(x), 0)
    mean = jnp.mean(size) if x.size > 1 else size
    return jnp.where(x == 0, jnp.where(mean > 0, jnp.minimum(mean, 1), 1), size)


def alternating(x: Array) -> Array:
    """`x` with opposite signs in neighbouring entries, so that no two of them pass for one."""
    places = sum(lax.broadcasted_iota(np.int32, x.shape, axis) for axis in range(x.ndim))
    return cast(jnp.where(places % 2 == 0, abs(x), -abs(x)), x.dtype)


def smooth(table: Array, is_alone: bool) -> Array:
    """A change of a table that is as smooth as the table is, and is not zero.

    A shift is one, unless the table holds some of a spline's coefficients, as one with columns or companions may.
    """
    table = jnp.where(jnp.isfinite(table), table, 0)
    size = jnp.max(abs(table))
    return table + cast(jnp.where(size == 0, 1, 2 * size if is_alone and table.ndim == 1 else 0), table.dtype)


class Probes:
    """What change of a parameter would alter `rate(params, t, y)` enough to move the state by `_REACH` times its size.

    It is measured at times across the solve, and at states near `y0`, whose size is `unit`. The rate's own size is no
    guide: off a stiff system's slow manifold it is huge, and the parameter that got that change would hide all others.
    """

    def __init__(
        self, rate: Rate, params: Leaves, y0: Leaves, unit: Array, t0: Array, t1: Array, is_autonomous: bool
    ) -> None:
        self.rate, self.params, self.unit, span = rate, params, unit, t1 - t0
        self.count = _AUTONOMOUS_PROBES if is_autonomous else _PROBES
        times = t0 + span * cast(fractions(self.count), t0.dtype)
        # The state may be driven far beyond `y0`. Two rates at one time tell how far, since they show its damping.
        rates = jax.vmap(rate, (None, None, 0))(params, times[0], _displaced(y0, 0.1 * unit * np.ones(2, unit.dtype)))
        drive, difference = (
            cast(largest(x), unit.dtype) for x in ([f[0] for f in rates], [f[1] - f[0] for f in rates])
        )
        driven = jnp.nan_to_num(drive / (1 / span + difference / (0.01 * unit)), posinf=0)
        self.speed = jnp.maximum(_REACH * unit, driven) / span
        # A component that starts at zero may switch an influence on, or off. So half the probes leave it small.
        shifts = jnp.where(np.arange(self.count) % 2 == 0, jnp.maximum(0.1 * unit, driven), 1e-12 * unit)
        self.points = times, _displaced(y0, shifts)

    def _copies(self, x: Array) -> Array:
        return jnp.broadcast_to(x, (self.count, *x.shape))

    def _with(self, places: Sequence[int], values: Leaves, t: Array, y: Leaves) -> Leaves:
        return self.rate(put(self.params, [i in places for i in range(len(self.params))], values), t, y)

    def of_entries(self, places: Sequence[int]) -> Leaves:
        """For each entry of these parameters. It is never less than the entry."""
        chosen, rates_at = [self.params[i] for i in places], jax.vmap(functools.partial(self._with, places))
        rates, pull = jax.vjp(lambda rows: rates_at(rows, *self.points), list(map(self._copies, chosen)))
        weights = [jnp.where(jnp.isfinite(f), scattered(f, 5.9), 0) for f in rates]
        slopes = _above_rounding(lambda factor: pull([scale(factor, x) for x in weights])[0])
        return list(map(functools.partial(_change, self.speed), chosen, slopes))

    def along(self, places: Sequence[int], direction: Leaves) -> Array:
        """For these parameters together, as a multiple of `direction`."""
        chosen, dtype = [self.params[i] for i in places], self.unit.dtype
        rates_at = jax.vmap(functools.partial(self._with, places), (None, 0, 0))
        push = jax.linearize(lambda values: rates_at(values, *self.points), chosen)[1]
        changes = _above_rounding(lambda factor: push([scale(factor, x) for x in direction]))
        slopes = sum(cast(abs(x).reshape(self.count, -1).max(axis=1), dtype) for x in changes)
        return _change(self.speed, cast(any_nonzero(chosen), dtype), jnp.asarray(slopes))


def _displaced(y0: Leaves, shifts: Array) -> Leaves:
    """A state near `y0` for each of the `shifts`, which is about how far it raises every component."""

    def displaced(y: Array) -> Array:
        y, shift = jnp.broadcast_to(y, (len(shifts), *y.shape)), shifts.reshape(-1, *[1] * y.ndim)
        return y + 0.1 * scattered(y, 2.3) * y + cast(shift, y.dtype) * cast(abs(scattered(y, 4.1)), y.dtype)

    return list(map(displaced, y0))


def _above_rounding(linear: Callable[[Array], Leaves]) -> Leaves:
    """The magnitudes of `linear(1)`, or of the terms that cancelled in it, which show in how it rounds.

    A volume that multiplies a rate and divides it again has no influence but rounding, which must not be blown up.
    """
    factors = np.array([1, 0.7], np.float32)

    def magnitude(x: Array) -> Array:
        rounding = abs(x[1] / cast(factors[1], x.dtype) - x[0])
        return jnp.maximum(abs(x[0]), rounding / (_ULPS * eps(rounding)))

    return list(map(magnitude, lax.map(linear, factors)))


def makes_kernels(jaxpr: Jaxpr) -> list[bool]:
    """For each argument, whether the kernel of a convolution may depend on it.

    `Probes.of_entries` would find a kernel's gradient for each probe of each member of a batch. XLA:CPU takes time
    quadratic in their number for that.
    """
    sources: set[Any] = set()
    for equation in reversed(jaxpr.eqns):
        name, operands = equation.primitive.name, equation.invars
        if sources.isdisjoint(equation.outvars):
            if name in CALLS:
                operands = pick(operands, makes_kernels(opened(callee(equation))[0]))
            elif name == "conv_general_dilated":
                operands = operands[1:]
            elif all(x.primitive.name != "conv_general_dilated" for x in walk([equation])):
                continue
        sources.update(x for x in operands if not isinstance(x, Literal))
    return [x in sources for x in jaxpr.invars]


def _change(speed: Array, param: Array, slopes: Array) -> Array:
    slopes = jnp.where(jnp.isfinite(slopes), abs(slopes), 0)
    steepest = slopes.max(axis=0)
    agreeing = jnp.sum(slopes > _COMPARABLE * steepest[None], axis=0)
    is_known = (agreeing >= _AGREEING) & (steepest > float(jnp.finfo(steepest.dtype).tiny) ** 0.9) & (speed > 0)
    size, full = (
        magnitude(param),
        jnp.where(is_known & jnp.isfinite(param), cast(speed, steepest.dtype) / steepest, np.inf),
    )
    if param.ndim > 1:
        gain = jnp.min(jnp.where(param == 0, np.inf, full / size))
        size *= jnp.where(gain < np.inf, jnp.maximum(gain, 1), 1)
    raised = jnp.maximum(size, _LEAST_SHARE * full if param.ndim > 1 else full)
    return jnp.where(full < np.inf, jnp.where(param == 0, full, raised), size)
