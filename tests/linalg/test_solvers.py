"""Each linear solver against NumPy."""

import jax
import numpy as np
import pytest

from odesolve._linalg.banded import Banded
from odesolve._linalg.dense import LU, Inverse
from odesolve._linalg.krylov import gmres
from odesolve._linalg.pattern import Pattern
from tests.common import close


def random(shape, dtype, seed=0):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return real + 1j * imaginary if dtype is complex else real


def both_ways(solver, entries, b):
    return jax.jit(lambda entries: [solver.solve(solver.factor(entries), b, flag) for flag in (False, True)])(entries)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("solver", [Inverse(), LU()])
def test_dense_with_a_zero_diagonal_and_rows_of_any_scale(solver, dtype):
    plain, scales, b = random((7, 7), dtype) * (1 - np.eye(7)), 10.0 ** np.arange(-15, 16, 5), random((7,), dtype, 1)
    x, _ = both_ways(solver, scales[:, None] * plain, scales * b)
    close(x, np.linalg.solve(plain, b), 1e-13)
    close(both_ways(solver, plain, b)[1], np.linalg.solve(plain.T, b), 1e-13)


@pytest.mark.parametrize("solver", [Inverse(), LU()])
def test_a_singular_matrix_is_not_finite(solver):
    assert not np.isfinite(both_ways(solver, np.array([[1.0, 2], [2, 4]]), np.ones(2))[0]).all()


@pytest.mark.parametrize(("width", "dtype"), [(0, float), (1, float), (3, complex), (7, float)])
def test_banded_after_a_shuffle(width, dtype):
    i, order = np.arange(50), np.random.default_rng(0).permutation(50)
    matrix = ((random((50, 50), dtype) + 6 * np.eye(50)) * (abs(i - i[:, None]) <= width))[np.ix_(order, order)]
    pattern, b = Pattern(matrix), random((50,), dtype, 1)
    assert pattern.band[1] <= 2 * width
    assert pattern.column_colours.max() <= 4 * width
    expected = [np.linalg.solve(x, b) for x in (matrix, matrix.T)]
    close(both_ways(Banded(pattern), matrix[pattern.rows, pattern.columns], b), expected, 1e-12)


@pytest.mark.parametrize("dtype", [float, complex])
def test_gmres_restarts_and_reports_failure(dtype):
    matrix, b = random((80, 80), dtype) + 16 * np.eye(80), random((80,), dtype, 1)
    run = jax.jit(lambda b, cycles: gmres(lambda v: matrix @ v, lambda v: v / 16, b, 1e-12, cycles))
    close(run(b, 20), np.linalg.solve(matrix, b), 1e-11)
    assert np.isnan(run(b, 1)).all()
    assert not np.any(run(0 * b, 1))
