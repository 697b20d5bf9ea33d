"""Concentrations that an error takes below zero, where their equations would run away."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from tests.common import close, each, solve

STIFF = ode.BDF(), ode.Rodas5P(), ode.Radau5(), ode.Kvaerno5(), ode.KenCarp4(), ode.AutoSwitch()
LOOSE = ode.PIDController(1e-3, 1e-6)
ROBERTSON_AT_1E11 = [0.2083340149701255e-7, 0.8333360770334713e-13, 0.9999999791665050]  # Mazzia and Magherini.


def robertson(t, y, _=None):
    first, second = 0.04 * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
    return jnp.stack([-first, first - second, second])


@pytest.mark.parametrize("method", ["BDF", *(pytest.param(x, marks=pytest.mark.slow) for x in ("Radau", "LSODA"))])
def test_robertson_in_solve_ivp(method):
    for rtol, atol in [(1e-3, 1e-6), (1e-2, 1e-4), (1e-4, 1e-6), (1e-6, 1e-6), (1e-3, 1e-5)]:
        result = ode.solve_ivp(robertson, (0, 1e11), [1, 0, 0], method, rtol=rtol, atol=atol)
        assert result.success
        close(result.y[:, -1], ROBERTSON_AT_1E11, 0, 10 * atol)
    result = ode.solve_ivp(robertson, (0, 1e11), [1, 0, 0], method)
    close(result.y[:, -1], ROBERTSON_AT_1E11, 0, 1e-6)
    close(result.y.sum(0), 1, 1e-9)


@pytest.mark.slow
def test_robertson_as_a_dae():
    def final(atol):
        term = ode.ODETerm(lambda t, y, _: robertson(t, y).at[2].set(y.sum() - 1), mass_matrix=[1, 1, 0])
        controller = ode.PIDController(1e-3, atol)
        return solve(term, 0, 1e11, np.array([1.0, 0, 0]), solver=ode.BDF(), controller=controller).ys[0]

    for atol in np.geomspace(1e-7, 1e-4, 7):
        close(final(jnp.asarray(atol)), ROBERTSON_AT_1E11, 0, 10 * atol)


@pytest.mark.parametrize("method", ["BDF", pytest.param("Radau", marks=pytest.mark.slow)])
def test_a_dimerisation_far_below_the_tolerance_gains_no_mass(method):
    def dimerising(t, y):
        return [-2e9 * y[0] ** 2, 1e9 * y[0] ** 2]

    for end in (1, 100, 1e4):
        result = ode.solve_ivp(dimerising, (0, end), [1e-3, 0], method)
        assert result.success
        assert len(result.t) < 2000
        close(result.y[:, -1], [0, 5e-4], 0, 5e-6)


@each(ode.BDF(), ode.Rodas5P(), ode.Kvaerno5(), quick=["BDF"])
def test_regrowth_from_far_below_the_tolerance(solver):
    """A treatment kills nearly all cells. From a negative error, the logistic equation would blow up."""

    def final(kill):
        def field(t, y, kill):
            return y * (1 - y) - jnp.where(t < 1, kill, 0) * y

        return solve(field, 0, 400, 0.5, kill, solver=solver, controller=LOOSE, saveat=ode.SaveAt(steps=True)).ys

    ys = np.asarray(jax.vmap(final)(np.linspace(20, 60, 16)))
    assert ys.min() > -3e-6
    assert ys[np.isfinite(ys)].max() < 1.01


@each(*STIFF, quick=["Rodas5P"])
def test_components_that_truly_turn_negative(solver):
    """A spiral that grows from far below `atol`, a negative seed, and one that a force takes across zero."""

    def field(t, y, _):
        return jnp.stack([y[0] - 3 * y[1], 3 * y[0] + y[1], y[2], -jnp.exp(-t)])

    controller = ode.PIDController(1e-6, 1e-8, dtmax=0.02)
    found = solve(field, 0, 15, np.array([1e-12, 0, -1e-12, 0]), solver=solver, controller=controller).ys[0]
    close(found, [*(1e-12 * np.exp(15) * np.array([np.cos(45), np.sin(45), -1])), np.exp(-15) - 1], 0.01, atol=0)


@pytest.mark.slow
def test_a_gradient_that_recomputes_a_reflection():
    def final(kill, checkpoints):
        def field(t, y, kill):
            return jnp.stack([y[0] * (1 - y[0]) - jnp.where(t < 1, kill, 0) * y[0], jnp.cos(t)])

        adjoint = ode.RecursiveCheckpointAdjoint(checkpoints)
        return solve(field, 0, 80, np.full(2, 0.5), kill, solver=ode.BDF(), controller=LOOSE, adjoint=adjoint).ys[0, 0]

    kills = np.linspace(20, 60, 8)
    kept, recomputed = (jax.lax.map(jax.value_and_grad(lambda k, n=n: final(k, n)), kills) for n in (None, 5))
    close(kept[0], 1, 1e-2)
    close(recomputed, kept)
