"""Butcher's order conditions for every tableau, embedded formula and continuous extension."""

import functools
import math
from importlib import resources

import numpy as np
import pytest

import odesolve as ode
from odesolve._solvers.tableau import load_explicit

NAMES = sorted(
    path.name.removesuffix(".json") for path in resources.files("odesolve._solvers").joinpath("tableaus").iterdir()
)


@functools.cache
def trees(order):
    """The rooted trees with `order` nodes, each a sorted tuple of its subtrees."""
    if order == 1:
        return ((),)
    grown = {
        tuple(sorted((*rest, branch))) for n in range(1, order) for branch in trees(n) for rest in trees(order - n)
    }
    return tuple(sorted(grown))


def size(tree):
    return 1 + sum(map(size, tree))


def density(tree):
    return size(tree) * math.prod(map(density, tree))


def worst_residual(rows, b, order, theta=1.0):
    a = np.array([np.pad(row, (0, len(b) - len(row))) for row in (np.zeros(0), *rows)])

    @functools.cache
    def stage_weights(tree):
        return math.prod((a @ stage_weights(branch) for branch in tree), start=np.ones(len(b)))

    return max(abs(b @ stage_weights(tree) - theta**order / density(tree)) for tree in trees(order))


def attained_order(rows, b, theta=1.0, tolerance=1e-13):
    return next(order for order in range(1, 12) if worst_residual(rows, b, order, theta) > tolerance) - 1


def test_the_trees_are_counted_right():
    assert [len(trees(n)) for n in range(1, 11)] == [1, 1, 2, 4, 9, 20, 48, 115, 286, 719]  # OEIS A000081


@pytest.mark.parametrize("name", NAMES)
def test_order_conditions(name):
    method = load_explicit(name)
    tableau = method.tableau
    assert attained_order(tableau.a_lower, tableau.b_sol) == method.order
    np.testing.assert_allclose([row.sum() for row in tableau.a_lower], tableau.c, atol=2e-14)
    if tableau.b_error is not None:
        sign = 1 if method.order > 2 else -1
        assert attained_order(tableau.a_lower, tableau.b_sol - sign * tableau.b_error) == method.embedded_order
    if method.b_error_low is not None:
        assert attained_order(tableau.a_lower, tableau.b_sol - method.b_error_low) == 3


@pytest.mark.parametrize("name", NAMES)
def test_dense_order_conditions(name):
    method = load_explicit(name)
    dense = method.dense
    np.testing.assert_allclose([row.sum() for row in dense.extra_a], dense.extra_c, atol=2e-14)
    for theta in (0.3, 0.7):
        weights = np.polynomial.polynomial.polyval(theta, dense.b.T)
        # The weights reach 1e4 and cancel, so rounding them leaves residuals of about 1e-12.
        assert attained_order((*method.tableau.a_lower, *dense.extra_a), weights, theta, 5e-12) == dense.order
    at_end = dense.b.sum(axis=1)
    np.testing.assert_allclose(at_end, np.pad(method.tableau.b_sol, (0, len(dense.extra_c))), atol=5e-12)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"c": [1, 1]}, "`c`"),
        ({"c": [0.5]}, "`a_lower` must sum"),
        ({"a_lower": ([1, 0],)}, "`a_lower`"),
        ({"b_sol": [0.5, 0.6]}, "`b_sol`"),
        ({"b_error": [1, 0]}, "`b_error`"),
    ],
)
def test_a_wrong_tableau_is_refused(change, named):
    with pytest.raises(ValueError, match=named):
        ode.ButcherTableau(**{"c": [1], "b_sol": [0.5, 0.5], "b_error": [0.5, -0.5], "a_lower": ([1],)} | change)
