"""Solves of each kind through XLA's compiler for an H100. `make test-cuda` brings that compiler."""

import importlib.util

import jax
import numpy as np
import pytest

from benchmarks.h100 import as_on_a_gpu, compiled_text
from tests.native.spread import SOLVES

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="It needs JAX's CUDA plugin.")


@pytest.mark.parametrize("name", SOLVES)
def test_a_solve_and_a_batch_of_gradients_compile_and_hold_nothing_of_the_cpu(name):
    def both(rates):
        return SOLVES[name](rates[0]), jax.vmap(jax.grad(SOLVES[name]))(rates)

    with jax.enable_x64(False), as_on_a_gpu():
        text = compiled_text(both, np.ones(64, np.float32))
    assert " while(" in text
    assert not any(x in text for x in ('target="odesolve', "lapack", "python_cpu", "python_gpu", "xla_cpu"))
