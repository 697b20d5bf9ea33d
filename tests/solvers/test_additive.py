"""A user's `MultiButcherTableau` of explicit tableaus."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from tests.common import close, solve, spiral_solution

CONSTANT = ode.ConstantStepSize()
# Third-order methods with the same weights, which together have order 3 if their nodes are also the same.
WEIGHTS, NODES = [1 / 6, 0, 2 / 3, 1 / 6], [1 / 4, 1 / 2, 1]
ROWS = ([1 / 4], [0, 1 / 2], [1, -2, 2]), ([1 / 4], [1 / 2, 0], [-1, 0, 2])
ERRORS = [1 / 6, 0, -1 / 3, 1 / 6], [1 / 12, 0, -1 / 6, 1 / 12]


def tableau(lib, rows, b_error, c=NODES, b_sol=WEIGHTS):
    b_error = None if b_error is None else np.array(b_error)
    return lib.ButcherTableau(np.array(c, float), np.array(b_sol), b_error, tuple(np.array(x, float) for x in rows))


def method(lib, *tableaus, base="AbstractRungeKutta"):
    def hermite(*, t0, t1, y0, y1, k):
        k = jax.tree.map(lambda *parts: sum(parts), *k)
        return lib.ThirdOrderHermitePolynomialInterpolation.from_k(t0=t0, t1=t1, y0=y0, y1=y1, k=k)

    class Additive(getattr(lib, base)):
        tableau = lib.MultiButcherTableau(*tableaus)
        interpolation_cls = staticmethod(hermite)
        calculate_jacobian = lib.CalculateJacobian.never

        def order(self, terms):
            return 3

    return Additive()


@functools.cache
def pair(lib):
    return method(lib, *(tableau(lib, *parts) for parts in zip(ROWS, ERRORS, strict=True)))


def turning(t, y, speed):
    return speed * jnp.array([-y[1], y[0]]) * (1 + t) * (y @ y)


def attracting(t, y, speed):
    return y * (1 - y @ y) / 4


def terms(lib):
    return lib.MultiTerm(lib.ODETerm(turning), lib.ODETerm(attracting))


def test_order_of_convergence():
    def field(t, y, _):
        return -t * y**2

    def error(h):
        both = ode.MultiTerm(
            ode.ODETerm(lambda *x: 3 * field(*x) + x[1]), ode.ODETerm(lambda *x: -2 * field(*x) - x[1])
        )
        return solve(both, 0, 2, 1.0, solver=pair(ode), dt0=h, controller=CONSTANT).ys[0] - 1 / 3

    coarse, fine = jax.vmap(error)(jnp.array([1 / 128, 1 / 256]))
    close(np.log2(coarse / fine), 3, 0, atol=0.1)


@pytest.mark.parametrize("sign", [1, -1])
def test_adaptive_steps_saving_and_gradients(sign):
    ts = sign * np.linspace(0, 0.8, 5)

    def path(speed):
        options = {
            "solver": pair(ode),
            "saveat": ode.SaveAt(ts=ts, dense=True),
            "controller": ode.PIDController(1e-8, 1e-8),
        }
        sol = solve(terms(ode), 0, ts[-1], jnp.array([1.0, 0.0]), speed, **options)
        return (values := jnp.vstack([sol.ys, sol.evaluate(sign * 0.5)])), values

    slopes, values = jax.jacrev(path, has_aux=True)(1.0)
    times = np.append(ts, sign * 0.5)
    exact = spiral_solution(times)
    close(values, exact, 1e-6)
    close(slopes, (times + times**2 / 2)[:, None] * exact[:, ::-1] * np.array([-1, 1]), 1e-6)


def test_same_steps_values_and_gradient_as_diffrax():
    def run(lib, speed):
        controller, saveat = lib.PIDController(1e-4, 1e-4, jump_ts=[0.3]), lib.SaveAt(ts=jnp.linspace(0, 1, 4))
        options = {"stepsize_controller": controller, "saveat": saveat}
        if lib is ode:
            options["adjoint"] = ode.RecursiveCheckpointAdjoint(control_sensitivities=False)
        sol = lib.diffeqsolve(terms(lib), pair(lib), 0, 1, 0.5, jnp.array([1.2, 0.0]), speed, **options)
        return sol.ys.sum(), (sol.ys, sol.stats["num_accepted_steps"], sol.stats["num_rejected_steps"])

    ours, theirs = (jax.grad(functools.partial(run, lib), has_aux=True)(1.0) for lib in (ode, diffrax))
    assert ours[1][2] > 0
    jax.tree.map(close, ours, theirs)


def test_same_step_by_hand_as_diffrax():
    """With three terms, one of them controlled, nodes that differ, and a pytree for a state."""

    def step(lib):
        other = tableau(lib, ([1], [1 / 3, 1 / 3], [0, 0, 3 / 4]), ERRORS[0], [1, 2 / 3, 3 / 4], [1 / 4] * 4)
        solver = method(lib, *pair(lib).tableau.tableaus, other)
        parts = lib.MultiTerm(
            lib.ODETerm(lambda t, y, _: {"x": t * y["x"] ** 2}),
            lib.ControlTerm(lambda t, y, _: {"x": jnp.sin(y["x"])}, lambda t0, t1: {"x": t1**2 - t0**2}),
            lib.ODETerm(lambda t, y, _: {"x": jnp.cos(t * y["x"][::-1])}),
        )
        arguments = parts, 1.0, 1.25, {"x": jnp.array([0.5, 1.0])}, None
        return solver.step(*arguments, solver.init(*arguments), False)[:4]

    jax.tree.map(functools.partial(close, tolerance=1e-14), step(ode), step(diffrax))


def test_without_an_error_estimate_and_with_the_wrong_terms():
    solver = method(ode, tableau(ode, ROWS[0], None), tableau(ode, ROWS[1], ERRORS[1]), base="AbstractERK")
    y0 = jnp.array([1.0, 0.0])
    y1, error, *_ = solver.step(terms(ode), 0.0, 0.01, y0, 1.0, None, False)
    close(y1, spiral_solution(0.01))
    assert error is None
    with pytest.raises(ValueError, match="`Additive` needs `terms` of the form MultiTerm"):
        ode.diffeqsolve(ode.ODETerm(turning), solver, 0, 1, 0.1, y0, 1.0)
    with pytest.raises(ValueError, match="`Additive` needs a `MultiTerm` of 2 terms"):
        solver.step(ode.ODETerm(turning), 0.0, 0.01, y0, 1.0, None, False)


def test_a_step_by_hand_needs_no_solver_state():
    """Diffrax keeps none for a term whose field is expensive."""

    class Expensive(ode.ODETerm):
        def is_vf_expensive(self, t0, t1, y, args):
            return True

    half = Expensive(lambda t, y, args: -y / 2)
    doubled = method(ode, ode.Dopri5.tableau, ode.Dopri5.tableau)
    for solver in (ode.Dopri5(), doubled):
        y1, _, _, state, _ = solver.step(ode.MultiTerm(half, half), 0, 0.1, jnp.ones(2), None, None, False)
        close(y1, np.exp(-0.1), 1e-8)
        assert state is None
