"""Real kernels, compiled for ARM processors. Where LLVM cannot do that, it aborts the process."""

import re

import jax
import numpy as np
import pytest

from odesolve._native import call, objects, runtime, target
from tests.native.harness import needs_native
from tests.native.spread import SOLVES

pytestmark = [needs_native, pytest.mark.slow]

PROCESSORS = [
    *(target.Target("arm64-apple-darwin", f"apple-m{x}", "") for x in (1, 2, 4)),
    target.Target("aarch64-unknown-linux-gnu", "neoverse-v2", ""),
]
# LLVM calls these only where the system is known to have them.
OF_THE_SYSTEM = "bzero", "sincos", "sincosf", "__sincos_stret", "__sincosf_stret"


def called_symbols(text, processor):
    target.llvm().initialize_all_targets()
    target.llvm().initialize_all_asmprinters()
    assembly = (machine := processor.machine()).emit_assembly(objects.optimised(text, machine))
    called = set(re.findall(r"^\s+bl?\s+([\w.]+)$", assembly, re.M)) - set(re.findall(r"^([\w.]+):", assembly, re.M))
    return {x.removeprefix("_") for x in called}


@pytest.mark.parametrize("name", SOLVES)
def test_a_batch_of_gradients_compiles_and_calls_only_what_the_runtime_looks_for(name, monkeypatch):
    texts, dtype = [], np.float32 if name in ("a network", "noise") else np.float64
    monkeypatch.setattr(call, "host", lambda: PROCESSORS[0])
    monkeypatch.setattr(call, "compiled", texts.append)
    with jax.enable_x64(dtype is np.float64):
        jax.jit(jax.vmap(jax.value_and_grad(SOLVES[name]))).lower(np.ones(64, dtype))
    assert texts
    place = list(SOLVES).index(name)
    for processor in PROCESSORS if name == "a table" else [PROCESSORS[place % 3], PROCESSORS[3]]:
        for text in texts:
            assert called_symbols(text, processor) <= {*target.SYMBOLS, *OF_THE_SYSTEM}


@pytest.mark.parametrize("processor", PROCESSORS, ids=lambda x: x.cpu)
def test_the_runtime_compiles(processor):
    assert "sigaction" in called_symbols(runtime.text_of_runtime(), processor)
