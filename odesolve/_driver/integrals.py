"""Running integrals, by Clenshaw–Curtis quadrature of each step's dense output. They are no part of the state."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._control.controller import Error
from .._control.norm import Measured, Norm, Taken
from .._core.avals import vary, varying_axes, zeros_of
from .._core.checks import show
from .._core.direction import directed
from .._core.errors import InputError
from .._core.kinds import is_numeric, real_dtype
from .._core.layout import Layout
from .._core.norms import largest
from .._core.times import eps
from .._core.trees import cast, scale
from .._core.types import Packed, PyTree, Scalar
from .._paths.local import fraction
from .._paths.sampled import combined, fitted, samples_of, value_at
from .._solvers.method import Accuracy, Dense, Interval, Method
from .._tracing.closure import closure_convert
from .recorders import Segment

Integrand = Callable[[Scalar, PyTree], PyTree]


def as_integrand(fn: Callable[..., PyTree], args: PyTree, clipping: Callable[[PyTree], PyTree] | None) -> Integrand:
    """A flag or an integer counts as a float, so that a condition gives the time for which it holds."""

    def integrand(t: Scalar, y: PyTree) -> PyTree:
        value = fn(t, y if clipping is None else clipping(y), args)
        if not (leaves := jax.tree.leaves(value)) or not all(map(is_numeric, leaves)):
            raise InputError(f"`integrand` must return a pytree of arrays, but it returned {show(value)}.")
        return jax.tree.map(lambda x: _as_float(jnp.asarray(x), jnp.result_type(t)), value)

    return integrand


def _as_float(x: Array, dtype: np.dtype) -> Array:
    if jnp.iscomplexobj(x):
        return cast(x, x.dtype)
    is_wide = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize >= 4
    return cast(x, x.dtype if is_wide and not jax.typeof(x).weak_type else dtype)


class Quadrature(NamedTuple):
    """Over one step."""

    start: Packed
    means: Packed  # The polynomials for the integrand's mean from the step's start.
    error: Packed


class QuadratureDense(Dense):
    """Its stages are the `means` of a `Quadrature`."""

    def evaluate(self, step: Interval, interpolant: PyTree, t: Scalar) -> Packed:
        theta = fraction(step.t0, t, step.t1)
        return [x + scale(t - step.t0, value_at(mean, theta)) for x, mean in zip(*interpolant, strict=True)]

    def info(self, step: Interval, y0: Packed, y1: Packed, stages: PyTree) -> dict[str, PyTree]:
        return {}


class NoIntegrals:
    def init(self) -> Packed | None:
        return None

    def over(self, step: Interval, y0: Packed, stages: PyTree, start: Packed | None) -> Quadrature | None:
        return None

    def at(self, step: Interval, quadrature: Quadrature | None, t: Array) -> Packed | None:
        return None

    def along(self, segment: Segment, quadrature: Quadrature | None) -> Segment | None:
        """The segment, as if the integrals were the state."""
        return None


class Integrals(NoIntegrals):
    """The error of the quadrature has the order of the method's own."""

    def __init__(self, integrand: Integrand, method: Method, order: int) -> None:
        equation, self._dense = method.dynamics.equation, method.dense
        self._direction, self._samples = equation.direction, samples_of(order + 1)
        self._axes = varying_axes(equation.t0)

        def value(t: Array, y: Packed) -> PyTree:
            return integrand(directed(equation.direction, t), equation.layout.unpack(y))

        self._value, self._constants = closure_convert(value, equation.t0, equation.y0)
        self.layout = Layout.of(self._value.out_avals)

    def init(self) -> Packed:
        return vary(self.layout.pack(zeros_of(self._value.out_avals)), self._axes)

    def over(self, step: Interval, y0: Packed, stages: PyTree, start: Packed | None) -> Quadrature:
        assert start is not None
        interpolant, length = self._dense.interpolant(step, y0, stages), step.t1 - step.t0

        def sample(theta: Array) -> Packed:
            t = jnp.where(theta == 1, step.t1, step.t0 + theta * length)
            value = self._value(self._constants, t, list(self._dense.evaluate(step, interpolant, t)))
            return [directed(self._direction, x) for x in self.layout.pack(value)]

        values = lax.map(sample, cast(self._samples.fractions, length.dtype))
        means = [fitted(self._samples.mean, x) for x in values]
        return Quadrature(start, means, [scale(length, combined(self._samples.highest, x)) for x in values])

    def at(self, step: Interval, quadrature: Quadrature | None, t: Array) -> Packed:
        assert quadrature is not None
        return QuadratureDense().evaluate(step, quadrature[:2], t)

    def along(self, segment: Segment, quadrature: Quadrature | None) -> Segment:
        assert quadrature is not None
        step, t_next = segment.step, segment.t_next
        whole, reached = (self.at(step, quadrature, t) for t in (step.t1, t_next))
        return Segment(step, t_next, quadrature.start, whole, reached, quadrature.means, segment.rows)


class QuadratureError(Norm):
    """Each integral is held to the tightest of the state's tolerances."""

    name = "integrals"

    def __init__(self, accuracy: Accuracy) -> None:
        self._accuracy = accuracy

    def measure(self, state: None, taken: Taken, error: Error) -> Measured:
        step, quadrature = taken.step, taken.quadrature
        rtol, atol = self._accuracy.tightest()

        def ratio(start: Array, end: Array, terms: Array) -> Array:
            dtype, size = real_dtype(terms.dtype), jnp.sum(abs(terms), 0)
            share = jnp.maximum(cast(rtol, dtype), 10 * eps(terms))
            return jnp.where(size == 0, 0, size / (cast(atol, dtype) + share * jnp.maximum(abs(start), abs(end))))

        ends = QuadratureDense().evaluate(step, quadrature[:2], step.t1)
        size = largest(list(map(ratio, quadrature.start, ends, quadrature.error)))
        return Measured(error.raised_to(jnp.where(size == size, size, np.inf)))
