"""Orders, published digits and work of the stiff solvers."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate

import odesolve as ode
from benchmarks.published import CHEMAKZO, HIRES, POLLU, ROBER, VDPOL, correct_digits
from tests.common import STIFF_METHODS, close, each, leading_power, name_of, solve, spiral, spiral_solution, terms_for
from tests.stiff.hard_problems import E5, MEDAKZO, OREGO, TRANSAMP

CONSTANT = ode.ConstantStepSize()
SINGLE = [solver for solver, *_ in STIFF_METHODS[:10]] + [ode.BDF(), ode.AutoSwitch()]


def solve_published(problem, solver, tolerance, **options):
    term = ode.ODETerm(problem.f, mass_matrix=problem.mass_matrix, **options)
    controller = ode.PIDController(np.array(tolerance), np.array(tolerance * problem.atol_over_rtol))
    return solve(term, 0, problem.t1, problem.y0, problem.args, solver=solver, controller=controller, max_steps=20_000)


@pytest.mark.slow
@pytest.mark.parametrize(("solver", "order", "dense_order"), STIFF_METHODS, ids=name_of)
def test_observed_order(solver, order, dense_order):
    """By complex steps, as for the explicit methods. The two terms of an additive method do not commute."""

    def whole(s, y, h):
        return h * spiral(0.3 + h * s, y, None)

    def part(s, y, h):
        return h * jnp.sin(y[::-1] + h * s) / 2

    terms = terms_for(solver, whole)
    if isinstance(terms, ode.MultiTerm):
        terms = ode.MultiTerm(ode.ODETerm(part), ode.ODETerm(lambda *x: whole(*x) - part(*x)))

    def errors(h):
        y0, saveat = spiral_solution(0.3) + 0j, ode.SaveAt(ts=[0.3, 1])
        sol = solve(terms, 0, 1, y0, h, solver=solver, dt0=1, controller=CONSTANT, saveat=saveat)
        return sol.ys - spiral_solution(0.3 + h * sol.ts)

    inside, at_end = jax.vmap(errors, out_axes=1)(0.12 * np.exp(2j * np.pi * np.arange(64) / 64))
    assert (leading_power(at_end, 2e-10), leading_power(inside, 2e-10)) == (order + 1, dense_order + 1)
    assert solver.order(None) == order


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, 2, 3, 4, 5])
def test_observed_order_of_bdf(order):
    """It starts at order 1, so the first steps are made tiny."""

    def error(h):
        ramp = np.cumsum(h / 1.03 ** np.arange(400)[::-1])
        ts = np.concatenate([[0], ramp, np.linspace(ramp[-1], 2, round((2 - ramp[-1]) / h) + 1)[1:]])
        sol = solve(spiral, 0, 2, np.array([1.0, 0]), solver=ode.BDF(order), controller=ode.StepTo(ts))
        return np.linalg.norm(sol.ys[0] - spiral_solution(2.0))

    h = (0.002, 0.002, 0.004, 0.008, 0.016)[order - 1]
    assert abs(np.log2(error(h) / error(h / 2)) - order) < 0.2


# Steps at a tolerance of 1e-8. A change of policy that moves one by a tenth should be a decision.
STEPS = {
    "Rodas5P": {"rober": 491, "hires": 790, "vdpol": 1995, "pollu": 43, "chemakzo": 70},
    "Radau5": {"rober": 969, "hires": 541, "vdpol": 2542, "pollu": 65, "chemakzo": 93},
    "BDF": {"rober": 1347, "hires": 749, "vdpol": 2740, "pollu": 154, "chemakzo": 186},
    "Kvaerno5": {"rober": 272, "hires": 400, "vdpol": 1113, "pollu": 35},
    "AutoSwitch": {"rober": 493, "hires": 927, "vdpol": 1928, "pollu": 59},
}
QUICK = {("Rodas5P", "rober"), ("Radau5", "vdpol"), ("BDF", "chemakzo"), ("Kvaerno5", "vdpol"), ("AutoSwitch", "rober")}


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("name", "problem"),
    [
        pytest.param(name, p, id=f"{name}-{p.name}", marks=() if (name, p.name) in QUICK else pytest.mark.slow)
        for name in STEPS
        for p in (ROBER, HIRES, VDPOL, POLLU, CHEMAKZO)
        if p.name in STEPS[name]
    ],
)
def test_published_digits_and_work(name, problem):
    sol = solve_published(problem, getattr(ode, name)(), 1e-8)
    stats = {key: int(value) for key, value in sol.stats.items()}
    assert correct_digits(problem, sol.ys[0]) >= 5
    assert stats["num_steps"] == pytest.approx(STEPS[name][problem.name], rel=0.1)
    assert stats["num_rejected_steps"] < 0.2 * stats["num_steps"]
    if name == "Rodas5P":
        work = stats["num_jacobian_evals"], stats["num_factorisations"], stats["num_newton_iterations"]
        assert work == (stats["num_accepted_steps"], stats["num_steps"], 0)
    elif name != "AutoSwitch":
        assert stats["num_jacobian_evals"] <= stats["num_factorisations"] < stats["num_newton_iterations"] / 2
        assert stats["num_jacobian_evals"] < (1 if name == "Kvaerno5" else 0.3) * stats["num_steps"]


@functools.cache
def with_scipy_reference(problem):
    field, y = jax.jit(lambda t, y: problem.f(t, y, None)), problem.y0
    options = {"jac": jax.jit(jax.jacfwd(field, 1)), "rtol": 1e-8, "atol": 1e-8 * problem.atol_over_rtol}
    ends = [0, *problem.discontinuities, problem.t1]
    for start, end in itertools.pairwise(ends):
        y = scipy.integrate.solve_ivp(field, (np.nextafter(start, end), end), y, "Radau", **options).y[:, -1]
    return dataclasses.replace(problem, reference=y)


@pytest.mark.optimised
@each(ode.Rodas5P(), ode.Radau5(), ode.BDF(), ode.Kvaerno5(), ode.AutoSwitch())
@pytest.mark.parametrize("problem", [OREGO, E5, MEDAKZO], ids=lambda problem: problem.name)
def test_hard_problems(solver, problem):
    problem = problem if problem.reference.any() else with_scipy_reference(problem)
    options = {"jacobian_sparsity": "auto"} if len(problem.y0) > 100 else {}
    # E5 ends on the difference of much larger earlier values, so the field's own rounding limits its digits.
    digits = correct_digits(problem, solve_published(problem, solver, 1e-8, **options).ys[0])
    assert digits >= (4 if problem.name == "e5" else 5.5)


@pytest.mark.optimised
@each(ode.Rodas4(), ode.Rodas4P(), ode.Rodas5P(), ode.Radau5(), ode.BDF())
def test_a_circuit_at_any_tolerance(solver):
    """A loose step can leave the constraints, after which no shorter step meets the tolerance."""
    for digits in (2.5, 3, 3.5, 4, 5, 6, 8):
        assert correct_digits(TRANSAMP, solve_published(TRANSAMP, solver, 10.0**-digits).ys[0]) >= digits - 0.5


@each(*SINGLE, quick=["Rodas5P"])
def test_dense_output_follows_a_stiff_component(solver):
    """Any step lands on cos t, so the estimate at its end alone would let one step span many periods."""
    ts, tolerance = np.linspace(0, 20, 301), 1e-4
    options = {"controller": ode.PIDController(tolerance, tolerance), "saveat": ode.SaveAt(ts=ts, dense=True)}
    sol = solve(lambda t, y, _: -1e9 * (y - jnp.cos(t)) - jnp.sin(t), 0, 20, 1.0, solver=solver, **options)
    close(sol.ys, np.cos(ts), 10 * tolerance)
    close(sol.evaluate(ts), sol.ys, 1e-12)


@each(*SINGLE, quick=["Kvaerno3"])
def test_an_overflowing_trial_shrinks_the_step(solver):
    ts, controller = np.array([0.005, 0.008, 10]), ode.PIDController(1e-7, 1e-7)
    options = {"dt0": 10, "controller": controller, "saveat": ode.SaveAt(ts=ts), "max_steps": 20_000}
    sol = solve(lambda t, y, _: -1000 * (jnp.exp(y) - 1), 0, 10, -8.0, solver=solver, **options)
    close(sol.ys, -np.log1p(np.expm1(8) * np.exp(-1000 * ts)), 1e-3 if solver.order(None) < 3 else 1e-5)


@pytest.mark.xla
@each(ode.Rodas4(), ode.ImplicitEuler(), ode.BDF())
def test_a_singular_matrix_shrinks_the_step(solver):
    rate = {"Rodas4": 4.0, "ImplicitEuler": 1.0, "BDF": 1.185}[name_of(solver)]  # I − γJ = 0 for a step of 1.
    controller = ode.PIDController(1e-6, 1e-6)
    sol = solve(lambda t, y, _: rate * y, 0, 1, np.ones(2), solver=solver, dt0=1, controller=controller)
    close(sol.ys[0], np.exp([rate, rate]), 1e-3)


@each(ode.ImplicitEuler(), ode.Kvaerno3(), ode.Radau5(), ode.BDF(), ode.AutoSwitch(stiff=ode.TRBDF2()))
def test_long_constant_steps(solver):
    """The first Jacobian holds none of the fast reactions, so one Jacobian in a step is not enough."""
    sol = solve(ROBER.f, 0, 40, ROBER.y0, ROBER.args, solver=solver, dt0=0.1, controller=CONSTANT)
    tolerance = 2e-3 if isinstance(solver, ode.ImplicitEuler) else 1e-3  # Its own error, of the first order, is 1.5e-3.
    close(sol.ys[0], [0.7158270687, 9.185534765e-6, 0.2841637457], tolerance, atol=0)  # Hairer and Wanner's values.


@each(ode.ImplicitEuler(), ode.Radau5(), ode.BDF(), quick=["ImplicitEuler"])
def test_a_step_without_a_solution_says_so(solver):
    sol = solve(lambda t, y, _: 1 + y**2, 0, 10, 1.0, solver=solver, dt0=5, controller=CONSTANT, throw=False)
    assert sol.result == ode.RESULTS.nonlinear_divergence
    assert "Newton" in sol.message


@each(ode.Rodas5P(), ode.Radau5(), ode.BDF(), ode.Kvaerno5(), ode.AutoSwitch())
def test_a_blow_up_ends(solver):
    sol = solve(lambda t, y, _: y**2, 0, 2, 1.0, solver=solver, max_steps=None, throw=False)
    assert sol.result == ode.RESULTS.step_size_collapsed
    close(sol.t_reached, 1, 1e-6)


@each(ode.AutoSwitch(), ode.AutoSwitch(ode.DOP853(), ode.BDF()), ode.AutoSwitch(ode.Bosh3(), ode.Radau5()))
def test_switching_both_ways(solver):
    def field(t, y, peak):
        return -(1 + peak * jnp.exp(-((t - 10) ** 2))) * (y - jnp.sin(t)) + jnp.cos(t)

    ts, controller = np.linspace(0, 30, 61), ode.PIDController(1e-7, 1e-7)
    options = {"solver": solver, "controller": controller, "saveat": ode.SaveAt(ts=ts, dense=True)}
    stiff, mild = (solve(field, 0, 30, 1e-3, np.array(peak), **options) for peak in (1e7, 0.0))
    close(stiff.ys[20:], np.sin(ts[20:]), 1e-5)
    close(stiff.evaluate(ts), stiff.ys, 1e-11)
    assert stiff.stats["num_switches"] in (2, 4, 6)
    shorter = solve(field, 0, 20, 1e-3, np.array(1e7), **options | {"saveat": ode.SaveAt(ts=ts / 1.5, dense=True)})
    assert 0 < stiff.stats["num_stiff_steps"] == shorter.stats["num_stiff_steps"]
    assert mild.stats["num_stiff_steps"] == mild.stats["num_jacobian_evals"] == 0
