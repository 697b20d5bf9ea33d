"""Stochastic, controlled and Hamiltonian programs, run with both libraries on one path."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import odesolve
from tests.stochastic.equations import Y0, drift, equation, tree


class Shared(diffrax.AbstractBrownianPath):
    t0: float = 0.0
    t1: float = 1.0
    levy_area: type = eqx.field(default=diffrax.SpaceTimeTimeLevyArea, static=True)

    def evaluate(self, t0, t1=None, left=True, use_levy=False):
        area = tree().evaluate(t0, t1, use_levy=True)
        return self.levy_area(area.dt, area.W, area.H, area.K) if use_levy else area.W


def agree(program, tolerance=1e-10):
    ours, theirs = (program(lib) for lib in (odesolve, diffrax))
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    np.testing.assert_allclose(ravel_pytree(ours)[0], ravel_pytree(theirs)[0], tolerance, tolerance)


SOLVERS = {
    "general": "Euler EulerHeun ReversibleHeun SPaRK",
    "commutative": "ItoMilstein",
    "additive": "ShARK",
    "langevin": "ALIGN ShOULD QUICSORT",
}


@pytest.mark.parametrize(
    ("noise", "name"),
    [
        pytest.param(noise, name, marks=() if name in ("SPaRK", "ShOULD") else pytest.mark.slow)
        for noise, names in SOLVERS.items()
        for name in names.split()
    ],
)
def test_sde_solvers(noise, name):
    def program(lib):
        terms, y0 = equation(noise, tree() if lib is odesolve else Shared(), lib)
        solver, saveat = getattr(lib, name)(), lib.SaveAt(steps=True)
        if noise == "commutative":  # Diffrax's Milstein methods take no operator.
            terms = lib.MultiTerm(
                terms.terms[0], lib.ControlTerm(lambda t, y, _: jnp.diag(jnp.cos(y)), terms.terms[1].control)
            )
        ys = lib.diffeqsolve(terms, solver, 0, 1, 0.125, y0, saveat=saveat, max_steps=8).ys
        error = solver.step(terms, 0.0, 0.5, y0, None, solver.init(terms, 0.0, 0.5, y0, None), False)[1]
        return ys, error, solver.strong_order(terms), solver.error_order(terms)

    # Diffrax cuts the series for Langevin's coefficients short, and rounding may differ in single-precision samples.
    agree(program, 1e-6)


@pytest.mark.parametrize("name", ["SemiImplicitEuler", "LeapfrogMidpoint"])
def test_deterministic_solvers(name):
    def program(lib):
        terms, y0 = lib.ODETerm(drift), jnp.asarray(Y0)
        terms, y0 = ((terms, terms), (y0, -y0)) if name == "SemiImplicitEuler" else (terms, y0)
        return lib.diffeqsolve(terms, getattr(lib, name)(), 1, 0, -0.125, y0, saveat=lib.SaveAt(ts=[0.7, 0.0])).ys

    agree(program)


TS = jnp.array([0, 0.5, 1.1, 2, 2.2, 3, 4.5, 5])
DATA = jnp.stack([TS, jnp.sin(TS), jnp.cos(TS)], axis=1).at[(0, 1, 3, 5, 7), (1, 2, 1, 2, 2)].set(np.nan)


@pytest.mark.parametrize("filled", [False, True])
def test_interpolation_of_missing_values(filled):
    def program(lib):
        ys, start = {"x": DATA}, {"x": jnp.array([0.0, 0.3, 1.0])} if filled else None
        options = {"fill_forward_nans_at_end": filled, "replace_nans_at_start": start}
        return (
            lib.linear_interpolation(TS, ys, **options),
            lib.rectilinear_interpolation(TS, ys, start),
            lib.backward_hermite_coefficients(TS, ys, deriv0=start, **options),
        )

    agree(program)


@pytest.mark.slow
@pytest.mark.parametrize(("adjoint", "as_ode"), [("RecursiveCheckpointAdjoint", True), ("BacksolveAdjoint", False)])
def test_neural_cde_gradient(adjoint, as_ode):
    def program(lib):
        options = {"fill_forward_nans_at_end": True, "replace_nans_at_start": DATA[0].at[1].set(0)}
        path = lib.CubicInterpolation(TS, lib.backward_hermite_coefficients(TS, DATA, **options))

        def loss(weights):
            term = lib.ControlTerm(lambda t, y, weights: jnp.tanh(weights @ y), path)
            term, how = term.to_ode() if as_ode else term, getattr(lib, adjoint)()
            return lib.diffeqsolve(term, lib.Tsit5(), 0, 5, 0.125, jnp.asarray(Y0), weights, adjoint=how).ys.sum()

        return jax.value_and_grad(loss)(jax.random.normal(jax.random.key(1), (2, 3, 2)) / 2)

    agree(program, 1e-8)
