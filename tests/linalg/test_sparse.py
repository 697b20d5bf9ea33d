"""The sparse LU, its orders and sparse products, against NumPy and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

from odesolve._linalg.jacobian import sparse_jacobian
from odesolve._linalg.ordering import matched_rows
from odesolve._linalg.pattern import Pattern
from odesolve._linalg.pencil import EXACT
from odesolve._linalg.products import Places, located, sparse_product
from odesolve._linalg.refine import Refinement, refined
from odesolve._linalg.sparse import TiledPencil
from odesolve._linalg.tiling import tiling_of
from tests.common import close

RANDOM = np.random.default_rng(0)


def grid(side):
    line = scipy.sparse.diags([-1.0, 2, -1], [-1, 0, 1], (side, side))
    return scipy.sparse.kronsum(line, line).toarray()


def scattered(size, density=0.03):
    return RANDOM.normal(size=(size, size)) * (RANDOM.random((size, size)) < density) + 4 * np.eye(size)


def with_hub(size):
    matrix = 4 * np.eye(size) + np.eye(size, k=1)
    matrix[3], matrix[:, 3], matrix[3, 3] = 0.3, -0.2, 5
    return matrix


def tiling(pattern, most=1e12):
    return tiling_of(pattern, np.arange(pattern.size).tobytes(), most)


def both_ways(pattern, most=1e12):
    pencil = TiledPencil(tiling(pattern, most))

    def run(entries, b):
        factors = pencil._factor(entries)
        return [pencil.solve(None, factors, b, EXACT, flag) for flag in (False, True)], factors.is_sound

    return run


def check(matrix, most=1e12, tolerance=1e-10):
    pattern, b = Pattern(matrix).with_diagonal(), RANDOM.normal(size=len(matrix)).astype(matrix.dtype)
    found, is_sound = jax.jit(both_ways(pattern, most))(matrix[pattern.rows, pattern.columns], b)
    close(found, [np.linalg.solve(x, b) for x in (matrix, matrix.T)], tolerance, tolerance)
    return is_sound


@pytest.mark.parametrize(
    "matrix", [grid(13), with_hub(203), scattered(101) + 1j * np.eye(101, k=3)], ids=["grid", "hub", "complex"]
)
def test_solves_and_transposed_solves_need_no_iteration(matrix):
    assert check(matrix)


def test_single_precision():
    assert check(scattered(90).astype(np.float32), tolerance=1e-4)


def test_it_recovers_from_pivots_that_are_zero_or_tiny():
    matrix = np.kron(np.eye(40), [[0.0, 1], [-2, 0]]) + 0.1 * np.eye(80, k=2) + np.diag(np.arange(80) % 3 * 1e-17)
    assert not check(matrix)


def test_incomplete_factors_precondition():
    assert not check(grid(20), most=0, tolerance=1e-8)


def test_a_batch_with_one_singular_member():
    matrix = scattered(60)
    pattern, b = Pattern(matrix), np.ones(60)
    entries = matrix[pattern.rows, pattern.columns] * np.stack([pattern.rows >= 0, pattern.rows != 7])
    (x, _), _ = jax.jit(jax.vmap(both_ways(pattern), (0, None)))(entries, b)
    close(x[0], np.linalg.solve(matrix, b), 1e-11)
    assert not np.isfinite(x[1]).all()


def test_the_fill_stays_near_that_of_superlu():
    line = scipy.sparse.diags([-1.0, 2, -1], [-1, 0, 1], (150, 150))
    order = RANDOM.permutation(150**2)
    matrix = scipy.sparse.kronsum(line, line, "csc")[order][:, order]
    factors = scipy.sparse.linalg.splu(matrix, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
    assert tiling(Pattern(matrix)).entries < 4 * (factors.L.nnz + factors.U.nnz)


def test_matching_undoes_a_shuffle_of_the_rows():
    order = RANDOM.permutation(100)
    matrix = (10.0 ** RANDOM.uniform(-6, 6, 100)[:, None] * grid(10))[order]
    pattern = Pattern(matrix)
    assert order[matched_rows(pattern, abs(matrix[pattern.rows, pattern.columns]))].tolist() == list(range(100))


def test_a_long_row_takes_no_colours():
    matrix, y = with_hub(200), RANDOM.normal(size=200)
    pattern = Pattern(matrix)
    assert pattern.by_length[0].column_colours.max() < 4
    entries = sparse_jacobian("forward", lambda y: matrix @ jnp.sin(y), jnp.asarray(y), y, pattern, True)
    close(entries, (matrix * np.cos(y))[pattern.rows, pattern.columns], 1e-13)


@pytest.mark.parametrize(
    "matrix", [with_hub(300)[:, 50:], grid(9), np.triu(scattered(70), 9)], ids=["hub", "diagonals", "empty rows"]
)
def test_a_product_with_its_derivatives_and_in_batches(matrix):
    places, xs = Places(*np.nonzero(matrix), matrix.shape), RANDOM.normal(size=(3, matrix.shape[1]))

    def results(product):
        def loss(entries, x):
            return jnp.sum(jnp.sin(product(entries, x)))

        gradient, entries = jax.value_and_grad(loss, (0, 1)), matrix[places.rows, places.columns]
        return jax.vmap(gradient, (None, 0))(entries, xs), jax.vmap(loss)(np.outer([1, 2, 3], entries), xs)

    def dense(entries, x):
        return jnp.zeros(matrix.shape).at[places.rows, places.columns].set(entries) @ x

    jax.tree.map(close, jax.jit(lambda: results(lambda *x: sparse_product(places, *x)))(), results(dense))


def test_entries_are_located_in_a_pattern():
    pattern, (rows, columns) = Pattern(matrix := with_hub(40)), np.indices((41, 40)).reshape(2, -1)
    expected = np.full((41, 40), len(pattern.rows))
    expected[np.nonzero(matrix)] = np.arange(len(pattern.rows))
    assert located(pattern, jnp.asarray(rows), jnp.asarray(columns)).tolist() == expected.ravel().tolist()


@pytest.mark.parametrize(("stale", "is_exact"), [(1.1, False), (1e6, True), (-1, True), (np.nan, True)])
def test_refinement_hands_over_where_old_factors_do_not_serve(stale, is_exact):
    diagonal, b = np.logspace(0, 6, 30), RANDOM.normal(size=30)
    how = Refinement(lambda v: diagonal * v, lambda v: v / (stale * diagonal), lambda v: v / diagonal, np.ones(30))
    for transposed in (False, True):
        error = np.max(abs(refined(how, jnp.asarray(b), 1e-5, transposed) * diagonal / b - 1))
        assert error < 1e-14 if is_exact else 1e-9 < error < 1e-5
