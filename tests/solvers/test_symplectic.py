"""The structure-preserving methods."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import odesolve as ode
from tests.common import close, each, name_of, spiral, spiral_solution

ORDERS = {"SemiImplicitEuler": 1, "Verlet": 2, "Yoshida4": 4, "Yoshida6": 6, "KahanLi8": 8}
SOLVERS = [getattr(ode, name)() for name in ORDERS]
KEPLER = ode.ODETerm(lambda t, p, args: p), ode.ODETerm(lambda t, q, args: -q / jnp.sum(q**2) ** 1.5)
PERIHELION = np.array([0.5, 0]), np.array([0, np.sqrt(3)])  # Eccentricity 1/2, energy −1/2, period 2π.
DRIVEN = ode.ODETerm(lambda t, p, k: p * (1 + t / 4)), ode.ODETerm(lambda t, q, k: jnp.cos(2 * t) - k * jnp.sin(q))


def driven(t0, t1, ts=None):
    def field(t, y):
        return [y[1] * (1 + t / 4), np.cos(2 * t) - 2 * np.sin(y[0])]

    return solve_ivp(field, (t0, t1), [1, 0], "DOP853", ts, rtol=3e-14, atol=1e-15).y


@each(*SOLVERS, quick=("Verlet", "Yoshida6"))
def test_order_in_both_directions_with_time_in_both_terms(solver):
    order = ORDERS[name_of(solver)]
    for t0, t1 in ((0, 3), (3, 0)):
        steps = np.array([1, 2]) * (10 if order == 8 else 40 if order > 1 else 400)
        found = [np.ravel(ode.diffeqsolve(DRIVEN, solver, t0, t1, (t1 - t0) / n, (1.0, 0.0), 2.0).ys) for n in steps]
        errors = np.linalg.norm(found - driven(t0, t1)[:, -1], axis=1)
        assert abs(np.log2(errors[0] / errors[1]) - order) < 0.2


@each(*SOLVERS, quick=("Yoshida4",))
def test_energy_is_bounded_over_100_000_kepler_steps(solver):
    def energy(t, y, args):
        return jnp.sum(y[1] ** 2) / 2 - 1 / jnp.linalg.norm(y[0])

    step = 0.2 if solver.order(None) == 8 else 0.03
    saveat = ode.SaveAt(steps=True, fn=energy)
    solution = ode.diffeqsolve(KEPLER, solver, 0, step * 1e5, step, PERIHELION, saveat=saveat, max_steps=100_000)
    errors = abs(solution.ys + 0.5)
    assert solution.stats["num_steps"] == 100_000
    assert errors.max() < min(1.05 * errors[:5000].max(), 20 * step ** solver.order(None))


@each(*SOLVERS, quick=("SemiImplicitEuler", "Yoshida4"))
def test_the_map_keeps_area_and_its_gradient_is_right(solver):
    def flow(y):
        return jnp.concatenate(ode.diffeqsolve(DRIVEN, solver, 0, 3, 0.3, (y[0], y[1]), 2.0).ys)

    y = np.array([1.0, 0.2])
    jacobian = jax.jacrev(flow)(y)
    close(np.linalg.det(jacobian), 1, 1e-13)
    close(jacobian.T, [(flow(y + d) - flow(y - d)) / 2e-6 for d in 1e-6 * np.eye(2)])


@pytest.mark.parametrize(("solver", "tolerance"), [(ode.Yoshida4(), 1e-4), (ode.KahanLi8(), 1e-12)], ids=name_of)
def test_saving_between_steps_keeps_the_order(solver, tolerance):
    ts = np.linspace(0, 3, 8)
    solution = ode.diffeqsolve(DRIVEN, solver, 0, 3, 0.05, (1.0, 0.0), 2.0, saveat=ode.SaveAt(ts=ts, dense=True))
    close(solution.ys, driven(0, 3, ts), tolerance)
    close(solution.evaluate(ts), driven(0, 3, ts), 1e-4)
    assert solution.stats["num_vf_evals"] == 60 * {"Yoshida4": 3, "KahanLi8": 17}[name_of(solver)]


def test_the_force_is_renewed_after_an_impulse():
    terms = ode.ODETerm(lambda t, p, args: p), ode.ODETerm(lambda t, q, args: -q)
    impulses = ode.Impulses([1.0], lambda i, t, y, args: (y[0] + 1, y[1]))
    q, _ = ode.diffeqsolve(terms, ode.Yoshida4(), 0, 2, 0.01, (1.0, 0.0), impulses=impulses).ys
    close(q, np.cos(2) + np.cos(1))


@pytest.mark.parametrize("solver", [ode.LeapfrogMidpoint(), ode.ReversibleHeun()], ids=name_of)
def test_two_step_methods_have_order_two(solver):
    for t0, t1 in ((0.0, 1.0), (1.0, 0.0)):
        ends = [
            ode.diffeqsolve(ode.ODETerm(spiral), solver, t0, t1, (t1 - t0) / n, spiral_solution(t0)).ys[0]
            for n in (100, 200)
        ]
        errors = np.linalg.norm(np.array(ends) - spiral_solution(t1), axis=1)
        assert abs(np.log2(errors[0] / errors[1]) - 2) < 0.2
