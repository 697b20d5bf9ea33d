"""Large products and convolutions, against NumPy and XLA."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from odesolve._native import products
from tests.common import close
from tests.native.harness import alone, batched, needs_native, vectors_of

pytestmark = needs_native
slow = pytest.mark.slow


def normal(*shapes, dtype=float):
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype(dtype) for shape in shapes]


def layouts(a, b, c):
    """The product of `a` and `b`, with each of the three in either order, and with `c` added."""
    sides = (
        [(a, "ik"), (lax.optimization_barrier(a.T + 0), "ki")],
        [(b, "kj"), (lax.optimization_barrier(b.T + 0), "jk")],
    )
    found = [jnp.einsum(f"{p},{q}->{order}", x, y) for (x, p), (y, q), order in itertools.product(*sides, ("ij", "ji"))]
    return [*(x if i % 2 == 0 else x.T for i, x in enumerate(found)), (2 * c + a @ b) - 2 * c, (c + a @ b) - c]


SIZES = [(33, 17, 21), (1, 67, 35), (64, 2, 64), (70, 45, 1), (3, 200, 2), (16, 16, 16), (130, 1, 9)]


@pytest.mark.parametrize("width", [32, pytest.param(16, marks=slow), pytest.param(64, marks=slow)])
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=slow)])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_every_layout(sizes, dtype, width):
    i, k, j = sizes
    a, b, c = normal((i, k), (k, j), (i, j), dtype=dtype)
    with vectors_of(width):
        for found in alone(layouts)(a, b, c):
            close(found, a.astype(float) @ b, 300 * np.finfo(dtype).eps)


@pytest.mark.parametrize("lanes", [4, 16])
def test_in_lanes(lanes):
    a, x, shared = normal((19, 23, 29), (19, 29), (29, 37))
    found = batched(lambda a, x: [a @ x, x @ shared, a @ shared, shared.T @ a.T, jnp.outer(x, x)], lanes)(a, x)
    expected = np.matvec(a, x), x @ shared, a @ shared, (a @ shared).mT, x[:, None] * x[..., None]
    for pair in zip(found, expected, strict=True):
        close(*pair, 1e-12)


def test_a_number_that_is_not_finite_spoils_only_its_own_sums():
    a, b = normal((21, 19), (19, 13))
    a[20, 18], a[3, 0], b[0, 12] = np.inf, np.nan, np.inf
    for found in alone(layouts)(a, b, np.zeros((21, 13))):
        np.testing.assert_allclose(found, np.sum(a[..., None] * b, 1), 1e-12, 1e-12)


def test_batch_axes_and_several_summed_ones():
    formulas = "bik,bkj->bij", "bik,bkj->jib", "bik,bkj->ij", "bik,bkj->k", "bik,ckj->bicj"
    a, b = normal((5, 11, 14), (5, 14, 9))
    for formula, found in zip(formulas, alone(lambda *x: [jnp.einsum(f, *x) for f in formulas])(a, b), strict=True):
        close(found, np.einsum(formula, a, b), 1e-12)


def test_a_loop_reuses_its_transposed_constants():
    def in_loops(x, a, b):
        x = lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x @ a.T) @ a + jnp.tanh(x @ b[1].T) @ b[0].T, x)
        return [lax.fori_loop(0, 2, lambda i, x: jnp.tanh(x @ b[i].T + x @ a.T), x)]

    x, a, b = normal((24, 40), (40, 40), (2, 40, 40))
    close(alone(in_loops)(x, a / 9, b / 9), jax.jit(in_loops)(x, a / 9, b / 9), 1e-12)


def test_threads_change_no_bit(monkeypatch):
    a, b, c = normal((256, 190), (190, 128), (256, 128), dtype="float32")
    shared = alone(layouts)(a, b, c)
    monkeypatch.setattr(products, "_LEAST_SHARE", 2**60)
    for found, by_one in zip(shared, alone(layouts)(a, b, c), strict=True):
        close(found, a.astype(float) @ b, 1e-4)
        close(found, by_one, 0)


CONVOLUTIONS = {
    "plain": ((2, 6, 9, 10), (7, 6, 3, 3), {}),
    "strides": ((2, 3, 11, 10), (5, 3, 4, 2), {"window_strides": (2, 3), "padding": [(2, 0), (-1, 1)]}),
    "dilations": ((1, 4, 7, 6), (4, 4, 2, 3), {"lhs_dilation": (2, 1), "rhs_dilation": (3, 2)}),
    "groups": ((2, 6, 8, 8), (9, 2, 3, 3), {"feature_group_count": 3}),
    "depthwise": ((1, 8, 9, 9), (8, 1, 3, 3), {"feature_group_count": 8}),
    "channels last": ((2, 9, 8, 5), (3, 3, 5, 12), {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}),
    "one long kernel": ((1, 1, 200), (1, 1, 45), {"window_strides": (1,), "padding": [(22, 22)]}),
    "volume": ((1, 2, 5, 6, 7), (3, 2, 3, 3, 3), {"window_strides": (1, 1, 1), "padding": "VALID"}),
    "no room": ((1, 2, 2, 9), (3, 2, 3, 3), {"padding": "VALID"}),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=slow if i > 3 else ()) for i, x in enumerate(CONVOLUTIONS)])
def test_a_convolution_and_its_gradients(name):
    *shapes, options = CONVOLUTIONS[name]
    options = {"window_strides": (1, 1), "padding": [(1, 1), (1, 1)]} | options

    def with_gradients(x, kernel):
        y, pull = jax.vjp(lambda *x: lax.conv_general_dilated(*x, **options), x, kernel)
        return [y, *pull(jnp.sin(y))]

    members = normal(*((3, *shape) for shape in shapes))
    forms = alone(with_gradients)(*(x[0] for x in members)), batched(with_gradients, 4)(*members)
    for single, rows, expected in zip(*forms, jax.vmap(with_gradients)(*members), strict=True):
        close(single, expected[0], 1e-11)
        close(rows, expected, 1e-11)
