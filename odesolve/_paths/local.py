"""Interpolation within one step."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.trees import as_inexact, cast, horner, scale
from .._core.types import PyTree, Scalar
from .path import AbstractPath, as_time, increment


class AbstractLocalInterpolation(AbstractPath):
    """A solver's dense output over one step, built as `cls(t0=t0, t1=t1, **dense_info)`."""

    def _series(self) -> Array | None:
        """Of a state that is one array: the stacked coefficients of 1, θ, θ², …, if it is known to be a polynomial."""
        return None


def fraction(t0: Scalar, t: Scalar, t1: Scalar) -> Array:
    """How far `t` is from `t0` towards `t1`; zero in a step of no length."""
    t0, t1 = as_time(t0), as_time(t1)
    length = t1 - t0
    return (cast(t, length.dtype) - t0) / jnp.where(length == 0, 1, length)


class AbstractFractionInterpolation(AbstractLocalInterpolation):
    """An interpolant that is a function of θ = (t − t0) / (t1 − t0)."""

    t0: eqx.AbstractVar[Scalar]
    t1: eqx.AbstractVar[Scalar]

    @abc.abstractmethod
    def at_fraction(self, theta: Array) -> PyTree: ...

    def evaluate(self, t0: Scalar, t1: Scalar | None = None, left: bool = True) -> PyTree:
        if t1 is not None:
            return increment(self.evaluate(t0), self.evaluate(t1))
        return self.at_fraction(fraction(self.t0, t0, self.t1))


class LocalLinearInterpolation(AbstractFractionInterpolation):
    """The straight line from `y0` to `y1`: dense output of order 1."""

    t0: Scalar
    t1: Scalar
    y0: PyTree
    y1: PyTree

    def at_fraction(self, theta: Array) -> PyTree:
        return jax.tree.map(lambda y0, y1: y0 + scale(theta, as_inexact(y1 - y0)), self.y0, self.y1)


def _hermite(y0: Array, y1: Array, k0: Array, k1: Array) -> list[Array]:
    """The cubic in θ with values y0, y1 and slopes k0, k1 at its ends."""
    rise = y1 - y0
    return [y0, k0, 3 * rise - 2 * k0 - k1, k0 + k1 - 2 * rise]


class _AbstractPolynomialInterpolation(AbstractFractionInterpolation):
    coeffs: eqx.AbstractVar[PyTree]  # Each leaf stacks the coefficients from the highest power of θ down.

    def at_fraction(self, theta: Array) -> PyTree:
        return jax.tree.map(lambda c: horner(list(c)[::-1], cast(theta, c.dtype)), self.coeffs)


class ThirdOrderHermitePolynomialInterpolation(_AbstractPolynomialInterpolation):
    """The cubic through `y0` and `y1` whose end slopes, times the step's length, are `k0` and `k1`."""

    t0: Scalar
    t1: Scalar
    coeffs: PyTree

    def __init__(self, *, t0: Scalar, t1: Scalar, y0: PyTree, y1: PyTree, k0: PyTree, k1: PyTree) -> None:
        self.t0, self.t1 = t0, t1
        self.coeffs = jax.tree.map(lambda *xs: jnp.stack(_hermite(*map(as_inexact, xs))[::-1]), y0, y1, k0, k1)

    @classmethod
    def from_k(cls, *, t0: Scalar, t1: Scalar, y0: PyTree, y1: PyTree, k: PyTree) -> Any:
        """Take the end slopes from the first and last of the stacked Runge–Kutta stages `k`."""
        first, last = (jax.tree.map(lambda stages, i=i: stages[i], k) for i in (0, -1))
        return cls(t0=t0, t1=t1, y0=y0, y1=y1, k0=first, k1=last)


class FourthOrderPolynomialInterpolation(_AbstractPolynomialInterpolation):
    """The quartic with the Hermite cubic's ends that passes through `y0 + c_mid @ k` half-way.

    Subclass it and set `c_mid`, one weight for each stage.
    """

    t0: Scalar
    t1: Scalar
    coeffs: PyTree
    c_mid: eqx.AbstractVar[np.ndarray]

    def __init__(self, *, t0: Scalar, t1: Scalar, y0: PyTree, y1: PyTree, k: PyTree) -> None:
        def quartic(y0: Array, y1: Array, k: Array) -> Array:
            cubic = _hermite(as_inexact(y0), y1, k[0], k[-1])
            middle = y0 + jnp.tensordot(cast(self.c_mid, k.dtype), k, 1, precision="highest")
            # θ²(1 − θ)² leaves the ends alone and is 1/16 half-way.
            bump = 16 * (middle - horner(cubic, cast(0.5, k.dtype)))
            return jnp.stack([bump, cubic[3] - 2 * bump, cubic[2] + bump, cubic[1], cubic[0]])

        self.t0, self.t1 = t0, t1
        self.coeffs = jax.tree.map(quartic, y0, y1, k)
