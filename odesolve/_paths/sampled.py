"""Polynomials over a step, from samples at Chebyshev's extreme points. In x = 2θ − 1 they lose few digits."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import chebyshev, polynomial

from .._core.trees import cast, horner


class Samples:
    """Each matrix acts on the values at `fractions`, less the first of them."""

    def __init__(self, degree: int) -> None:
        self.degree, self.fractions = degree, (1 - np.cos(np.pi * np.arange(degree + 1) / degree)) / 2
        x = 2 * self.fractions - 1
        self.through = np.linalg.inv(polynomial.polyvander(x, degree))
        self.highest = np.linalg.inv(chebyshev.chebvander(x, degree))[-2:]  # The last two terms of Chebyshev's series.
        integrals = polynomial.polyint(self.through, lbnd=-1).T
        means = [polynomial.polydiv(p, [1, 1])[0] for p in integrals]
        self.mean = np.array([np.pad(p, (0, degree + 1 - len(p))) for p in means]).T


samples_of = functools.cache(Samples)


def combined(matrix: np.ndarray, values: Array) -> Array:
    """`matrix` times the differences of the rows from the first."""
    terms = (
        cast(w.reshape(-1, *[1] * (values.ndim - 1)), values.dtype) * (x - values[0])[None]
        for w, x in zip(matrix.T[1:], values[1:], strict=True)
    )
    return functools.reduce(jnp.add, terms)


def fitted(matrix: np.ndarray, values: Array) -> Array:
    """The coefficients of 1, x, x², …"""
    coefficients = combined(matrix, values)
    return jnp.concatenate([coefficients[:1] + values[:1], coefficients[1:]])


def value_at(coefficients: Array, theta: Array) -> Array:
    return horner(list(coefficients), cast(2 * theta - 1, coefficients.dtype))
