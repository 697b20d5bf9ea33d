"""Solvers that users write, and stepping by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from tests.common import close, decay, solve

CONSTANT = ode.ConstantStepSize()


class AdamsBashforth(ode.AbstractSolver):
    """Two steps: its state is part of the solution, and starts as Python numbers."""

    term_structure = ode.ODETerm
    interpolation_cls = ode.LocalLinearInterpolation

    def init(self, terms, t0, t1, y0, args):
        return {"weight": 0, "slope": jnp.zeros_like(y0), "label": "history"}

    def step(self, terms, t0, t1, y0, args, solver_state, made_jump):
        slope = terms.vf(t0, y0, args)
        y1 = y0 + terms.prod(slope + solver_state["weight"] * (slope - solver_state["slope"]), terms.contr(t0, t1))
        state = {"weight": 0.5, "slope": slope, "label": "history"}
        return y1, None, {"y0": y0, "y1": y1}, state, ode.RESULTS.successful

    def func(self, terms, t0, y0, args):
        return terms.vf(t0, y0, args)


def adams_bashforth(rate, h, steps):
    y, previous = 1 - h * rate, 1.0
    for _ in range(steps - 1):
        y, previous = y - h * rate * (1.5 * y - 0.5 * previous), y
    return y


@pytest.mark.parametrize("sign", [1, -1])
def test_solver_with_memory(sign):
    def final(rate):
        adjoint = ode.RecursiveCheckpointAdjoint(checkpoints=2)
        return solve(
            decay, 0, sign, 1.0, rate, solver=AdamsBashforth(), dt0=sign / 8, controller=CONSTANT, adjoint=adjoint
        ).ys[0]

    close(jax.value_and_grad(final)(0.7), jax.value_and_grad(adams_bashforth)(0.7, sign / 8, 8), 1e-13)


def test_resuming_keeps_the_memory_and_its_gradient():
    def final(rate):
        options = {"solver": AdamsBashforth(), "dt0": 1 / 8, "controller": CONSTANT}
        first = solve(decay, 0, 0.5, 1.0, rate, saveat=ode.SaveAt(t1=True, solver_state=True), **options)
        assert first.stats["num_vf_evals"] == 4
        return solve(decay, 0.5, 1, first.ys[0], rate, solver_state=first.solver_state, **options).ys[0]

    close(jax.value_and_grad(final)(0.7), jax.value_and_grad(adams_bashforth)(0.7, 1 / 8, 8), 1e-13)


class Leapfrog(ode.AbstractSolver):
    term_structure = (ode.AbstractTerm, ode.AbstractTerm)
    interpolation_cls = ode.LocalLinearInterpolation

    def order(self, terms):
        return 2

    def init(self, terms, t0, t1, y0, args):
        return None

    def step(self, terms, t0, t1, y0, args, solver_state, made_jump):
        (drift, kick), (q, p), h = terms, y0, terms[0].contr(t0, t1)
        p += kick.vf_prod(t0, q, args, h / 2)
        q += drift.vf_prod(t0, p, args, h)
        y1 = (q, p + kick.vf_prod(t1, q, args, h / 2))
        return y1, None, {"y0": y0, "y1": y1}, None, ode.RESULTS.successful

    def func(self, terms, t0, y0, args):
        return terms[0].vf(t0, y0[1], args), terms[1].vf(t0, y0[0], args)


def test_tuple_of_terms_made_adaptive():
    terms = (ode.ODETerm(lambda t, p, args: p), ode.ODETerm(lambda t, q, args: -q))
    controller = ode.PIDController(rtol=1e-8, atol=1e-8)
    sol = ode.diffeqsolve(terms, ode.HalfSolver(Leapfrog()), 0, -2, None, (1.0, 0.0), stepsize_controller=controller)
    close(np.ravel(sol.ys), [np.cos(2), np.sin(2)], 1e-5)
    with pytest.raises(ValueError, match=r"`Leapfrog` needs `terms` of the form \(AbstractTerm, AbstractTerm\)"):
        ode.diffeqsolve(terms[0], Leapfrog(), 0, 1, 0.1, (1.0, 0.0))


class QuarticThroughTheMiddle(ode.FourthOrderPolynomialInterpolation):
    c_mid = np.polynomial.polynomial.polyval(0.5, ode.Dopri5.interpolation_cls.weights.b.T)


class OwnDopri(ode.AbstractERK):
    tableau = ode.Dopri5.tableau
    interpolation_cls = QuarticThroughTheMiddle

    def order(self, terms):
        return 5


class OwnBosh(ode.AbstractERK):
    tableau = ode.ButcherTableau(
        c=np.array([1 / 2, 3 / 4, 1]),
        b_sol=np.array([2 / 9, 1 / 3, 4 / 9, 0]),
        b_error=np.array([-5 / 72, 1 / 12, 1 / 9, -1 / 8]),
        a_lower=(np.array([1 / 2]), np.array([0, 3 / 4]), np.array([2 / 9, 1 / 3, 4 / 9])),
    )
    interpolation_cls = ode.ThirdOrderHermitePolynomialInterpolation.from_k

    def order(self, terms):
        return 3


@pytest.mark.parametrize(("own", "built_in"), [(OwnDopri(), ode.Dopri5()), (OwnBosh(), ode.Bosh3())])
def test_own_tableau_and_interpolation(own, built_in):
    def run(solver):
        def field(t, y, args):
            return {"x": y["v"] * t, "v": -jnp.sin(y["x"])}

        saveat, controller = ode.SaveAt(ts=[0.3, 1.1], dense=True), ode.PIDController(rtol=1e-4, atol=1e-4)
        sol = solve(field, 0, 2, {"x": 1.0, "v": 0.0}, solver=solver, controller=controller, saveat=saveat)
        return [*sol.ys["x"], sol.evaluate(1.7)["v"], sol.derivative(1.7)["x"], sol.stats["num_vf_evals"]]

    close(run(own), run(built_in), 1e-11)


class Projected(ode.Bosh3):
    def step(self, *args):
        y1, *rest = super().step(*args)
        return y1 / jnp.linalg.norm(y1), *rest


def test_an_overridden_step_is_honoured():
    rotation = lambda t, y, args: jnp.array([-y[1], y[0]])  # noqa: E731
    sol = solve(rotation, 0, 20, np.array([1.0, 0.0]), solver=Projected(), controller=ode.PIDController(1e-2, 1e-2))
    close(np.linalg.norm(sol.ys[0]), 1, 1e-14)


class GivesUp(ode.Euler):
    def step(self, terms, t0, *args):
        *rest, result = super().step(terms, t0, *args)
        return *rest, ode.RESULTS.where(t0 > 0.4, ode.RESULTS.nonlinear_divergence, result)


def test_a_solvers_failure_ends_the_solve():
    sol = solve(decay, 0, 1, 1.0, 1.0, solver=GivesUp(), dt0=0.25, controller=CONSTANT, throw=False)
    assert sol.result == ode.RESULTS.nonlinear_divergence
    assert (sol.ts[0], sol.ys[0]) == (0.5, 0.75**2)


def test_stepping_by_hand_in_a_scan_and_across_a_jump():
    term, solver = ode.ODETerm(decay), ode.Tsit5()

    def step(carry, t):
        y, state = carry
        y, error, _, state, _ = solver.step(
            term, t, t + 0.1, y, jnp.where(t < 0.45, 1.0, 3.0), state, abs(t - 0.5) < 0.01
        )
        return (y, state), error

    y0 = jnp.ones(2)
    (y, _), errors = jax.lax.scan(step, (y0, solver.init(term, 0, 0.1, y0, 1.0)), jnp.arange(10) / 10)
    close(y, np.exp(-2), 1e-6)
    assert 0 < abs(errors).max() < 1e-5


@pytest.mark.parametrize("traced", [False, True])
def test_a_built_in_step_called_by_a_subclass_runs_backwards(traced):
    class Passing(ode.Tsit5):
        def step(self, *arguments):
            return super().step(*arguments)

    def final(t1):
        return solve(lambda t, y, args: -t * y, 1.0, t1, 1.0, solver=Passing()).ys[0]

    close((jax.jit(final) if traced else final)(0.0), np.exp(0.5))
