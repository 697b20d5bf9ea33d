"""Running a function of arrays through the compiler, in each of its forms. XLA is the reference."""

import contextlib
import copy
from unittest import mock

import jax
import numpy as np
import pytest

from odesolve._native import call, target
from odesolve._native.batches import Members, call_members

needs_native = pytest.mark.skipif(
    jax.default_backend() != "cpu" or not target.host().vector_bytes, reason="The native back end cannot run here."
)


def alone(fn):
    """`fn` gives a list of arrays."""
    return jax.jit(lambda *x: call.call(jax.make_jaxpr(fn)(*x), list(x)))


def batched(fn, lanes, refills=False):
    def run(*arrays):
        closed = jax.make_jaxpr(lambda _, *x: fn(*x))(True, *(x[0] for x in arrays))
        return call_members(closed, list(arrays), Members(arrays[0].shape[:1], [[True]] * len(arrays)), lanes, refills)

    return jax.jit(run)


@contextlib.contextmanager
def vectors_of(size):
    """LLVM splits vectors that are wider than the processor's, so every width runs anywhere."""
    pretended = copy.copy(target.host())
    vars(pretended)["vector_bytes"] = size
    with mock.patch.object(call, "host", lambda: pretended):
        yield


def same(got, expected, ulps=0, name="", signed_zeros=True):
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), name
    if got.dtype.kind not in "fc":
        return np.testing.assert_array_equal(got, expected, name)
    limits = np.finfo(got.dtype)
    np.testing.assert_allclose(got, expected, ulps * limits.eps, 4 * limits.tiny * (ulps > 0), err_msg=name)
    if signed_zeros and got.dtype.kind == "f":
        zeros = (got == 0) & (expected == 0)
        np.testing.assert_array_equal(np.signbit(got) & zeros, np.signbit(expected) & zeros, f"{name}: sign of zero")
