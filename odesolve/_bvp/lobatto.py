"""Collocation at Lobatto's points: Ascher, Mattheij and Russell, Numerical Solution of Boundary Value Problems (1995).

With s points, the solution is a polynomial of degree s on each interval, with a continuous derivative. Its residual has
order s, and its values at the nodes have order 2s − 2. Here θ runs from 0 to 1 over an interval.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Legendre, Polynomial, legendre


class Lobatto(NamedTuple):
    points: np.ndarray
    integrals: np.ndarray  # From the slopes at the points to the changes since θ = 0, at all but the first.
    # From the values at the points, and then the slopes at the two ends, to the coefficients of 1, θ, θ², …
    coefficients: np.ndarray
    samples: np.ndarray  # Gauss's points, at which the residual is measured.
    weights: np.ndarray  # Of its squares there, for their mean over the interval.


@functools.cache
def lobatto(count: int) -> Lobatto:
    points = (1 + np.r_[-1, np.sort(Legendre.basis(count - 1).deriv().roots().real), 1]) / 2
    basis = [Polynomial(x) for x in np.linalg.inv(np.vander(points, increasing=True)).T]
    integrals = np.array([x.integ()(points[1:]) for x in basis]).T
    # The values fix all but a multiple of the polynomial that vanishes at the points. The slopes at the ends give that.
    bump, ends = Polynomial.fromroots(points), np.array([0.0, 1.0])
    share = bump.deriv()(ends) / np.sum(bump.deriv()(ends) ** 2)
    columns = [x - bump * (share @ x.deriv()(ends)) for x in basis] + [bump * x for x in share]
    coefficients = np.array([np.pad(x.coef, (0, count + 1 - len(x.coef))) for x in columns]).T
    # The residual is about Pₛ − Pₛ₋₂, of which Gauss's rule does not see the first.
    samples, weights = legendre.leggauss(count)
    return Lobatto(
        points, integrals, coefficients, (1 + samples) / 2, weights / 2 * (1 + (2 * count - 3) / (2 * count + 1))
    )
