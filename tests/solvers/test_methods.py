"""Every method's observed orders, accuracy, work and derivatives. A new method is a row in `METHODS`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from benchmarks.published import ARENSTORF, PLEIADES, correct_digits
from odesolve._solvers import explicit
from tests.common import METHODS, close, each, leading_power, name_of, solve, spiral, spiral_solution

every_method = pytest.mark.parametrize(("solver", "order", "dense_order"), METHODS, ids=name_of)
CONSTANT = ode.ConstantStepSize()


@every_method
def test_observed_order(solver, order, dense_order):
    """One step's error starts at h^(order + 1), and its interpolant's at h^(dense order + 1).

    A slope from real steps cannot show that sharply: these methods minimise their leading error term, so the next
    one dominates until rounding does. Complex steps, made by rescaling time, separate the terms.
    """

    def errors(h):
        def rescaled(s, y, h):
            return h * spiral(0.3 + h * s, y, None)

        y0, saveat = spiral_solution(0.3) + 0j, ode.SaveAt(ts=[0.3, 1])
        sol = solve(rescaled, 0, 1, y0, h, solver=solver, dt0=1, controller=CONSTANT, saveat=saveat)
        return sol.ys - spiral_solution(0.3 + h * sol.ts)

    inside, at_end = jax.vmap(errors, out_axes=1)(0.35 * np.exp(2j * np.pi * np.arange(64) / 64))
    assert (leading_power(at_end), leading_power(inside)) == (order + 1, dense_order + 1)
    assert solver.order(None) == order


@pytest.mark.xla
@pytest.mark.optimised
@pytest.mark.parametrize("problem", [PLEIADES, ARENSTORF], ids=lambda problem: problem.name)
@pytest.mark.parametrize("solver", [solver for solver, order, _ in METHODS if order >= 5], ids=name_of)
def test_published_digits(solver, problem):
    controller = ode.PIDController(rtol=1e-12, atol=1e-12)
    sol = solve(problem.f, problem.t0, problem.t1, problem.y0, problem.args, solver=solver, controller=controller)
    assert correct_digits(problem, sol.ys[0]) >= 6


@each(
    ode.Euler(),
    ode.Heun(),
    ode.SSPRK33(),
    ode.Tsit5(),
    ode.Vern7(),
    ode.DOP853(),
    ode.HalfSolver(ode.Bosh3()),
    quick=["Euler", "Heun", "Tsit5", "Vern7", "HalfBosh3"],
)
def test_derivatives_are_those_of_the_steps(solver):
    """Backwards in time, through every way of saving, against stepping by hand."""
    term, ends, t = ode.ODETerm(lambda t, y, k: jnp.sin(k * t * y)), (1.0, 0.5, 0.25), 0.7

    def ours(k):
        saveat = ode.SaveAt(ts=[t], t1=True, dense=True)
        sol = ode.diffeqsolve(term, solver, 1, 0.25, -0.5, 1.0, k, saveat=saveat, max_steps=2)
        return sol.ys[0] + 2 * sol.ys[1] + 3 * sol.evaluate(t)

    def by_hand(k):
        y, _, info, state, _ = solver.step(term, *ends[:2], 1.0, k, solver.init(term, *ends[:2], 1.0, k), False)
        between = solver.interpolation_cls(t0=ends[0], t1=ends[1], **info).evaluate(t)
        return 4 * between + 2 * solver.step(term, *ends[1:], y, k, state, False)[0]

    close(jax.jit(jax.value_and_grad(ours))(0.9), jax.jit(lambda k: jax.jvp(by_hand, (k,), (1.0,)))(0.9), 1e-11)


@pytest.mark.parametrize("solver", [ode.Heun(), ode.Tsit5(), ode.Vern7(), ode.HalfSolver(ode.Bosh3())], ids=name_of)
def test_evaluations_are_counted(solver):
    calls = []

    def field(t, y, args):
        jax.debug.callback(lambda: calls.append(None))
        return jnp.where(t < 1, -y, jnp.cos(9 * t))

    controller = ode.PIDController(rtol=1e-4, atol=1e-4, jump_ts=[1.0])
    sol = solve(field, 0, 3, 1.0, solver=solver, controller=controller, saveat=ode.SaveAt(ts=[0.5, 2.5]))
    jax.effects_barrier()
    assert sol.stats["num_rejected_steps"] > 0
    assert sol.stats["num_vf_evals"] == len(calls)


def test_dop853_takes_the_steps_of_hairers_estimate():
    """Its two-part estimate is far smaller than the order 5 one alone, as SciPy's step count shows."""
    from scipy.integrate import solve_ivp

    problem = ARENSTORF
    field = jax.jit(problem.f)
    theirs = solve_ivp(field, (0, problem.t1), problem.y0, "DOP853", args=(problem.args,), rtol=1e-9, atol=1e-9)
    ours = solve(problem.f, 0, problem.t1, problem.y0, problem.args, solver=ode.DOP853())
    assert abs(ours.stats["num_accepted_steps"] / (len(theirs.t) - 1) - 1) < 0.1


@pytest.mark.parametrize("setting", ["_MAX_UNROLLED_OPERATIONS", "_MAX_EXPANDED_STATE"])
def test_paths_for_large_problems_give_the_same_result(setting, monkeypatch):
    def loss(y0):
        saveat = ode.SaveAt(ts=[0.4, 1.0])
        sol = solve(
            lambda *args: spiral(*args), 0, 1, y0, solver=ode.DOP853(), dt0=0.3, controller=CONSTANT, saveat=saveat
        )
        return sol.ys.sum()

    small = jax.value_and_grad(loss)(spiral_solution(0.0))
    monkeypatch.setattr(explicit, setting, 0)
    for got, expected in zip(jax.value_and_grad(loss)(spiral_solution(0.0)), small, strict=True):
        close(got, expected, 1e-12)


def test_ssprk33_does_not_increase_total_variation():
    def burgers(t, u, args):
        return (jnp.roll(u, 1) ** 2 - u**2) / 2

    u0 = np.where(np.arange(40) < 20, 1.0, 0.1)
    saveat = ode.SaveAt(t0=True, steps=True)
    us = solve(burgers, 0, 30, u0, solver=ode.SSPRK33(), dt0=1, controller=CONSTANT, saveat=saveat, max_steps=30).ys
    assert np.all(np.diff(np.abs(us - np.roll(us, 1, axis=1)).sum(axis=1)) <= 1e-14)
