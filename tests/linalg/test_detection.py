"""Detected patterns against the nonzeros of Jacobians at random points."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.sparse import BCOO

from odesolve._linalg.detect import detect_pattern
from odesolve._tracing.closure import closure_convert

ORDER = np.array([3, 3, 0, 7, 11, 5, 2, 2, 9, 1, 0, 4])
BAND = np.eye(12, k=2) + np.eye(12, k=-1)
SPARSE = BCOO.fromdense(BAND, nse=25)

FIELDS = {
    "roll": lambda y: jnp.roll(y, 2) * jnp.exp(y),
    "grid": lambda y: (jnp.diff(jnp.pad(y.reshape(3, 4), ((1, 1), (0, 0)), "edge"), 2, axis=0).T ** 2).ravel(),
    "updates": lambda y: y.at[0].set(1.0).at[2:5].add(y[6:9]).at[np.array([7, 9])].set(y[1]),
    "gather and scatter": lambda y: jax.ops.segment_sum(jnp.sin(y[ORDER]), ORDER[::-1], 12),
    "constant matrix": lambda y: BAND @ y + (y.reshape(4, 3) @ jnp.eye(3, k=1)).ravel() + y @ jnp.diag(jnp.ones(9), 3),
    "sparse matrix": lambda y: SPARSE @ y + 3 * y @ SPARSE,
    "masked sum": lambda y: (BAND * y).sum(axis=1),
    "row sums": lambda y: jnp.repeat(y.reshape(4, 3).sum(axis=1), 3),
    "convolution": lambda y: jnp.convolve(y, np.array([1.0, 0, 0, -2, 1]), "same"),
    "branches": lambda y: (
        jnp.where(y[0] > 0, y[::-1], jax.nn.relu(y)) + lax.cond(y[1] > 0, jnp.sin, lambda y: y[ORDER], y)
    ),
    "dynamic slice": lambda y: lax.dynamic_update_slice(y, lax.dynamic_slice(y, (jnp.array(2) + 1,), (3,)), (8,)),
    "complex": lambda y: jnp.concatenate([(z := lax.complex(y[:6], y[6:]) ** 2).real, z.imag]),
    "opaque": lambda y: jnp.concatenate([jnp.fft.irfft(y[:3], 5) ** 2, y[5:]]),
    "constant": lambda y: jnp.ones(12),
}


@pytest.mark.parametrize("field", FIELDS.values(), ids=FIELDS)
def test_the_pattern_is_exact(field):
    converted, constants = closure_convert(field, np.ones(12))
    seen = np.any(jax.jit(jax.vmap(jax.jacfwd(field)))(np.random.default_rng(0).normal(size=(60, 12))) != 0, axis=0)
    np.testing.assert_array_equal(detect_pattern(converted.jaxpr, constants, 12).matrix.toarray(), seen)


def test_a_large_dense_operation_is_named():
    converted, constants = closure_convert(jnp.cumsum, np.ones(20_000))
    with pytest.raises(ValueError, match="`cumsum`"):
        detect_pattern(converted.jaxpr, constants, 20_000)
