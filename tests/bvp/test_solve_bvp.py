"""`solve_bvp` outside any transform."""

import math
import pickle

import numpy as np
import pytest
import scipy.integrate
import scipy.optimize

import odesolve as ode
from benchmarks.perturbed import PROBLEMS
from odesolve._scipy.with_jax import bvp
from tests.common import close

X, ZERO = np.linspace(0, 1, 5), np.zeros((2, 5))
FINE = np.linspace(0, 1, 101)


def bratu(x, y, k):
    return np.vstack([y[1], -k * np.exp(y[0])])


def pinned(a, b, *_):
    return np.array([a[0], b[0]])


def bratu_solution(x, k, bracket):
    theta = scipy.optimize.brentq(lambda theta: theta - np.sqrt(2 * k) * np.cosh(theta / 4), *bracket)
    return -2 * np.log(np.cosh((x - 0.5) * theta / 2) / np.cosh(theta / 4))


def cash(*numbers):
    marked = [pytest.param(PROBLEMS[x - 1], id=str(x), marks=[pytest.mark.slow] * (x != numbers[0])) for x in numbers]
    return pytest.mark.parametrize("problem", marked)


@cash(4, 1, 2, 6, 7, 8, 9, 11, 12, 13, 14, 16, 17, 18, 21)
def test_thin_layers_from_a_zero_guess_match_their_closed_forms(problem):
    for e in problem.epsilons:
        result = problem.solve(ode.solve_bvp, e, tol=1e-6, max_nodes=10_000)
        x = np.r_[result.x, result.x[:-1] + 0.3 * np.diff(result.x)]
        assert result.success
        close(result.sol(x)[0], problem.exact(x, e), 1e-5)


@cash(*range(23, 31), 33)
def test_nonlinear_layers_match_scipy_once_it_is_started_near_them(problem):
    e = problem.epsilons[1]
    ours, args = problem.solve(ode.solve_bvp, e, tol=1e-6), (e, problem.values(e))
    functions = lambda x, y: problem.fun(x, y, *args), lambda a, b: problem.bc(a, b, *args)
    theirs = scipy.integrate.solve_bvp(*functions, ours.x, ours.y * 1.001, tol=1e-7, max_nodes=10**5)
    assert ours.success
    assert theirs.success
    close(ours.sol(FINE)[0], theirs.sol(FINE)[0], 1e-6)


@pytest.mark.parametrize(("height", "bracket"), [(0, (0, 4)), (3, (5, 20))])
def test_it_finds_the_branch_near_the_guess(height, bracket):
    result = ode.solve_bvp(bratu, pinned, X, np.outer([height, 0], X**0), args=(1.0,), tol=1e-8)
    close(result.sol(FINE)[0], bratu_solution(FINE, 1, bracket), 1e-9)


def test_the_result_has_scipys_fields_and_its_meaning_of_tol():
    result = ode.solve_bvp(bratu, pinned, X, ZERO, args=(3.4,), tol=1e-7)
    theirs = scipy.integrate.solve_bvp(lambda x, y: bratu(x, y, 3.4), pinned, X, ZERO)
    assert (result.keys(), result.message, result.p) == (theirs.keys(), theirs.message, None)
    close(result.y, result.sol(result.x), 1e-13)
    close(result.yp, bratu(result.x, result.y, 3.4), 1e-12)
    x = result.x[:-1, None] + np.diff(result.x)[:, None] * np.linspace(0.005, 0.995, 100)
    f = bratu(x, result.sol(x.ravel()), 3.4).reshape(2, *x.shape)
    residuals = np.sqrt((((result.sol(x, 1) - f) / (1 + abs(f))) ** 2).sum(0).mean(1))
    np.testing.assert_allclose(result.rms_residuals, residuals, rtol=0.1)
    assert residuals.max() < 1e-7
    close(pickle.loads(pickle.dumps(result)).sol(0.3), result.sol(0.3), 0)


def test_new_numbers_and_larger_meshes_do_not_compile_again(monkeypatch):
    ode.solve_bvp(bratu, pinned, X, ZERO, args=(1.0,))
    monkeypatch.setattr(bvp, "solve", None)
    for nodes in (2, 7, 300):
        guess = np.linspace(0, 1, nodes), np.zeros((2, nodes))
        result = ode.solve_bvp(bratu, pinned, *guess, args=(2.0,), tol=1e-10, max_nodes=400 + nodes)
        close(result.sol(FINE)[0], bratu_solution(FINE, 2, (0, 4)), 1e-10)


def test_an_eigenvalue_of_a_complex_problem():
    """y″ + (p + 2i) y = 0."""
    result = ode.solve_bvp(
        lambda x, y, p: np.vstack([y[1], -(p[0] + 2j) * y[0]]), lambda a, b, p: [a[0], b[0], a[1] - 1],
        X, np.array([np.sin(2 * np.pi * X) / 6, np.cos(2 * np.pi * X)]) + 0j, p=[35], tol=1e-8,
    )  # fmt: skip
    close(result.p, [4 * np.pi**2 - 2j], 1e-10)


def test_emdens_equation_with_its_singular_term():
    result = ode.solve_bvp(
        lambda x, y: np.vstack([y[1], -(y[0] ** 5)]), lambda a, b: [a[1], b[0] - 0.75**0.5],
        X, np.outer([0.9, 0], X**0), S=[[0, 0], [0, -2]], tol=1e-8,
    )  # fmt: skip
    close(result.sol(FINE)[0], (1 + FINE**2 / 3) ** -0.5, 1e-10)
    close(result.yp[:, 0], [0, -1 / 3], 1e-9)


def test_a_function_that_cannot_be_traced_is_called_back():
    def fun(x, y):
        return np.vstack([y[1], [-1 - scipy.integrate.fixed_quad(np.exp, 0, math.fsum([u]))[0] for u in y[0]]])

    with pytest.warns(UserWarning, match="calls back into Python"):
        result = ode.solve_bvp(fun, pinned, X, ZERO, tol=1e-7)
    close(result.sol(FINE)[0], bratu_solution(FINE, 1, (0, 4)), 1e-8)


@pytest.mark.parametrize(
    ("k", "options", "status", "words"),
    [
        (4.0, {}, 4, "no solution near the guess"),
        (1.0, {"tol": 1e-12, "max_nodes": 6}, 1, "maximum number of mesh nodes"),
        (np.nan, {}, 5, "NaN or infinite"),
    ],
)
def test_a_failure_says_why_after_few_meshes(k, options, status, words):
    result = ode.solve_bvp(bratu, pinned, X, ZERO, args=(k,), **options)
    assert (result.success, result.status) == (False, status)
    assert words in result.message
    assert result.niter < 10


@pytest.mark.slow
def test_conditions_that_leave_a_constant_open_are_singular():
    result = ode.solve_bvp(lambda x, y: np.vstack([y[1], 0 * x]), lambda a, b: [a[1], b[1]], X, ZERO + 1)
    assert result.status == 2


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": X[::-1]}, "`x` must be finite and strictly increasing"),
        ({"x": X[None]}, "`x` must be a vector"),
        ({"y": ZERO.T}, "`y` must have a column for each of the 5 nodes"),
        ({"y": ZERO + np.nan}, "`y` must be finite"),
        ({"S": np.eye(3)}, "`S` must have the shape"),
        ({"tol": 0}, "`tol` must be positive"),
        ({"bc": lambda a, b, k: [a[0]]}, r"`bc` must return a condition for each component.*\(2,\)"),
        ({"fun": lambda x, y, k: y[0]}, "`fun` must return a rate for each component at each node"),
        ({"fun": lambda x, y, k: [y[1], k]}, "`fun` must return .* unequal shapes"),
        ({"fun": lambda x, y, k: 1j * y}, "`fun` returned complex values"),
        ({"p": [1.0]}, "`fun`"),
    ],
)
def test_bad_input_is_named(change, words):
    with pytest.raises(ValueError, match=words):
        ode.solve_bvp(**{"fun": bratu, "bc": pinned, "x": X, "y": ZERO, "args": (1.0,)} | change)


@pytest.mark.slow
def test_a_function_that_mixes_its_columns_is_refused():
    with pytest.raises(ValueError, match="each column on its own"):
        ode.solve_bvp(lambda x, y: np.vstack([y[1], x / x[-1]]), pinned, X, ZERO)


@pytest.mark.slow
def test_a_resonance_has_no_solution_on_any_mesh():
    for nodes in (5, 11, 20):
        guess = np.linspace(0, 1, nodes), np.zeros((2, nodes))
        result = ode.solve_bvp(lambda x, y: [y[1], -(np.pi**2) * y[0]], lambda a, b: [a[0], b[0] - 1], *guess)
        assert result.status == 2


@pytest.mark.slow
def test_a_reaction_of_half_order_leaves_a_dead_core():
    def pellet(x, y, k):
        return np.vstack([y[1], k * np.sqrt(np.maximum(y[0], 0))])

    for k in np.geomspace(13, 300, 12):
        result = ode.solve_bvp(pellet, lambda a, b, k: [a[1], b[0] - 1], X, np.outer([1, 0], X**0), args=(k,))
        assert result.success
        close(result.sol(FINE)[0], np.maximum(1 - (1 - FINE) * (k / 12) ** 0.5, 0) ** 4, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1.0, 1e-20])
def test_an_eigenvalue_in_any_unit_from_a_guess_of_the_wrong_size(unit):
    def oscillator(x, y, p, unit):
        return np.vstack([y[1], (x**2 - 2 * p[0] / unit) * y[0]])

    x = np.linspace(-5, 5, 41)
    guess = np.exp(-(x**2)) * np.array([x**0, -2 * x])
    result = ode.solve_bvp(oscillator, lambda a, b, *_: [a[0], b[0], a[1] - 1], x, guess, [0.7 * unit], args=(unit,))
    close(result.p / unit, [0.5], 1e-6)
