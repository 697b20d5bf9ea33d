import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import odesolve as ode
from tests.common import FAMILIES, close, each, paired, reached, solve

LOOSE = ode.PIDController(1e-3, 1e-6)


def conversion(t, y, k):
    """The root is NaN if the field ever sees a negative amount."""
    rate = k * y[0] / (1e-4 + y[0]) + 0 * jnp.sqrt(jax.lax.stop_gradient(y[0]))
    return jnp.stack([-rate, rate])


@each(*FAMILIES, quick=["Tsit5", "BDF"])
def test_nothing_is_seen_below_zero_and_mass_is_kept(solver):
    times = np.linspace(0, 10, 500)
    saveat = ode.SaveAt(subs=[ode.SubSaveAt(ts=times), ode.SubSaveAt(steps=True)], dense=True)
    solution = solve(
        conversion, 0, 10, np.r_[1.0, 0], 1.0, solver=solver, controller=LOOSE, saveat=saveat, nonnegative=True
    )
    steps = solution.ys[1][np.isfinite(solution.ts[1])]
    for rows in (solution.ys[0], steps, jax.vmap(solution.evaluate)(times)):
        assert rows.min() >= 0
        close(rows.sum(axis=1), 1, 1e-3)
    close(solution.ys[0][-1], [0, 1], 1e-3)


@pytest.mark.parametrize("method", ["RK45", pytest.param("LSODA", marks=pytest.mark.slow)])
def test_in_solve_ivp(method):
    result = ode.solve_ivp(lambda t, y: -y / (1e-4 + y), (0, 10), [1], method, dense_output=True, nonnegative=True)
    assert result.success
    assert min(result.y.min(), result.sol(np.linspace(0, 10, 999)).min()) >= 0
    close(result.y[0, -1], 0, 1e-6)


@paired(solver=[ode.Tsit5(), ode.Rodas5P(), ode.BDF()], mode=[jax.jacrev, jax.jacfwd])
def test_gradients_before_and_after_a_tank_runs_dry(solver, mode):
    def field(t, y, k):
        return k * jnp.sqrt(y[0]) * np.r_[-1, 1]

    def levels(k):
        return solve(field, 0, 3, np.r_[1.0, 0], k, solver=solver, saveat=ode.SaveAt(ts=[1, 3]), nonnegative=True).ys

    close(mode(levels)(1.0), [[-0.5, 0.5], [0, 0]], 1e-4)


def test_the_gradient_in_a_component_that_starts_and_stays_at_zero():
    def last(y0):
        return solve(lambda t, y, args: jnp.stack([-y[0], y[0]]), 0, 1, y0, nonnegative=True).ys[0, 1]

    close(jax.grad(last)(np.zeros(2)), [1 - np.exp(-1), 1], 1e-6)


@pytest.mark.xla
@pytest.mark.slow
def test_the_gradient_of_a_saturated_rate_under_vmap():
    def made(k):
        saveat = ode.SaveAt(ts=[0.5, 10.0])
        return solve(conversion, 0, 10, np.r_[1.0, 0], k, saveat=saveat, nonnegative=True).ys[:, 1]

    ks = np.r_[0.5, 1.0, 1.5]
    left = 1e-4 * scipy.special.wrightomega((1 - ks / 2) / 1e-4 + np.log(1e4))
    close(jax.vmap(jax.jacrev(made))(ks), np.stack([0.5 * left / (1e-4 + left), 0 * ks], axis=1), 1e-5)


def test_a_mask_leaves_the_other_components_free():
    def field(t, y, args):
        return {"amount": -y["amount"] / (1e-4 + y["amount"]), "charge": -1.0}

    mask = {"amount": True, "charge": False}
    ys = solve(field, 0, 10, {"amount": 1.0, "charge": 0.0}, controller=LOOSE, nonnegative=mask).ys
    close((ys["amount"][0], ys["charge"][0]), (0, -10), 1e-6)


def test_a_field_that_drives_a_component_through_zero_is_named():
    def field(t, y, args):
        return np.r_[0.0, -1.0]

    with pytest.raises(eqx.EquinoxRuntimeError, match=r"y\[1\]"):
        solve(field, 0, 2, np.ones(2), nonnegative=True)
    solution = solve(field, 0, 2, np.ones(2), nonnegative=True, throw=False)
    assert solution.result == ode.RESULTS.negative_state
    close(solution.t_reached, 1, 1e-6)


@pytest.mark.parametrize(
    ("y0", "mask", "message"),
    [
        (np.r_[1.0, -1], True, r"y0\[1\]"),
        (np.ones(2), [0, 1], "indices or flags"),
        (np.ones(2), np.ones(3, bool), "nonnegative"),
        (np.ones(2, complex), True, "complex"),
    ],
)
def test_bad_input(y0, mask, message):
    with pytest.raises(ValueError, match=message):
        solve(lambda t, y, args: -y, 0, 1, y0, nonnegative=mask)


def test_a_traced_negative_start_is_named():
    with pytest.raises(Exception, match=r"y0?\[1\]"):
        jax.jit(lambda y0: solve(lambda t, y, args: -y, 0, 1, y0, nonnegative=True).ys)(np.r_[1.0, -1])


def test_constant_steps():
    options = {
        "solver": ode.Heun(),
        "controller": ode.ConstantStepSize(),
        "dt0": 0.01,
        "saveat": ode.SaveAt(steps=True),
    }
    solution = solve(lambda t, y, args: -jnp.sqrt(y), 0, 3, 1.0, nonnegative=True, **options)
    ts = reached(solution)
    close(solution.ys[: len(ts)], np.maximum(1 - ts / 2, 0) ** 2, 1e-4)
    assert solution.ys[: len(ts)].min() >= 0


@each(ode.Rodas5P(), ode.BDF(), quick=[])
def test_robertson_at_a_loose_tolerance_with_mass_as_a_constraint(solver):
    def rates(t, y, args=None):
        return jnp.stack([1e4 * y[1] * y[2] - 0.04 * y[0], 0.04 * y[0] - 1e4 * y[1] * y[2] - 3e7 * y[1] ** 2])

    term = ode.ODETerm(lambda t, y, args: jnp.append(rates(t, y), y.sum() - 1), mass_matrix=np.diag([1.0, 1, 0]))
    controller = ode.PIDController(1e-2, 1e-4)
    ys = solve(term, 0, 1e11, np.r_[1.0, 0, 0], solver=solver, controller=controller, nonnegative=True).ys[0]
    assert ys.min() >= 0
    close(ys, [2.083e-8, 8.3e-14, 1], 2e-3)
