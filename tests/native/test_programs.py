import jax
import numpy as np
import pytest

from odesolve._native import direct, objects, target
from odesolve._native.kernel import build
from tests.native.harness import alone, batched, needs_native, same, vectors_of
from tests.native.programs import program

pytestmark = needs_native


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(i, marks=pytest.mark.slow) for i in range(8, 48))])
def test_a_random_program_agrees_with_xla(seed):
    fn, operands = program(seed)
    with vectors_of([16, 32, 64][seed % 3]):
        reference, single, in_lanes = jax.jit(fn), alone(fn), batched(fn, [4, 8][seed % 2], refills=True)(*operands)
        for i, member in enumerate(zip(*operands, strict=True)):
            for expected, got, rows in zip(reference(*member), single(*member), in_lanes, strict=True):
                same(got, expected, name="alone")
                same(rows[i], expected, name="in lanes")


TARGETS = {
    "AVX2": (target.Target("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma"), "ymm"),
    "AVX-512": (target.Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx2,+fma,+avx512dq"), "zmm"),
    "NEON": (target.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), ".2d"),
    "Apple": (target.Target("arm64-apple-darwin", "apple-m1", "+neon"), ".2d"),
}


@pytest.mark.parametrize("name", TARGETS)
def test_code_for_other_processors_compiles(name):
    (processor, register), (fn, operands) = TARGETS[name], program(1)
    target.llvm().initialize_all_targets()
    target.llvm().initialize_all_asmprinters()
    try:
        machine = processor.machine()
    except RuntimeError:
        pytest.skip("This build of llvmlite lacks the target.")

    def both(x, *others):
        matrix = jax.numpy.outer(x, x[:19]) + 1
        return [jax.numpy.sin(x) ** x + jax.numpy.tanh(x), matrix @ matrix.T, matrix @ x[:19], *fn(*others)]

    kernel = build(jax.make_jaxpr(both)(np.ones(40), *(x[0] for x in operands)), processor)
    assembly = machine.emit_assembly(objects.optimised(direct.with_entry(kernel.text, processor), machine)).lower()
    assert register in assembly and ("fpcr" if register == ".2d" else "ldmxcsr") in assembly


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_long_formula_is_computed_in_vectors(name, dtype):
    """Scalars would go to libm, which is ten times slower."""

    def formulas(x):
        return [jax.numpy.tanh(x) + 1, *(jax.numpy.tanh(x + i).sum(axis) for i, axis in enumerate([0, 1, None], 1))]

    assert "@tanh" not in build(jax.make_jaxpr(formulas)(np.ones((64, 64), dtype)), TARGETS[name][0]).text
