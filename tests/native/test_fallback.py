"""Whatever keeps the native back end from starting costs speed, and never a solve or an import."""

import pytest

from tests.common import run_in_child
from tests.native.harness import needs_native

pytestmark = [needs_native, pytest.mark.slow]

_PATCH_RUNTIME = """
from odesolve._native import runtime
text = runtime.text_of_runtime()
assert {0!r} in text
runtime.text_of_runtime = lambda: text.replace({0!r}, {1!r})
"""
FAULTS = {
    "a refused version": (_PATCH_RUNTIME.format("<i32 0, i32 3, i32 0>", "<i32 9, i32 3, i32 0>"), "version"),
    "a missing symbol": (_PATCH_RUNTIME.format("@lgammaf", "@absent"), "RuntimeError"),
    "no JIT": ("import llvmlite.binding as llvm; llvm.create_lljit_compiler = lambda **_: 1 / 0", "ZeroDivisionError"),
    "no LLVM": ("import sys; sys.modules['llvmlite.binding'] = None", "llvmlite"),
    "a lost hook": ("import jax; del jax.interpreters.partial_eval.trace_to_jaxpr_nounits", "trace_to_jaxpr_nounits"),
    "a changed hook": ("import jax; jax.ffi.ffi_lowering = lambda name, more: None", "more"),
}
SOLVES = """
def final(k):
    return ode.diffeqsolve(ode.ODETerm(lambda t, y, k: -k * y), ode.Tsit5(), 0, 1, 0.1, 1.0, k).ys[0]

rates = np.array([1, 2], np.float32)
np.testing.assert_allclose(ode.solve_ivp(lambda t, y: -y, (0, 1), [1], "RK45", rtol=1e-6).y[0, -1], 1 / np.e, 1e-5)
np.testing.assert_allclose(jax.vmap(jax.grad(final))(rates), -np.exp(-rates), 1e-5)
"""


@pytest.mark.parametrize("name", FAULTS)
def test_xla_takes_over_with_one_warning(name):
    fault, cause = FAULTS[name]
    printed = run_in_child(f"""{fault}
import warnings, jax, numpy as np, odesolve as ode
warnings.simplefilter("always")
warnings.showwarning = lambda message, kind, file, *_: print(message, file)
assert jax.numpy.ones(2).sum() == 2
print("imported")
{SOLVES}
try:
    with ode.backend("native"):
        final(1.0)
except ValueError as error:
    print(error)
""")
    first, warning, error = printed.splitlines()
    assert first == "imported"
    assert warning.startswith("odesolve uses XLA") and cause in warning and "site-packages" not in warning
    assert error.startswith("The native back end cannot") and cause in error


def test_a_cached_kernel_that_cannot_be_loaded_is_left_to_xla(tmp_path, monkeypatch):
    monkeypatch.setenv("ODESOLVE_CACHE", str(tmp_path))
    solve = "from odesolve import solve_ivp; print(solve_ivp(lambda t, y: -y, (0, 1), [1], 'RK45').y[0, -1].round(3))"
    assert run_in_child(solve) == run_in_child(f"{FAULTS['no JIT'][0]}\n{solve}") == "0.368\n"


def test_the_package_alone_can_be_imported_again_before_jax():
    run_in_child(f"""
import sys, odesolve
del sys.modules["odesolve"]
import odesolve as ode, jax, numpy as np
{SOLVES}""")


def test_importing_starts_nothing_and_can_be_done_again():
    run_in_child(f"""
import importlib, sys, warnings, jax, numpy as np, odesolve as ode
warnings.simplefilter("error")
assert "llvmlite.binding" not in sys.modules
{SOLVES}
first, ode = final, importlib.reload(ode)
for name in [x for x in sys.modules if x.partition(".")[0] == "odesolve"]:
    del sys.modules[name]
import odesolve as ode
with ode.backend("native"):
    exec({SOLVES!r})
""")
