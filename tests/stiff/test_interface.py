"""Ordinary input, Diffrax's protocols and bad input, for the stiff solvers."""

import pickle
from typing import ClassVar

import diffrax
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest

import odesolve as ode
from tests.common import STIFF_METHODS, TIGHT, close, decay, each, name_of, solve, spiral, spiral_solution, terms_for

FAMILIES = ode.Rodas5P(), ode.Radau5(), ode.BDF(), ode.Kvaerno5(), ode.KenCarp4(), ode.AutoSwitch()
IN_DIFFRAX = [solver for solver, *_ in STIFF_METHODS if hasattr(diffrax, name_of(solver))]


@each(*FAMILIES, quick=["Radau5"])
def test_a_mixed_state_with_a_field_that_is_not_holomorphic_backwards(solver):
    def field(t, y, _):
        return {"z": 500 * (y["z"] + y["z"].conj()) + 1j * y["x"].sum() * t, "x": y["x"] * 0}

    y0, saveat = {"z": 1 + 2j, "x": np.ones((2, 1))}, ode.SaveAt(ts=[0.999, 0], dense=True)
    controller = ode.PIDController(1e-9, {"z": 1e-9, "x": 1e-7})
    sol = solve(field, 1, 0, y0, solver=solver, saveat=saveat, controller=controller)
    close(sol.ys["z"], [np.exp(-1) + 1j * (1 + 0.999**2), 1j], 1e-6)
    close(pickle.loads(pickle.dumps(sol)).evaluate(0.5)["z"], 1.25j, 1e-6)


@each(*FAMILIES)
def test_float32_under_strict_promotion(solver):
    t0, t1, y0 = np.float32(0), np.float32(1), np.ones(3, np.float32)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):

        def final(k):
            options = {"controller": ode.PIDController(1e-5, 1e-5), "saveat": ode.SaveAt(ts=t1[None])}
            return solve(lambda t, y, k: -1000 * (y - k * t), t0, t1, y0, k, solver=solver, **options).ys[0, 0]

        value, gradient = jax.value_and_grad(final)(np.float32(2))
    assert value.dtype == gradient.dtype == np.float32
    close((value, gradient), (1.998, 0.999), 1e-4)


@each(*FAMILIES)
def test_unusual_states(solver):
    assert solve(lambda t, y, _: y, 0, 1, np.zeros(0), solver=solver).ys.shape == (1, 0)
    sol = solve(
        lambda t, y, _: -y, 1e9, 1e9 + 1, np.array([1, 0]), solver=solver, controller=ode.PIDController(1e-6, 0)
    )
    close(sol.ys[0], [np.exp(-1), 0], 1e-5)
    y0, times = (np.float32(1), np.float64(2)), np.float32([0, 1])
    mixed = solve(lambda t, y, _: (-y[0], -y[1]), *times, y0, solver=solver, controller=ode.PIDController(1e-5, 1e-5))
    assert [x.dtype for x in mixed.ys] == [np.float32, np.float64]
    close(np.ravel(mixed.ys), np.exp(-1) * np.array([1, 2]), 1e-4)


@each(*FAMILIES)
def test_jumps_and_resuming(solver):
    def field(t, y, at):
        return -50 * (y - jnp.where(t < at, 1, -1))

    def final(at):
        options = {"solver": solver, "controller": ode.PIDController(1e-9, 1e-9, jump_ts=at[None])}
        saveat = ode.SaveAt(t1=True, solver_state=True, controller_state=True, made_jump=True)
        first = solve(field, 0, 0.5, 1.0, at, saveat=saveat, **options)
        states = {name: getattr(first, name) for name in ("solver_state", "controller_state", "made_jump")}
        return solve(field, 0.5, 0.52, first.ys[0], at, **states, **options).ys[0]

    close(jax.value_and_grad(final)(jnp.array(0.48)), (2 * np.exp(-2) - 1, 100 * np.exp(-2)), 1e-5)


@pytest.mark.slow
def test_bdf_drops_a_history_that_leads_elsewhere():
    state = solve(decay, 0, 1, 1.0, 1.0, solver=ode.BDF(), saveat=ode.SaveAt(t1=True, solver_state=True)).solver_state
    options = {"solver": ode.BDF(), "dt0": 0.001, "controller": ode.ConstantStepSize()}
    resumed, fresh = (solve(decay, 1, 2, 5.0, 1.0, solver_state=x, **options).ys for x in (state, None))
    close(resumed, fresh, 1e-13)


@each(ode.Rodas5P(), ode.BDF(), ode.KenCarp4(), ode.ImplicitEuler(), quick=["ImplicitEuler"])
def test_stepping_by_hand(solver):
    terms, ts = terms_for(solver, lambda t, y, k: k * spiral(t, y, None)), [0.0, 0.1, 0.2, 0.3]

    def by_hand(k):
        y = spiral_solution(0.0)
        state = solver.init(terms, ts[0], ts[1], y, k)
        for t0, t1 in zip(ts, ts[1:], strict=False):  # noqa: RUF007
            y, error, info, state, result = solver.step(terms, t0, t1, y, k, state, False)
        return y[0] + solver.interpolation_cls(t0=t0, t1=t1, **info).evaluate(0.25)[1], (error, result)

    def solved(k):
        saveat = ode.SaveAt(ts=[0.25, 0.3])
        ys = solve(terms, 0, 0.3, spiral_solution(0.0), k, solver=solver, controller=ode.StepTo(ts), saveat=saveat).ys
        return ys[1, 0] + ys[0, 1]

    (value, (error, result)), gradient = jax.value_and_grad(by_hand, has_aux=True)(1.0)
    close((value, gradient), jax.value_and_grad(solved)(1.0), 1e-9)
    assert result == ode.RESULTS.successful
    assert 0 < np.abs(error).max() < 0.02


@each(*IN_DIFFRAX)
def test_constant_steps_agree_with_diffrax(solver):
    def run(lib):
        solver_ = solver if lib is ode else getattr(lib, name_of(solver))(root_finder=optx.Newton(1e-11, 1e-11))
        terms = lib.ODETerm(spiral)
        if "Ken" in name_of(solver) or "Sil" in name_of(solver):
            terms = lib.MultiTerm(lib.ODETerm(lambda t, y, _: jnp.cos(y + t)), terms)
        return lib.diffeqsolve(
            terms, solver_, 0, 0.5, 0.0625, jnp.array([1.0, 0.2]), saveat=lib.SaveAt(ts=[0.3, 0.5])
        ).ys

    close(run(ode), run(diffrax), 1e-9)


class Trapezoid(ode.AbstractESDIRK):
    tableau = ode.ButcherTableau(
        c=np.array([1.0]),
        b_sol=np.array([0.5, 0.5]),
        b_error=np.array([0.5, -0.5]),
        a_lower=(np.array([0.5]),),
        a_diagonal=np.array([0, 0.5]),
        a_predictor=(np.array([1.0]),),
    )
    interpolation_cls = ode.ThirdOrderHermitePolynomialInterpolation.from_k
    root_finder: optx.AbstractRootFinder = ode.with_stepsize_controller_tols(ode.VeryChord)()
    root_find_max_steps: int = 10

    def order(self, terms):
        return 2


class ImplicitMidpoint(ode.AbstractSDIRK):
    tableau = ode.ButcherTableau(c=[], b_sol=[1], b_error=None, a_lower=(), a_diagonal=[0.5], a_predictor=(), c1=0.5)
    interpolation_cls = ode.ThirdOrderHermitePolynomialInterpolation.from_k
    root_finder: optx.AbstractRootFinder = optx.Newton(1e-10, 1e-10)
    root_find_max_steps: int = 10

    def order(self, terms):
        return 2


@each(Trapezoid(), ImplicitMidpoint(), quick=["Trapezoid"])
def test_a_tableau_of_the_users(solver):
    def final(k):
        return solve(decay, 0, 1, 1.0, k, solver=solver, dt0=0.25, controller=ode.ConstantStepSize()).ys[0]

    close(jax.value_and_grad(final)(3.0), jax.value_and_grad(lambda k: ((1 - k / 8) / (1 + k / 8)) ** 4)(3.0), 1e-10)


class OwnEuler(ode.AbstractImplicitSolver):
    """It fails for steps above 0.01, as an iteration might."""

    term_structure: ClassVar = ode.AbstractTerm
    interpolation_cls: ClassVar = ode.LocalLinearInterpolation
    root_finder: optx.AbstractRootFinder = ode.with_stepsize_controller_tols(ode.VeryChord)()
    root_find_max_steps: int = 10

    def order(self, terms):
        return 2

    def init(self, terms, t0, t1, y0, args):
        assert self.root_finder.rtol == 1e-4

    def func(self, terms, t0, y0, args):
        return terms.vf(t0, y0, args)

    def step(self, terms, t0, t1, y0, args, state, made_jump):
        h = terms.contr(t0, t1)
        y1 = optx.root_find(lambda y, _: y - y0 - terms.vf_prod(t1, y, args, h), self.root_finder, y0).value
        result = ode.RESULTS.where(h > 0.01, ode.RESULTS.nonlinear_divergence, ode.RESULTS.successful)
        return y1, jnp.where(h > 0.01, jnp.inf, h * (y1 - y0)), {"y0": y0, "y1": y1}, None, result


class Counted(ode.Rodas5P):
    def step(self, *arguments):
        return super().step(*arguments)


@each(OwnEuler(), Counted())
def test_a_step_of_the_users(solver):
    def final(k):
        return solve(decay, 0, 1, 1.0, k, solver=solver, dt0=1, controller=ode.PIDController(1e-4, 1e-4)).ys[0]

    close(jax.value_and_grad(final)(1.0), (np.exp(-1), -np.exp(-1)), 3e-3)


class NeverConverges(optx.Newton):
    def terminate(self, *arguments):
        return jnp.array(False), optx.RESULTS.successful


@pytest.mark.slow
@pytest.mark.parametrize("finder", [optx.Newton, optx.Chord, optx.LevenbergMarquardt])
def test_a_root_finder_of_the_users(finder):
    solver = ode.Kvaerno5(root_finder=ode.with_stepsize_controller_tols(finder)())
    close(
        jax.value_and_grad(lambda k: solve(decay, 0, 1, 1.0, k, solver=solver).ys[0])(2.0),
        np.exp(-2) * np.array([1, -1]),
    )


@pytest.mark.slow
def test_a_root_finder_is_really_used():
    solver, constant = ode.Kvaerno3(root_finder=NeverConverges(1e-3, 1e-3)), ode.ConstantStepSize()
    sol = solve(decay, 0, 1, 1.0, 1.0, solver=solver, dt0=0.5, controller=constant, throw=False)
    assert sol.result == ode.RESULTS.nonlinear_max_steps_reached


class Clock(ode.AbstractTerm):
    """−k y d(t²)."""

    def vf(self, t, y, args):
        return -args * y

    def contr(self, t0, t1, **kwargs):
        return t1**2 - t0**2

    def prod(self, vf, control):
        return vf * control


@pytest.mark.slow
def test_a_term_that_is_not_an_ode():
    got = jax.value_and_grad(lambda k: solve(Clock(), 0, 2, 1.0, k, solver=ode.Kvaerno5()).ys[0])(0.5)
    close(got, np.exp(-2) * np.array([1, -4]))


class PlainController(ode.PIDController):
    def adapt_step_size(self, *arguments):
        return super().adapt_step_size(*arguments)


@each(ode.BDF(), ode.AutoSwitch())
def test_a_controller_of_the_users(solver):
    sol = solve(lambda t, y, _: -1e4 * (y - t), 0, 1, 1.0, solver=solver, controller=PlainController(1e-8, 1e-8))
    close(sol.ys[0], 0.9999)
    assert sol.stats["num_steps"] < 400


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: ode.BDF(max_order=6), "`max_order`"),
        (lambda: ode.Rodas5P(linear_solver=lx.LU), "`linear_solver`.*Write `LU"),
        (lambda: ode.BDF(preconditioner=lambda v: v), "`preconditioner`"),
        (lambda: ode.BDF(preconditioner=lambda *x: x[-1], linear_solver=lx.LU()), "iterative"),
        (lambda: ode.Kvaerno3(root_finder="newton"), "`root_finder`"),
        (lambda: ode.Kvaerno3(root_find_max_steps=0), "`root_find_max_steps`"),
        (lambda: ode.AutoSwitch(ode.Rodas5P(), ode.Tsit5()), "`nonstiff`"),
        (lambda: solve(decay, 0, 1, 1.0, 1.0, solver=ode.AutoSwitch(stiff=ode.Tsit5())), "`stiff`"),
        (lambda: solve(decay, 0, 1, 1.0, 1.0, solver=ode.AutoSwitch(ode.SSPRK33())), "`nonstiff`"),
        (lambda: solve(ode.ODETerm(decay), 0, 1, 1.0, 1.0, solver=ode.KenCarp3()), "MultiTerm"),
        (lambda: solve(Clock(), 0, 1, 1.0, 1.0, solver=ode.Radau5()), "`Radau5` needs an `ODETerm`"),
        (lambda: solve(decay, 0, 1, 1.0, 1.0, solver=ode.BDF(), solver_state=(1, 2), controller=TIGHT), "solver_state"),
    ],
)
def test_bad_input_is_named(call, named):
    with pytest.raises(ValueError, match=named):
        call()
