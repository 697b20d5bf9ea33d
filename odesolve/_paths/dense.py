"""A whole solve as a function of time."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from .._core.direction import directed
from .._core.time_checks import ROUNDING_SLACK
from .._core.trees import cast, read_row
from .._core.types import PyTree, Scalar
from .._tracing.jaxprs import CONTINUOUS
from .._tracing.jit import cached_jit
from .local import AbstractLocalInterpolation
from .path import as_time, increment
from .splines import AbstractGlobalInterpolation


class DenseInterpolation(AbstractGlobalInterpolation):
    """The local interpolants of all steps, as `SaveAt(dense=True)` stores them. It is NaN outside their span.

    Attributes:
        ts: The ends of the steps, times `direction`, padded with infinity.
        ts_size: How many of `ts` are in use.
        infos: Each step's `dense_info`, stacked.
        interpolation_cls: Builds one step's interpolant.
        direction: 1 for a forward solve, -1 for a backward one.
        t0_if_trivial: The time of a solve that took no step, times `direction`.
        y0_if_trivial: The state of such a solve.
        full_ends: If events can cut steps short, where each would have ended, which its interpolant needs.
    """

    ts: Array
    ts_size: Scalar
    infos: PyTree
    interpolation_cls: Callable[..., AbstractLocalInterpolation] = eqx.field(static=True)
    direction: Scalar
    t0_if_trivial: Scalar
    y0_if_trivial: PyTree
    full_ends: Array | None = None

    @property
    def t0(self) -> Scalar:
        return directed(self.direction, self.ts[0])

    @property
    def t1(self) -> Scalar:
        return directed(self.direction, self.ts[self.ts_size - 1])

    def evaluate(self, t0: Scalar, t1: Scalar | None = None, left: bool = True) -> PyTree:
        """The solution at `t0`, or its increment up to `t1`. An array of times adds its axes in front."""
        if t1 is not None:
            return increment(self.evaluate(t0, left=left), self.evaluate(t1, left=left))
        return _dense_output(self, as_time(t0), left, False, False)

    def derivative(self, t: Scalar, left: bool = True) -> PyTree:
        """The interpolant's derivative with respect to time."""
        return _dense_output(self, as_time(t), left, True, False)

    def _extrapolate(self, t: Scalar) -> PyTree:
        return _dense_output(self, t, True, False, True)


class ClippedInterpolation(DenseInterpolation):
    """That of a solve with `nonnegative` components."""

    clipping: Callable[[PyTree], PyTree] = eqx.field(kw_only=True)


def dense_output(fields: tuple[Any, ...], clipping: Callable[[PyTree], PyTree] | None) -> DenseInterpolation:
    return DenseInterpolation(*fields) if clipping is None else ClippedInterpolation(*fields, clipping=clipping)


@cached_jit
def _dense_output(dense: DenseInterpolation, t: Array, left: bool, derivative: bool, extrapolates: bool) -> PyTree:
    if dense.ts.ndim != 1:
        raise ValueError("This solution is a batch. Evaluate it under `jax.vmap`, or inside the mapped function.")
    precision = None if extrapolates else max(float(jnp.finfo(x.dtype).eps) for x in (t, dense.ts))

    def at(t: Array) -> PyTree:
        return _evaluate_one(dense, directed(dense.direction, cast(t, dense.ts.dtype)), precision, left, derivative)

    for _ in range(t.ndim):
        at = jax.vmap(at)
    with jax.named_scope(CONTINUOUS):
        return at(t)


def _evaluate_one(dense: DenseInterpolation, t: Array, precision: float | None, left: bool, derivative: bool) -> PyTree:
    steps = cast(dense.ts_size, jnp.int32) - 1
    first, last = dense.ts[0], read_row(dense.ts, steps)
    slack = jnp.inf if precision is None else ROUNDING_SLACK * precision * jnp.maximum(abs(first), abs(last))
    inside = (first - slack <= t) & (t <= last + slack)
    t = jnp.where(inside, t, first)

    index = jnp.searchsorted(dense.ts, t, side="left" if left else "right") - 1
    index = jnp.maximum(jnp.minimum(cast(index, jnp.int32), steps - 1), 0)
    # With no step, row 0 is padding. Finite stand-ins keep it out of the derivatives.
    info = jax.tree.map(lambda x: jnp.where(steps > 0, x, jnp.zeros_like(x)), read_row(dense.infos, index))
    end = read_row(dense.ts, index + 1) if dense.full_ends is None else read_row(dense.full_ends, index)
    ends = read_row(dense.ts, index), jnp.where(steps > 0, end, first)
    piece = dense.interpolation_cls(t0=ends[0], t1=ends[1], **info)
    if derivative:
        value = jax.tree.map(lambda x: directed(dense.direction, x), piece.derivative(t, left=left))
    else:
        value = piece.evaluate(t, left=left)
        value = jax.tree.map(lambda x, y0: jnp.where(steps > 0, cast(x, y0.dtype), y0), value, dense.y0_if_trivial)
        value = dense.clipping(value) if isinstance(dense, ClippedInterpolation) else value
    return jax.tree.map(lambda x: jnp.where(inside, x, jnp.nan), value)
