"""Operations on whole arrays against XLA, at sizes that stay in registers and sizes that need loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from odesolve._native.kernel import build
from odesolve._native.target import host
from tests.native.harness import alone, batched, needs_native

pytestmark = needs_native
ORDER = np.array([2, 0, 0, -1, 1])


def dominant(a):
    return a + len(a) * jnp.eye(len(a), dtype=a.dtype)[::-1]


def everywhere(mode):
    def operation(a, x, i):
        places = jnp.stack([i, i + 1, -i, i, 1 - i, 2])
        written = [a.at[places].add(x, mode=mode), x.at[places].mul(x[0], mode=mode), a.at[i, 1].set(0, mode=mode)]
        return [*written, a.at[:, places].get(mode=mode), a.at[places, places[::-1]].get(mode=mode)]

    return operation


def keys(a, x, i):
    key = jax.random.fold_in(jax.random.key(i), 3)
    first, second = jax.random.split(key)
    drawn = jax.random.bits(first, a.shape), jax.random.uniform(second, x.shape), jax.random.normal(key, x.shape)
    return [*drawn, jax.random.key_data(jax.random.split(key, 3)[i % 3]), jax.random.randint(key, (), 0, 9)]


def triangular(a, x, i):
    flags = [
        (True, True, False, False),
        (True, False, True, True),
        (False, True, True, False),
        (False, False, False, True),
    ]
    names = "left_side", "lower", "transpose_a", "unit_diagonal"
    matrix = a / len(a) + jnp.eye(len(a))
    return [lax.linalg.triangular_solve(matrix, a, conjugate_a=f[2], **dict(zip(names, f, strict=True))) for f in flags]


# Each takes a square matrix, a vector and an index that may be out of range.
OPERATIONS = {
    "views": lambda a, x, i: [
        a.T[::-1, 1::2] * 2,
        a.reshape(-1)[1:] + 1,
        jnp.tile(x, (2, 2)),
        (a + x[:, None]).T.ravel(),
    ],
    "runs": lambda a, x, i: [
        (a * np.arange(a.size).reshape(a.shape))[None, :, None, :, None] + 1,
        jnp.stack([a, -a]) * x[:2, None, None] + a,
        a[1:] - a[:-1] * jnp.arange(len(a)),
        a[::-1, ::-1] + a,
        lax.dynamic_update_slice(jnp.stack([a, a]), 2 * a[None], (i, 0 * i, 0 * i)),
        lax.pad(2 * a, x[0], [(1, 2, 0), (0, 0, 0)]),
    ],
    "joins": lambda a, x, i: [
        jnp.vstack([a, x, a[:0]]),
        jnp.stack([x, -x], 1),
        jnp.roll(a, 1, 1),
        *jnp.split(a, [1, 1]),
    ],
    "pads": lambda a, x, i: [lax.pad(a, x[0], [(1, 2, 1), (-1, 1, 0)]), lax.pad(x, x[1], [(-3, -1, 2)])],
    "slices": lambda a, x, i: [a[i], a[:, i], lax.dynamic_slice(a, (i, -i), (2, 2)), lax.dynamic_slice(x, (i,), (2,))],
    "updates": lambda a, x, i: [
        lax.dynamic_update_slice(a, a[1:, :2], (i, i)),
        lax.dynamic_update_index_in_dim(a, x, i, 1),
        a,
    ],
    "static": lambda a, x, i: [
        x[ORDER],
        a[ORDER, ORDER],
        x.at[ORDER].add(x[0]),
        a.at[0].set(x).at[1:, 1].subtract(x[1:]),
    ],
    "fill": everywhere("fill"),
    "clip": everywhere("clip"),
    "batched indices": lambda a, x, i: [jax.vmap(lambda row, j: row.at[j].add(row[-j]))(a, i + jnp.arange(len(a)))],
    "sums": lambda a, x, i: [a.sum(), a.sum(0), (a * a).sum(1), a[:, :0].sum(1), jnp.stack([a, -2 * a]).sum((0, 2))],
    "products": lambda a, x, i: [
        a @ x,
        x @ a,
        a @ a,
        a.T @ a[:, :2],
        x @ x,
        jnp.einsum("ij,ij->j", a, a),
        jnp.tensordot(x, a[:2], 0),
    ],
    "cumulative": lambda a, x, i: [jnp.cumsum(a, 1), lax.cumprod(x, reverse=True), jnp.polyval(x[:3], a)],
    "stencils": lambda a, x, i: [
        jnp.convolve(x, a[0, :3], "same"),
        lax.conv_general_dilated(a[None, None], a[None, None, :2, :2], (2, 1), [(1, -1), (0, 2)], (2, 1), (1, 2)),
        lax.conv_general_dilated(a[None], a[:2, :, None], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")),
    ],
    "solves": lambda a, x, i: [jnp.linalg.solve(dominant(a), x), *lax.linalg.lu(dominant(a)[:, 1:])],
    "triangular": triangular,
    "cholesky": lambda a, x, i: [
        jnp.linalg.cholesky(a @ a.conj().T + jnp.eye(len(a))),
        jnp.linalg.cholesky(-a @ a.conj().T).real,
    ],
}
REAL_OPERATIONS = {
    "extremes": lambda a, x, i: [a.max(), a.min(0), a.argmax(1), a.argmin(), (a > 0).all(1), (a > 0.9).any(), x.prod()],
    "NaN": lambda a, x, i: [f(a.at[1, i].set(np.nan), 1) for f in (jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.sort)],
    "ordered": lambda a, x, i: [
        jnp.argsort(jnp.round(2 * x)),
        lax.cummax(a),
        lax.cumlogsumexp(x),
        x.at[ORDER].max(x[1]),
        a.at[i].min(x),
    ],
    "tables": lambda a, x, i: [jnp.interp(a, jnp.sort(x), x), jnp.searchsorted(jnp.sort(x), a[0])],
    "random": keys,
    "derivatives": lambda a, x, i: [
        jax.jacfwd(lambda x: jnp.arcsin(x / 2) * x[i])(x),
        jax.grad(lambda a: jnp.tanh(a @ x).max())(a),
    ],
}


def check(operation, size, dtype):
    random = np.random.default_rng(size)
    a, x = (
        random.uniform(-1, 1, (*shape, 2)) @ [1, 1j if dtype is complex else 0]
        for shape in ((7, size, size), (7, size))
    )
    operands = a, x, np.array([1, 0, size - 1, size, -size - 1, 2**31 - 1, -(2**31)], np.int32)
    members = list(zip(*operands, strict=True))
    reference, single = jax.jit(operation), alone(operation)
    in_lanes = batched(operation, 4)(*operands)
    for i, member in enumerate(members):
        for expected, got, rows in zip(reference(*member), single(*member), in_lanes, strict=True):
            for found in (got, rows[i]):
                assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
                np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("size", [21, *(pytest.param(x, marks=pytest.mark.slow) for x in (3, 7, 150))])
@pytest.mark.parametrize("name", OPERATIONS | REAL_OPERATIONS)
def test_real(name, size):
    size = min(size, 60) if name == "NaN" else size  # For more, XLA calls a library whose `max` drops NaN.
    check((OPERATIONS | REAL_OPERATIONS)[name], size, float)


def test_arithmetic_on_whole_arrays_is_one_loop_whatever_their_shape():
    def loops(shape):
        closed = jax.make_jaxpr(lambda x, y: [jnp.tanh(x) * y + 1])(*np.ones((2, *shape)))
        return build(closed, host()).text.count(" phi i64 ")

    assert loops((50, 7, 1, 7, 3)) == loops((7350,)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 13])
@pytest.mark.parametrize("name", OPERATIONS)
def test_complex(name, size):
    def operation(*operands):
        return OPERATIONS[name](*operands)[:: 2 if name in ("fill", "clip") else 1]  # No rule multiplies in a scatter.

    check(operation, size, complex)
