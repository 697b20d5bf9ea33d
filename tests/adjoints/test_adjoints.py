"""Sensitivities under error control, the other adjoints, and every combination that should work."""

import itertools

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest

import odesolve as ode
from tests.common import FAMILIES, close, decay, each, paired, solve

slow = pytest.mark.slow


@pytest.mark.xla
@paired(solver=[*FAMILIES, ode.Vern9(), ode.HalfSolver(ode.Bosh3())], derivative=[jax.grad, jax.jacfwd])
def test_the_sensitivity_of_an_equilibrium(solver, derivative):
    got = derivative(lambda y0: solve(lambda t, y, _: 1 - y, 0, 10, y0, solver=solver).ys[0])(1.0)
    np.testing.assert_allclose(got, np.exp(-10), rtol=1e-4)


@each(ode.Tsit5(), ode.Rodas5P(), ode.BDF(), quick=["Tsit5"])
def test_forcing_that_is_switched_off(solver):
    """Without damping the solution stands still. With it, the solution sets steps that are far too long."""

    def final(p, rate):
        return solve(
            lambda t, y, args: args[0] * jnp.sin(50 * t) - args[1] * y, 0, 3, 1.0, (p, rate), solver=solver
        ).ys[0]

    rate = np.array([0.0, 1.0])
    exact = (rate * np.sin(150) - 50 * np.cos(150) + 50 * np.exp(-3 * rate)) / (2500 + rate**2)
    # A tangent may have 20 times the solution's local error. Only BDF, which does not extrapolate, uses that up.
    close(jax.vmap(jax.grad(final), (None, 0))(0.0, rate), exact, 20e-7 if isinstance(solver, ode.BDF) else 1e-7)


@slow
def test_a_quiet_component_beside_an_active_one():
    def final(x0):
        return solve(lambda t, y, _: jnp.stack([-0.1 * y[0], 40 * y[2], -40 * y[1]]), 0, 5, jnp.stack([1, x0, 0])).ys[
            0, 1
        ]

    close(jax.grad(final)(0.0), np.cos(200), 1e-5)


@slow
@pytest.mark.parametrize(
    ("field", "solver", "most"),
    [
        (lambda t, y, k: k * jnp.stack([y[1], -jnp.sin(y[0])]), ode.Tsit5(), 1.0),
        (lambda t, y, k: -1e7 * k * (y - jnp.cos(k * t)), ode.Rodas5P(), 2.0),
    ],
    ids=["smooth", "stiff"],
)
def test_control_adds_few_steps_where_it_is_not_needed(field, solver, most):
    def run(k):
        sol = solve(field, 0, 10, np.ones(2), k, solver=solver, controller=ode.PIDController(1e-6, 1e-6))
        return sol.ys.sum(), sol.stats["num_steps"]

    assert jax.grad(run, has_aux=True)(1.0)[1] <= most * run(1.0)[1]


@slow
def test_steps_at_the_stability_limit():
    """There the errors do not decay, and their derivative grows. The peer is the sensitivity equation, solved too."""

    def field(t, y, k):
        return -200 * k * (y - jnp.cos(t))

    def run(k):
        sol = solve(field, 0, 10, 1.0, k, controller=ode.PIDController(1e-6, 1e-6))
        return sol.ys[0], sol.stats["num_steps"]

    def augmented(t, y, k):
        return jnp.stack(jax.jvp(lambda y, k: field(t, y, k), (y[0], k), (y[1], 1.0)))

    got, steps = jax.grad(run, has_aux=True)(1.0)
    peer = solve(augmented, 0, 10, np.array([1.0, 0]), 1.0, controller=ode.PIDController(1e-6, np.array([1e-6, 2e-7])))
    close(got, jax.grad(lambda k: (k**2 * np.cos(10) + k * np.sin(10) / 200) / (k**2 + 200**-2))(1.0), 2e-7)
    assert steps <= 1.3 * peer.stats["num_steps"]


@slow
def test_control_can_be_turned_off():
    def steps(y0, **options):
        sol = solve(lambda t, y, _: 1 - y, 0, 10, y0, adjoint=ode.RecursiveCheckpointAdjoint(**options))
        return sol.ys[0], sol.stats["num_steps"]

    watched, unwatched = (jax.grad(steps, has_aux=True)(1.0, control_sensitivities=flag)[1] for flag in (True, False))
    assert watched > unwatched == steps(1.0)[1]


def logistic(x0, k, t0, t):
    return 1 / (1 + (1 / x0 - 1) * jnp.exp(-k * (t - t0)))


@pytest.mark.xla
@pytest.mark.parametrize("sign", [1, pytest.param(-1, marks=slow)])
def test_backsolve_reaches_closures_and_times(sign):
    def saved(p):
        x0, k, t0, t, t1 = p
        norm = ode.PIDController(1e-9, 1e-9, norm=ode.adjoint_rms_seminorm)
        options = {
            "saveat": ode.SaveAt(t0=True, ts=t[None], t1=True),
            "adjoint": ode.BacksolveAdjoint(stepsize_controller=norm),
        }
        return solve(lambda t, y, _: {"x": k * y["x"] * (1 - y["x"])}, t0, t1, {"x": x0}, **options).ys[
            "x"
        ] @ np.arange(1.0, 4)

    p = np.array([0.2, 1.3, 0.1 * sign, 0.8 * sign, 2 * sign])
    close(jax.grad(saved)(p), jax.grad(lambda p: logistic(*p[:3], p[2:]) @ np.arange(1.0, 4))(p))


@slow
def test_backsolve_twice_in_a_batch_on_a_complex_state():
    def final(k):
        controller = ode.PIDController(1e-9, np.array([1e-9, 1e-8]))
        y0, adjoint = np.ones(2, complex), ode.BacksolveAdjoint(solver=ode.Dopri5())
        return solve(lambda t, y, k: 1j * k * y, 0, 1, y0, k, controller=controller, adjoint=adjoint).ys[0, 0].real

    k = np.array([0.5, 2.0])
    close(jax.jit(jax.vmap(jax.value_and_grad(jax.grad(final))))(k), (-np.sin(k), -np.cos(k)), 1e-6)


@slow
def test_backsolve_memory_does_not_grow_with_the_steps():
    def memory(max_steps):
        loss = jax.grad(
            lambda y0: solve(decay, 0, 1, y0, 1.0, adjoint=ode.BacksolveAdjoint(), max_steps=max_steps).ys.sum()
        )
        return jax.jit(loss).lower(np.ones(1000)).compile().memory_analysis().temp_size_in_bytes

    assert memory(10**6) == memory(100)


@slow
def test_an_unstable_backward_solve_says_so():
    def final(k, throw):
        return solve(
            lambda t, y, k: k * (jnp.cos(t) - y), 0, 3, 0.0, k, adjoint=ode.BacksolveAdjoint(), throw=throw
        ).ys[0]

    with pytest.raises(Exception, match="did not retrace"):
        jax.block_until_ready(jax.grad(final)(20.0, True))
    assert np.isnan(jax.grad(final)(20.0, False))


def settled(field, y0, args, end=np.inf, **options):
    event = ode.Event(ode.steady_state_event(1e-7, 1e-7))
    return solve(field, 0, end, y0, args, event=event, adjoint=ode.ImplicitAdjoint(**options)).ys[0]


@pytest.mark.xla
@pytest.mark.parametrize("linear", [{}, pytest.param({"linear_solver": lx.GMRES(1e-10, 1e-10)}, marks=slow)])
def test_the_implicit_adjoint_at_two_orders(linear):
    def level(k):
        return settled(lambda t, y, _: jnp.stack([k - y[0] ** 2, 3 * y[0] - y[1]]), np.ones(2), None, **linear)[1]

    close(jax.jit(lambda k: jax.jvp(jax.grad(level), (k,), (1.0,)))(4.0), (3 / 4, -3 / 32), 1e-6)


@slow
@pytest.mark.parametrize(
    ("field", "end", "exact"),
    [
        (lambda t, y, k: (y[1] - k * y[0]) * np.array([1, -1]), np.inf, lambda y, k: y.sum() / (1 + k)),
        (lambda t, y, k: 9 - k * y, 0.01, lambda y, k: 9 / k + (y[0] - 9 / k) * jnp.exp(-0.01 * k)),
        (
            ode.ResidualTerm(lambda t, y, yp, k: [yp[0] + yp[1], yp[0] + k * y[0] - y[1]]),
            np.inf,
            lambda y, k: y.sum() / (1 + k),
        ),
    ],
    ids=["a conserved total", "far from steady", "a residual"],
)
def test_the_implicit_adjoint_where_the_equation_alone_gives_no_derivative(field, end, exact):
    def first(y0, k):
        options = {"event": ode.Event(ode.steady_state_event(1e-7, 1e-7)), "adjoint": ode.ImplicitAdjoint()}
        return solve(field, 0, end, y0, k, solver=ode.Rodas5P(), **options).ys[0, 0]

    close(*(np.hstack(jax.grad(fn, (0, 1))(np.ones(2), 2.0)) for fn in (first, exact)), 1e-6)


@pytest.mark.parametrize(
    ("adjoint", "options", "named"),
    [
        (ode.BacksolveAdjoint(), {"saveat": ode.SaveAt(steps=True)}, "steps"),
        (ode.BacksolveAdjoint(), {"saveat": ode.SaveAt(t1=True, fn=decay)}, "fn"),
        (ode.BacksolveAdjoint(), {"event": ode.Event(decay)}, "event"),
        (ode.BacksolveAdjoint(), {"impulses": ode.Impulses([0.5], lambda i, t, y, args: y)}, "impulses"),
        (ode.BacksolveAdjoint(), {"controller": ode.StepTo([0, 1])}, "StepTo"),
        (ode.BacksolveAdjoint(), {"solver": ode.KenCarp3()}, "several terms"),
    ],
)
def test_combinations_that_cannot_be_right_are_refused(adjoint, options, named):
    with pytest.raises(ValueError, match=f"`{type(adjoint).__name__}` cannot.*{named}"):
        solve(decay, 0, 1, 1.0, 1.0, adjoint=adjoint, **options)


# y′ = −k y from 1 to t = 1. Each event has its options, and the solution at t = 0.9 or at its stop.
EVENTS = {
    "none": ({}, lambda k, t: jnp.exp(-k * t)),
    "stop": ({"event": ode.Event(lambda t, y, k: y - 0.3 * k, optx.Newton(1e-9, 1e-9))}, None),
    "effect": (
        {"event": ode.Event(lambda t, y, k: y - 0.4, effect=lambda t, y, k: y / k)},
        lambda k, t: jnp.exp(-k * t) / k,
    ),
    "impulse": ({"impulses": ode.Impulses([0.5], lambda i, t, y, k: k * y)}, lambda k, t: k * jnp.exp(-k * t)),
}
SAVING = {
    "t1": (ode.SaveAt(t1=True), lambda sol: (sol.ts[0], sol.ys[0])),
    "ts": (ode.SaveAt(ts=[0.9]), lambda sol: (sol.ts[0], sol.ys[0])),
    "steps": (ode.SaveAt(steps=True), lambda sol: (x[sol.stats["num_accepted_steps"] - 1] for x in (sol.ts, sol.ys))),
    "dense": (ode.SaveAt(dense=True), lambda sol: (0.9, sol.evaluate(0.9))),
}
ADJOINTS = {
    "reverse": (ode.RecursiveCheckpointAdjoint(), jax.grad),
    "recomputing": (ode.RecursiveCheckpointAdjoint(3), jax.grad),
    "forward": (ode.ForwardMode(), jax.jacfwd),
    "backsolve": (ode.BacksolveAdjoint(), jax.grad),
}
SOLVERS = {
    "explicit": ode.Tsit5(),
    "Rosenbrock": ode.Rodas5P(),
    "Radau": ode.Radau5(),
    "multistep": ode.BDF(),
    "diagonal": ode.Kvaerno5(),
}


def combinations():
    """A spread of the whole product. Backsolve takes no event, and saves only at times."""
    for (s, solver), (e, event), (v, saving) in itertools.product(*map(enumerate, (SOLVERS, EVENTS, SAVING))):
        if not (event == "stop" and saving in ("ts", "dense")) and (s == 0 or (s + e + v) % 4 == 1):
            yield solver, list(ADJOINTS)[(s + e + v // 2) % 3], saving, event
        if event == "none" and saving == ("t1", "ts")[s % 2]:
            yield solver, "backsolve", saving, event


@slow
@pytest.mark.parametrize(("solver", "adjoint", "saving", "event"), list(combinations()))
def test_the_table_of_gradients(solver, adjoint, saving, event):
    (method, derivative), (saveat, read), (options, exact) = ADJOINTS[adjoint], SAVING[saving], EVENTS[event]

    def total(k):
        t, y = read(solve(decay, 0, 1, 1.0, k, solver=SOLVERS[solver], adjoint=method, saveat=saveat, **options))
        return t + y

    def expected(k):
        return 0.3 * k - jnp.log(0.3 * k) / k if exact is None else exact(k, 0.9 if saving in ("ts", "dense") else 1)

    close(derivative(total)(1.3), jax.grad(expected)(1.3), 1e-5)
