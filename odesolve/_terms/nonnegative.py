"""Components that are never seen below zero.

The solver's own state may fall a little short of zero, and keeps that deficit. So no step adds mass, a multistep
history stays smooth, and only what the field and the user see is clipped.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.norms import largest
from .._core.times import Times
from .._core.trees import cast, stop_gradient
from .._core.types import Packed, PyTree
from .._tracing.flow import count
from .._tracing.jaxprs import CONTINUOUS
from .directed import undirect
from .equation import Equation
from .replacing import Function, with_fields

# Components are probed in so many groups, and at so many times.
_GROUPS, _TIMES = 61, 3
# A slope is steep if it acts so many times over in the solve, and is taken for infinite beyond the second number.
_STEEP, _INFINITE = 1e3, 1e9


class Clipping(eqx.Module):
    """Both are like the state.

    The true solution never needs clipping, so a tangent should pass as if there were none. It must be cut off only
    where the field is steep at zero: there it would die at once, but long steps on the flat beyond would blow it up.
    """

    mask: PyTree
    floors: PyTree  # Below these the tangent is cut off.

    def __call__(self, y: PyTree, for_field: bool = False) -> PyTree:
        """The field sees nothing below a floor that is positive, as an infinite slope times no tangent is NaN."""
        with jax.named_scope(CONTINUOUS):
            return jax.tree.map(functools.partial(_clipped, for_field), self.mask, self.floors, y)


def _clipped(for_field: bool, mask: Array, floor: Array, y: Array) -> Array:
    if jnp.iscomplexobj(y):
        return y
    value = stop_gradient(y)
    clipped = jnp.where(mask, jnp.maximum(value, jnp.maximum(floor, 0) if for_field else 0), value)
    return jnp.where(mask & (value < floor), clipped, (y - value) + clipped)


def clipped_terms(equation: Equation, clipping: Clipping) -> PyTree:
    def seeing_clipped(fn: Function) -> Function:
        return lambda t, y, args: fn(t, clipping(y, for_field=True), args)

    return with_fields(undirect(equation.terms)[0], lambda _, term: seeing_clipped(term.vf), seeing_clipped)


def probed_floors(equation: Equation, times: Times) -> Packed:
    """From how steep the field is in each component at zero, with the others near `y0`."""
    t0, t1, y0 = stop_gradient((times.t0, times.t1, equation.y0))
    span, size = jnp.where(t1 < np.inf, t1 - t0, 1), largest(y0)
    unit = jnp.where(size > 0, size, 1)
    bases = [jnp.where(y == 0, cast(0.01 * unit, y.dtype), y) for y in y0]
    groups = [np.arange(y.size, dtype=np.int32).reshape(y.shape) % _GROUPS for y in y0]

    def steepest(i: Array, found: Packed) -> Packed:
        chosen = [group == i // _TIMES for group in groups]
        t = t0 + span * cast(i % _TIMES, t0.dtype) / (_TIMES - 1)

        def field(level: float) -> Packed:
            near = [jnp.where(flag, cast(level * unit, y.dtype), y) for flag, y in zip(chosen, bases, strict=True)]
            return equation.frozen_field(t, near)

        slopes = (
            abs(a - b) * cast(span / (1e-24 * unit), x.dtype)
            for a, b, x in zip(field(2e-24), field(1e-24), found, strict=True)
        )
        return [jnp.where(flag, jnp.fmax(x, slope), x) for flag, x, slope in zip(chosen, found, slopes, strict=True)]

    probes = _TIMES * min(_GROUPS, max(y.size for y in y0))
    slopes: Packed = count(probes, steepest, [jnp.zeros_like(y.real) for y in y0])
    return list(map(_floor, slopes))


def _floor(slope: Array) -> Array:
    tiny = max(float(jnp.finfo(slope.dtype).tiny), 1e-150)  # There even a second derivative is finite.
    return cast(jnp.where(slope > _INFINITE, tiny, jnp.where(slope > _STEEP, 0, -np.inf)), slope.dtype)
