"""Butcher's order conditions for every tableau, embedded formula and continuous extension."""

import functools
import itertools
import math
from importlib import resources

import numpy as np
import pytest

import odesolve as ode
from odesolve._solvers.tableau import load_explicit, numbers, read_method

FILES = sorted(
    path.name.removesuffix(".json") for path in resources.files("odesolve._solvers").joinpath("tableaus").iterdir()
)
NAMES = [name for name in FILES if "b_error_low" in read_method(name)]
IMPLICIT = [name for name in FILES if "predictor" in read_method(name)]
ROSENBROCK = [name for name in FILES if "m_error" in read_method(name)]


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


def coloured_order(matrices, weights, linear=0):
    """The order of an additive method: each node of a tree takes any of the tableaus.

    In a Rosenbrock method, a node with one child also passes through the `linear` coefficients.
    """

    def stage_weights(tree):
        extra = linear if len(tree) == 1 else 0
        branches = [[(a + extra) @ w for a in matrices for w in stage_weights(branch)] for branch in tree]
        return [math.prod(choice, start=np.ones(len(matrices[0]))) for choice in itertools.product(*branches)]

    def holds(order):
        return all(abs(b @ w - 1 / density(t)) < 1e-12 for t in trees(order) for w in stage_weights(t) for b in weights)

    return next(order for order in range(1, 8) if not holds(order)) - 1


@pytest.mark.parametrize("name", IMPLICIT)
def test_implicit_order_conditions(name):
    data = read_method(name)
    parts = [data["explicit"], data["implicit"]] if "implicit" in data else [data]
    a, b, error = ([numbers(part[key]) for part in parts] for key in ("A", "b", "b_error"))
    assert coloured_order(a, b) == data["order"]
    assert coloured_order(a, np.subtract(b, error)) == data["embedded_order"]


@pytest.mark.parametrize("name", ROSENBROCK)
def test_rosenbrock_order_conditions(name):
    data = read_method(name)
    a, coupling, m, error = (numbers(data[key]) for key in ("a", "C", "m", "m_error"))
    gammas = np.linalg.inv(np.eye(len(a)) / data["gamma"] - coupling)
    assert coloured_order([a @ gammas], [m @ gammas], gammas) == data["order"]
    assert coloured_order([a @ gammas], [(m - error) @ gammas], gammas) == data["embedded_order"]


def test_the_other_tables():
    by_convergence = {name for name in FILES if {"strong_order", "weights"} & set(read_method(name))}
    assert set(FILES) - {*NAMES, *IMPLICIT, *ROSENBROCK, *by_convergence} == {"ndf", "radau5"}
    radau, ndf, k = read_method("radau5"), read_method("ndf"), np.arange(1, 6)
    assert coloured_order([numbers(radau["A"])], [numbers(radau["b"])]) == 5
    kappa, gamma = numbers(ndf["kappa"]), np.cumsum(1 / k)
    expected = gamma, (1 - kappa) * gamma, kappa * gamma + 1 / (k + 1)
    np.testing.assert_allclose([numbers(ndf[key]) for key in ("gamma", "alpha", "error_constant")], expected)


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
