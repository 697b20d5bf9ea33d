"""Why a constant step of an implicit method failed."""

import diffrax
import jax
import jax.numpy as jnp
import optimistix as optx
import pytest

import odesolve as ode
from tests.common import each, terms_for

FIELDS = {
    "no root": lambda y: 1 + y**2,
    "nearly a root": lambda y: 1e20 * y**2,
    "a tiny root": lambda y: -1e20 * y**2,
    "overflowing iterates": jnp.exp,
    "NaN": lambda y: jnp.nan * y,
    "iterates outside the domain": lambda y: -jnp.sqrt(y),
    "linear": lambda y: -y,
}


def field(t, y, index):
    return jax.lax.switch(index, list(FIELDS.values()), y)


def solved(lib, terms, solver, name):
    index = jnp.array(list(FIELDS).index(name))
    return lib.diffeqsolve(terms, solver, 0, 10, 5.0, jnp.array(1.0), index, throw=False)


@each(ode.ImplicitEuler(), ode.Kvaerno3(), ode.KenCarp3(), ode.Radau5(), ode.BDF(), quick=["ImplicitEuler"])
def test_divergence_is_told_from_a_field_that_is_nan(solver):
    terms = terms_for(solver, field)
    for name in ("no root", "nearly a root", "overflowing iterates"):
        assert solved(ode, terms, solver, name).result == ode.RESULTS.nonlinear_divergence, name
    assert solved(ode, terms, solver, "NaN").result == ode.RESULTS.nonfinite


def test_a_root_that_is_approached_as_slowly_is_found():
    sol = solved(ode, ode.ODETerm(field), ode.ImplicitEuler(), "a tiny root")
    assert sol.result == ode.RESULTS.successful
    assert 0 < sol.ys[0] < 1e-7


@pytest.mark.parametrize(
    ("finder", "failure"), [("VeryChord", "nonlinear_divergence"), ("Newton", "nonlinear_max_steps_reached")]
)
@pytest.mark.parametrize("lib", [ode, diffrax], ids=["odesolve", "diffrax"])
def test_the_kind_of_failure_is_diffraxs(lib, finder, failure):
    solver = lib.ImplicitEuler(root_finder=getattr(lib if finder == "VeryChord" else optx, finder)(1e-8, 1e-8))
    expected = {"no root": failure, "overflowing iterates": failure, "NaN": "nonfinite", "linear": "successful"}
    for name, result in expected.items():
        assert solved(lib, lib.ODETerm(field), solver, name).result == getattr(lib.RESULTS, result), name


def test_a_root_finders_failure_names_the_right_argument():
    terms, solver = ode.ODETerm(field), ode.ImplicitEuler(root_finder=optx.Newton(1e-8, 1e-8))
    assert "`root_find_max_steps`" in solved(ode, terms, solver, "no root").message
    assert solved(ode, terms, solver, "iterates outside the domain").result == ode.RESULTS.nonfinite


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float64", 1e-3), ("float64", 1e-6)])
def test_slow_convergence_is_not_taken_for_rounding(dtype, tolerance):
    """The step solves y = 1 − k y², where Newton's iteration halves y until it nears the root, if there is one."""
    solver = ode.ImplicitEuler(root_finder=ode.VeryChord(tolerance, tolerance))
    terms = ode.ODETerm(lambda t, y, k: -k * y**2)

    def step(k):
        return ode.diffeqsolve(terms, solver, 0, 1, 1, jnp.ones((), dtype), jnp.array(k, dtype), throw=False)

    for k in (1e1, 1e2, 1e4, 1e8):
        sol = step(k)
        assert sol.result == ode.RESULTS.successful
        assert sol.ys[0] == pytest.approx(2 / (1 + (1 + 4 * k) ** 0.5), abs=tolerance), k
    assert step(-1e2).result == ode.RESULTS.nonlinear_divergence
