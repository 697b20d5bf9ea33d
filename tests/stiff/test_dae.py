"""Constant mass matrices, and DAEs of index 1."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import odesolve as ode
from tests.common import close, decay, each, paired, solve

TAKERS = ode.Rodas5P(), ode.Radau5(), ode.BDF()
MIXING = np.array([[1.0, 2.0], [-3e-9, 1e-9]]), np.array([[0.6, 0.8], [-0.8, 0.6]])


def semi_explicit(t, y, k):
    """x′ = −z and z³ + z = (kx)³ + kx, so z = kx."""
    x, z = y
    return jnp.stack([-z, z**3 + z - (k * x) ** 3 - k * x])


@paired(solver=[ode.Rodas4(), *TAKERS], form=["diagonal", "full"])
def test_an_inconsistent_start_is_corrected_differentiably(solver, form):
    rows, columns = MIXING if form == "full" else (np.eye(2),) * 2

    def saved(p):
        x0, guess, k, m = p
        mass = jnp.stack([m, 0])
        mass = rows @ jnp.diag(mass) @ columns if form == "full" else mass
        term = ode.ODETerm(lambda t, y, k: rows @ semi_explicit(t, columns @ y, k), mass_matrix=mass)
        y0, saveat = columns.T @ jnp.stack([x0, guess]), ode.SaveAt(t0=True, ts=[0.4], t1=True)
        return solve(term, 0, 1, y0, k, solver=solver, saveat=saveat).ys @ columns.T

    def exact(p):
        x0, _, k, m = p
        return x0 * jnp.exp(-k / m * jnp.array([0, 0.4, 1]))[:, None] * jnp.stack([1, k])

    p, weights = np.array([1.5, -40.0, 0.7, 2.0]), np.cos(np.arange(6.0)).reshape(3, 2)
    (value, pull), (true_value, true_pull) = jax.vjp(saved, p), jax.vjp(exact, p)
    close(value, true_value)
    close(pull(weights), true_pull(weights), 1e-6)


@paired(
    quick=0,
    solver=[*TAKERS, ode.HalfSolver(ode.Rodas4())],
    mass=[np.array([[2.0, 1.0], [0.5, -3.0]]), np.array([2j, 1 + 1j])],
)
def test_a_regular_mass_matrix_backwards(solver, mass):
    matrix, y0 = np.array([[-1.0, 2.0], [0.0, 3.0]]), np.array([1.0, 2.0], mass.dtype)
    term, saveat = ode.ODETerm(lambda t, y, _: matrix @ y, mass_matrix=mass), ode.SaveAt(t0=True, t1=True)
    ys = solve(term, 1, 0, y0, solver=solver, saveat=saveat).ys
    np.testing.assert_array_equal(ys[0], y0)
    close(ys[1], scipy.linalg.expm(-np.linalg.solve(mass if mass.ndim == 2 else np.diag(mass), matrix)) @ y0)


@each(*TAKERS)
def test_algebraic_components_jump_with_the_field(solver):
    def final(at):
        term = ode.ODETerm(lambda t, y, at: semi_explicit(t, y, jnp.where(t < at, 1, 3)), mass_matrix=[1, 0])
        controller = ode.PIDController(1e-9, 1e-9, jump_ts=at[None])
        return solve(term, 0, 1, np.ones(2), at, solver=solver, controller=controller).ys[0, 1]

    at = np.array([0.3, 0.6])
    close(jax.vmap(jax.value_and_grad(final))(at), np.array([[3], [6]]) * np.exp(2 * at - 3), 1e-6)


@each(*TAKERS)
def test_a_dae_of_no_length(solver):
    term = ode.ODETerm(semi_explicit, mass_matrix=[1, 0])
    got = jax.value_and_grad(lambda p: solve(term, 0.0, p[1], p[0] * np.ones(2), 2.0, solver=solver).ys[0, 1])
    close(np.hstack(got(np.array([1.0, 0.0]))), [2, 2, -4], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [ode.BDF(), ode.Rodas4P()], ids=["BDF", "Rodas4P"])
def test_boundary_conditions_as_constraints_on_a_sparse_system(solver):
    x, mass = np.linspace(0, 1, 201), np.pad(np.ones(199), 1)

    def field(t, u, k):
        return jnp.concatenate([u[:1], k * 200**2 * jnp.diff(u, 2), u[-1:] - k])

    def middle(k):
        term = ode.ODETerm(field, mass_matrix=mass, jacobian_sparsity="auto")
        return solve(term, 0, 0.1, np.sin(np.pi * x) + mass * k * x, k, solver=solver).ys[0, 100]

    def exact(k):
        return jnp.exp(-0.1 * k * (400 * np.sin(np.pi / 400)) ** 2) + k / 2

    close(jax.value_and_grad(middle)(1.0), jax.value_and_grad(exact)(1.0), 1e-6)


def test_a_constraint_that_cannot_be_solved_is_named():
    term = ode.ODETerm(lambda t, y, _: jnp.stack([y[1], y[1] ** 2 + 1]), mass_matrix=[1, 0])
    sol = solve(term, 0, 1, np.array([1.0, 0.3]), solver=ode.Rodas4(), throw=False)
    assert sol.result == ode.RESULTS.inconsistent_constraints
    np.testing.assert_array_equal(sol.ys[0], [1.0, 0.3])
    with pytest.raises(Exception, match="The fault is in equation 1,"):
        solve(term, 0, 1, np.array([1.0, 0.3]), solver=ode.Rodas4())


@pytest.mark.parametrize(
    "solver",
    [ode.Tsit5(), ode.Euler(), ode.Kvaerno5(), ode.Rosenbrock23(), ode.AutoSwitch(), ode.HalfSolver(ode.Heun())],
)
def test_other_solvers_say_which_take_a_mass_matrix(solver):
    term = ode.ODETerm(decay, mass_matrix=[2.0])
    with pytest.raises(ValueError, match=r"`mass_matrix`.*Rodas5P.*Radau5.*BDF"):
        solve(term, 0, 1, np.ones(1), 1.0, solver=solver)
    with pytest.raises(ValueError, match="`mass_matrix`"):
        solver.step(term, 0.0, 1.0, np.ones(1), 1.0, None, False)


@pytest.mark.parametrize("mass", [2.0, np.ones((2, 3)), np.eye(3), [1, np.nan], [1j, 1], lambda t: np.eye(2), "eye"])
def test_a_bad_mass_matrix_is_named(mass):
    with pytest.raises(ValueError, match="`mass_matrix`"):
        solve(ode.ODETerm(decay, mass_matrix=mass), 0, 1, np.ones(2), 1.0, solver=ode.BDF())
