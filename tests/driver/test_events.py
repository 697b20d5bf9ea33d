"""Events that stop a solve or change its state, and impulses, against closed forms."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest

import odesolve as ode
from tests.common import (
    FAMILIES,
    TIGHT,
    close,
    decay,
    each,
    paired,
    reached,
    run_in_child,
    solve,
)

NEWTON, CONSTANT = optx.Newton(1e-9, 1e-9), ode.ConstantStepSize()
slow = pytest.mark.slow


def fall(t, y, args):
    return jnp.stack([y[1], -10])


def height(t, y, args, **_):
    return y[0]


@pytest.mark.xla
def test_the_earliest_event_wins():
    event = ode.Event([lambda t, y, args, **_: y - 2.4, lambda t, y, args, **_: y - 1.2], NEWTON)
    sol = solve(lambda t, y, _: 3, 0, 2, 0.0, dt0=1, event=event, saveat=ode.SaveAt(ts=[0.1, 0.5], t1=True))
    close(reached(sol), [0.1, 0.4], 1e-14)
    close((sol.ys[1], sol.event_ts[0], sol.event_ys[0]), (1.2, 0.4, 1.2), 1e-14)
    assert (sol.event_mask, sol.event_indices.tolist()) == ([False, True], [1])
    assert ode.is_event(sol.result)


@pytest.mark.xla
def test_a_double_crossing_of_a_parabola_within_one_step():
    def stop(level, end):
        event = ode.Event(lambda t, y, level: y[0] - level, NEWTON)
        return solve(fall, 0, end, np.array([0.0, 10]), level, dt0=end, event=event).ts[0]

    times = jax.vmap(stop)(np.array([4.2, 4.999995, 5.001]), np.array([2.0, 2.3, 2.3]))
    close(times, [0.6, 0.999, 2.3], 1e-11)


def test_a_dip_between_the_samples_needs_shorter_steps():
    """The manual states this limit, and its cure."""
    event = ode.Event(lambda t, y, args: 0.5 - jnp.exp(-(((y - 0.37) / 0.02) ** 2)), NEWTON)

    def end(dtmax):
        controller = ode.PIDController(1e-8, 1e-8, dtmax=np.array(dtmax))
        return solve(lambda t, y, _: 1, 0, 1, 0.0, dt0=1, controller=controller, event=event).ts[0]

    close([end(1.0), end(0.1)], [1, 0.37 - 0.02 * np.sqrt(np.log(2))], 1e-12)


@slow
@pytest.mark.parametrize(("direction", "time"), [(None, 0.6), (True, 0.6), (False, 1.4)])
def test_directions(direction, time):
    event = ode.Event({"a": lambda t, y, args: y[0] - 4.2}, optx.Bisection(1e-9, 1e-9), direction)
    close(solve(fall, 0, 2, np.array([0.0, 10]), dt0=2, event=event).ts[0], time, 1e-13)


@slow
def test_the_root_is_bracketed_where_newton_would_leave_the_step():
    event = ode.Event(lambda t, y, args: jnp.arctan(1e4 * (y - 0.1)), NEWTON)
    close(solve(lambda t, y, _: 1, 0, 1, 0.0, dt0=1, event=event).ts[0], 0.1, 1e-14)


@slow
def test_a_condition_that_starts_at_zero_fires_on_its_return():
    sol = solve(fall, 0, 100, np.array([0.0, 10]), dt0=100, event=ode.Event(height, NEWTON))
    close(sol.ts[0], 2, 1e-12)


@slow
def test_an_array_condition():
    event = ode.Event({"b": lambda t, y, args: t > 9, "a": lambda t, y, args: y - 1}, NEWTON)
    sol = solve(lambda t, y, _: jnp.array([[1.0, 4], [2, 3]]), 0, 1, np.zeros((2, 2)), dt0=1, event=event)
    close(sol.ts[0], 0.25, 1e-14)
    assert (sol.event_mask["a"].tolist(), sol.event_mask["b"]) == ([[False, True], [False, False]], False)


@slow
@pytest.mark.parametrize("finder", [None, NEWTON], ids=["step's end", "root"])
@pytest.mark.parametrize(
    "condition",
    [height, lambda t, y, args, **_: y[0] < 1, lambda t, y, args, **_: y[0] > 1],
    ids=["real", "bool", "at t0"],
)
def test_the_layout_is_diffraxs(finder, condition):
    def run(lib):
        subs = [
            lib.SubSaveAt(t1=True),
            lib.SubSaveAt(t0=True, ts=[0.2, 0.95, 1.05, 1.5], t1=True),
            lib.SubSaveAt(steps=True),
        ]
        options = {"event": lib.Event([condition], finder), "saveat": lib.SaveAt(subs=subs), "max_steps": 9}
        sol = lib.diffeqsolve(lib.ODETerm(fall), lib.Tsit5(), 0, 3, 0.375, jnp.array([5.0, 0]), **options)
        return sol.ts[:2], sol.ys[:2], sol.event_mask, lib.is_event(sol.result), sol.stats["num_steps"]

    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-8), run(ode), run(diffrax))


def test_steady_state_is_judged_per_component():
    event = ode.Event(ode.steady_state_event(1e-6, 1e-12))
    sol = solve(lambda t, y, _: jnp.stack([0, 1e-3 - y[1]]), 0, np.inf, np.array([1e6, 0]), event=event, max_steps=None)
    np.testing.assert_allclose(sol.ys[0, 1], 1e-3, rtol=2e-6)


@slow
def test_the_deprecated_events():
    def stop(event):
        with pytest.warns(DeprecationWarning, match="deprecated"):
            return solve(decay, 0, 50, 1.0, 1.0, dt0=0.5, controller=CONSTANT, discrete_terminating_event=event).ts[0]

    assert stop(ode.DiscreteTerminatingEvent(lambda state, **_: (state.y < 0.5) & (state.tprev > 1.2))) == 1.5
    assert stop(ode.SteadyStateEvent(0, 0.01)) == 5


def bouncing(p, solver=ode.Tsit5(), end=2.6, sign=1, **options):
    """A ball dropped from `drop`, with restitution `e`. With `sign` -1, time runs the other way."""
    drop, e = p
    event = ode.Event(height, effect=lambda t, y, e: y * jnp.stack([1, -e]), max_events=options.pop("max_events", 4))
    y0 = jnp.stack([drop, 0])
    return solve(lambda t, y, _: sign * fall(t, y, _), 0, sign * end, y0, e, solver=solver, event=event, **options)


def exact_bounces(p, t):
    """The first two landings, and the height at a `t` between the second and third."""
    drop, e = p
    first = jnp.sqrt(drop / 5)
    second = first * (1 + 2 * e)
    return jnp.stack([first, second, 10 * first * e**2 * (t - second) - 5 * (t - second) ** 2])


BALL = np.array([5.0, 0.6])


@pytest.mark.native
@each(*FAMILIES, ode.SSPRK33(), ode.DOP853(), ode.HalfSolver(ode.Bosh3()), quick=["Tsit5"])
def test_a_bouncing_ball_in_every_family(solver):
    def outputs(p):
        options = {"dt0": 0.3, "controller": CONSTANT} if isinstance(solver, ode.SSPRK33) else {}
        sol = bouncing(p, solver, saveat=ode.SaveAt(ts=[2.5], dense=True), **options)
        return jnp.stack([*sol.event_ts[:2], sol.ys[0, 0]]), sol

    value, pull, sol = jax.vjp(outputs, BALL, has_aux=True)
    true_value, true_pull = jax.vjp(lambda p: exact_bounces(p, 2.5), BALL)
    close(value, true_value, 1e-6)
    close(pull(np.array([1.0, 2, 3])), true_pull(np.array([1.0, 2, 3])), 1e-5)
    close(sol.event_ys[:2], [[0, -10], [0, -6]], 1e-6)
    assert np.isinf(sol.event_ts[2:]).all()
    assert ode.is_successful(sol.result)
    close([sol.evaluate(sol.event_ts[0], left=left)[1] for left in (True, False)], [-10, 6], 1e-6)
    close(sol.evaluate(0.9999)[0], 5 - 5 * 0.9999**2, 1e-6)


@slow
@pytest.mark.parametrize("controller", [TIGHT, CONSTANT], ids=["adaptive", "constant"])
def test_bounces_backwards_in_a_batch_with_second_derivatives(controller):
    def outputs(p):
        sol = bouncing(p, sign=-1, controller=controller, dt0=-0.25)
        return sol.ys[0, 0] - sol.event_ts[1]

    balls = np.array([BALL, [5.5, 0.7]])
    close(
        jax.jit(jax.vmap(jax.hessian(outputs)))(balls),
        jax.vmap(jax.hessian(lambda p: exact_bounces(p, 2.6)[1:].sum()))(balls),
    )


@pytest.mark.xla
@each(ode.Tsit5(), ode.Vern9(), ode.Rodas4P(), ode.Radau5())
def test_no_ball_among_many_meets_a_root_twice(solver):
    """At a root the height is rounding noise, which is larger where the interpolant has large coefficients."""
    drop, e = np.random.default_rng(0).uniform([[0.01], [0.5]], [[100], [0.99]], (2, 500))
    landings = np.sqrt(drop / 5)[:, None] * (2 * np.cumsum(e[:, None] ** np.arange(8), axis=1) - 1)
    ends = landings[:, -2:].mean(axis=1)
    found = jax.vmap(lambda p, end: bouncing(p, solver, end, max_events=7).event_ts)(np.stack([drop, e], 1), ends)
    close(found, landings[:, :7])


@slow
def test_constant_steps_keep_their_grid():
    sol = bouncing(BALL, dt0=0.6, controller=CONSTANT, saveat=ode.SaveAt(steps=True), max_steps=9)
    close(reached(sol), [0.6, 1, 1.2, 1.8, 2.2, 2.4, 2.6], 1e-13)
    close(sol.ys[4], [0, -6], 1e-12)


@each(ode.Tsit5(), ode.Rodas4P())
def test_events_that_pile_up_say_so(solver):
    def rest(floor, drop, e):
        event = ode.Event(
            lambda t, y, args: y[0] - floor, effect=lambda t, y, args: y * jnp.stack([1, -e]), max_events=500
        )
        return solve(fall, 0, 100, jnp.stack([floor + drop, 0]), solver=solver, event=event, throw=False)

    floor, (drop, e) = np.repeat([0, 1, -1e3], 50), np.random.default_rng(0).uniform(0.1, [[20], [0.8]], (2, 150))
    sol = jax.vmap(rest)(floor, drop, e)
    assert (sol.result == ode.RESULTS.events_piled_up).all()
    close((sol.t_reached, sol.ys[:, 0, 0]), (np.sqrt(drop / 5) * (1 + e) / (1 - e), floor), 1e-5)


@slow
def test_too_many_events_say_so():
    sol = bouncing(BALL, end=3.5, max_events=2, throw=False)
    assert sol.result == ode.RESULTS.max_events_reached
    close((*sol.event_ts, sol.t_reached), (1, 2.2, 2.92))
    assert ode.is_successful(bouncing(BALL, max_events=2).result)


@slow
def test_an_effect_that_leaves_the_condition_alone_fires_once_per_crossing():
    event = ode.Event(
        [lambda t, y, args: jnp.sin(y[0]), lambda t, y, args: y[1] > 2.5],
        effect=[lambda t, y, args: y + np.array([0, 1]), None],
    )
    sol = solve(lambda t, y, _: [1, 0], 0, 20, np.zeros(2), event=event, dt0=0.5, controller=CONSTANT)
    close(sol.event_ts[:4], [np.pi, 2 * np.pi, 3 * np.pi, 9.5], 1e-13)
    assert (sol.event_indices[:4].tolist(), sol.event_mask) == ([0, 0, 0, 1], [False, True])


@each(ode.Tsit5(), ode.BDF(), ode.Kvaerno5())
def test_neurons_that_fire_together(solver):
    """v′ = current − v fires at 1 and resets to 0, with period log(current / (current − 1))."""

    def second_spikes(currents):
        def reset(i):
            return lambda t, v, args: v.at[i].set(0)

        event = ode.Event(
            [lambda t, v, args, i=i: v[i] - 1 for i in range(2)], effect=[reset(0), reset(1)], max_events=6
        )
        sol = solve(lambda t, v, currents: currents - v, 0, 1.5, np.zeros(2), currents, solver=solver, event=event)
        return jnp.stack([jnp.where(sol.event_indices == i, sol.event_ts, 0).max() for i in range(2)])

    currents = np.array([2.0, 2.0])
    close(second_spikes(currents), 2 * np.log(currents), 1e-6)
    close(jax.jacrev(second_spikes)(currents), -np.eye(2), 1e-5)


@slow
def test_impulses_reject_no_constant_step():
    impulses, saveat = ode.Impulses([0, 0.5, 0.5], lambda i, t, y, args: y + 1), ode.SaveAt(steps=True)
    options = {"solver": ode.Euler(), "dt0": 0.25, "controller": CONSTANT, "max_steps": 4}
    sol = solve(lambda t, y, _: 4, 0, 1, 0.0, impulses=impulses, saveat=saveat, **options)
    assert [sol.stats[f"num_{name}steps"] for name in ("", "accepted_", "rejected_")] == [4, 4, 0]
    close((sol.ts, sol.ys), ([0.25, 0.5, 0.75, 1], [2, 3, 6, 7]), 1e-15)


def test_gradient_beside_a_boolean_condition_alone():
    def final(k):
        event = ode.Event(lambda t, y, k: t >= 0.5)
        return solve(decay, 0, 2, 1.0, k, dt0=0.125, controller=CONSTANT, event=event).ys[0]

    close(jax.grad(final)(1.0), -0.5 * np.exp(-0.5))


@pytest.mark.xla
def test_an_impulse_across_a_threshold_fires_the_event():
    def spike(at):
        impulses, event = (
            ode.Impulses(at[None], lambda i, t, v, args: v + 2),
            ode.Event(lambda t, v, args: v - 1, NEWTON),
        )
        sol = solve(decay, 0, 2, 0.5, 1.0, event=event, impulses=impulses)
        return jnp.stack([sol.ts[0], sol.ys[0]])

    close(jax.jvp(spike, (jnp.array(0.7),), (1.0,)), [[0.7, 2 + 0.5 * np.exp(-0.7)], [1, -0.5 * np.exp(-0.7)]])


def test_restarting_by_hand_at_an_event():
    def final(s):
        def field(t, y, s):
            return jnp.where(t < s, 2, -1)

        event, controller = (
            ode.Event(lambda t, y, s, **_: t - s, NEWTON),
            ode.PIDController(1e-9, 1e-9, jump_ts=s[None]),
        )
        first = solve(field, 0, 2, 0.0, s, event=event, controller=controller)
        return solve(field, first.ts[0], 2, first.ys[0], s).ys[0]

    close(jax.value_and_grad(final)(jnp.array(0.7)), (0.1, 3))


@slow
def test_restarting_by_hand_when_only_the_field_knows_the_jump():
    def final(s):
        def field(t, y, s):
            return jnp.where(t < s, 2, -1)

        first = solve(field, 0, 2, 0.0, s, event=ode.Event(lambda t, y, s, **_: t - s, NEWTON))
        return solve(field, first.ts[0], 2, first.ys[0], s).ys[0]

    close(jax.vmap(jax.grad(final))(np.array([0.3, 0.7, 1.0, 1.234])), np.full(4, 3), 1e-6)


@each(ode.Tsit5(), ode.Rodas5P())
def test_an_event_on_the_surface_where_the_field_jumps(solver):
    def final(p):
        event = ode.Event(lambda t, y, p: y[0] - p[0], effect=lambda t, y, p: y * np.array([1, 2]))
        field = lambda t, y, p: jnp.where(y[0] < p[0], jnp.stack([p[1], y[0]]), jnp.array([1.0, 0]))  # noqa: E731
        return solve(field, 0, 2, np.zeros(2), p, solver=solver, event=event).ys[0].sum()

    p = np.array([1.3, 3.0])
    close(jax.grad(final)(p), jax.grad(lambda p: p[0] + 2 - p[0] / p[1] + p[0] ** 2 / p[1])(p), 1e-5)


@pytest.mark.xla
def test_the_time_of_an_event_keeps_its_cotangent_through_tiny_steps():
    """BDF starts again with steps as short as the tolerance, and their lengths have huge cotangents."""

    def final(k, tolerance):
        term = ode.ODETerm(lambda t, y, k: jnp.stack([-y[1], y[1] - k * y[0]]), mass_matrix=[1, 0])
        event = ode.Event(lambda t, y, k: y[0] - 0.5, effect=lambda t, y, k: y.at[0].set(1))
        steps = ode.PIDController(tolerance, tolerance)
        return solve(term, 0, 1, np.ones(2), k, solver=ode.BDF(), controller=steps, event=event).ys[0, 0]

    slope = jax.jit(jax.grad(final))
    for tolerance in 1e-9, 1e-10, 1e-11, 1e-12:
        close(slope(1.05, tolerance), -2 * np.exp(-1.05), 300 * tolerance)


@pytest.mark.xla
@each(ode.Rodas5P(), ode.BDF())
def test_an_effect_on_a_dae_is_made_consistent(solver):
    def final(k):
        term = ode.ODETerm(lambda t, y, k: jnp.stack([-y[1], y[1] - k * y[0]]), mass_matrix=[1, 0])
        event = ode.Event(lambda t, y, k: y[0] - 0.5, effect=lambda t, y, k: y.at[0].set(1))
        return solve(term, 0, 1, np.ones(2), k, solver=solver, event=event).ys[0, 1]

    close(jax.value_and_grad(final)(1.0), jax.value_and_grad(lambda k: 2 * k * jnp.exp(-k))(1.0), 1e-6)


def dosed(p, times, solver=ode.Tsit5(), sign=1, **options):
    def dose(i, t, y, p):
        return y + p[1 + i]

    saveat, impulses = ode.SaveAt(t0=True, ts=sign * np.array([0, 1, 1.5]), t1=True), ode.Impulses(sign * times, dose)
    return solve(
        lambda t, y, p: -sign * p[0] * y,
        0,
        sign * 3,
        1.0,
        p,
        solver=solver,
        saveat=saveat,
        impulses=impulses,
        **options,
    ).ys


def exact_doses(p, times):
    ts = np.array([0, 0, 1, 1.5, 3])[:, None]
    acts = (times >= 0) & (times < ts)
    return jnp.exp(-p[0] * ts[:, 0]) + jnp.where(acts, p[1:] * jnp.exp(-p[0] * (ts - times)), 0).sum(axis=1)


@pytest.mark.native
@paired(solver=[*FAMILIES, ode.DOP853()], sign=[1, -1])
def test_repeated_doses(solver, sign):
    """At t0, at a save time, twice at once, at t1, and outside the solve, in no order."""
    p, times, weights = (
        np.array([0.7, 1, 2, 3, 4, 5, 6, 7]),
        np.array([2.0, 0, 1, 2, 3, -1, 4]),
        np.array([0.0, 0, 0, 1, 2]),
    )
    (value, pull), (true_value, true_pull) = (
        jax.vjp(f, p, times) for f in (lambda *x: dosed(*x, solver, sign), exact_doses)
    )
    close(value, true_value, 1e-6)
    close(np.hstack(pull(weights)), np.hstack(true_pull(weights)), 1e-5)


@slow
def test_doses_between_constant_steps_in_forward_mode():
    p, times = np.array([0.7, 1, 2]), np.array([0.33, 1.2])
    close(
        jax.jacfwd(lambda ts: dosed(p, ts, dt0=0.05, controller=CONSTANT))(times), jax.jacfwd(exact_doses, 1)(p, times)
    )


@slow
def test_equal_times_act_in_the_order_of_their_indices():
    impulses = ode.Impulses([0.5, 0.5, 0.5], lambda i, t, y, args: 10 * y + i + 1)
    assert solve(lambda t, y, _: 0, 0, 1, 0.0, impulses=impulses).ys[0] == 123


class Lagging(ode.Euler):
    """It keeps its own copy of the state."""

    def init(self, terms, t0, t1, y0, args):
        return y0

    def step(self, terms, t0, t1, y0, args, state, made_jump):
        y1, _, info, _, result = super().step(terms, t0, t1, state, args, None, made_jump)
        return y1, None, info, y1, result


@slow
def test_the_state_of_a_users_solver_is_restarted():
    impulses = ode.Impulses([0.5], lambda i, t, y, args: y + 10)
    close(
        solve(lambda t, y, _: 1, 0, 1, 0.0, solver=Lagging(), dt0=0.2, controller=CONSTANT, impulses=impulses).ys[0], 11
    )


@slow
@pytest.mark.parametrize(
    ("options", "result"),
    [
        ({"event": ode.Event(lambda t, y, args: jnp.sqrt(0.5 - t) + 1)}, "nonfinite_condition"),
        ({"impulses": ode.Impulses([0.5], lambda i, t, y, args: y / 0)}, "nonfinite_effect"),
    ],
)
def test_nan_is_named(options, result):
    assert solve(decay, 0, 1, 1.0, 1.0, throw=False, **options).result == getattr(ode.RESULTS, result)


@slow
def test_float32_without_leaks_and_inside_shard_map():
    printed = run_in_child("""
        import jax
        jax.config.update("jax_num_cpu_devices", 2)
        import jax.numpy as jnp, odesolve as ode
        from tests.common import FAMILIES, mesh_of_two

        def landing(e):
            event = ode.Event(lambda t, y, args: y[0], effect=lambda t, y, args: y * jnp.stack([1, -e]), max_events=3)
            term, controller = ode.ODETerm(lambda t, y, args: jnp.stack([y[1], -10])), ode.PIDController(1e-5, 1e-5)
            kick = ode.Impulses([2.4], lambda i, t, y, args: y + e)
            y0 = jnp.array([5.0, 0])
            options = {"event": event, "impulses": kick, "stepsize_controller": controller}
            return ode.diffeqsolve(term, ode.Tsit5(), 0, 2.5, None, y0, **options).event_ts[1]

        with jax.checking_leaks(), jax.numpy_rank_promotion("raise"):
            print(*jax.value_and_grad(landing)(0.6))
        mesh = mesh_of_two()
        split = jax.P("members")
        both = jax.shard_map(jax.vmap(jax.grad(landing)), mesh=mesh, in_specs=split, out_specs=split)
        print(*jax.jit(both)(jnp.array([0.5, 0.6])))
    """)
    close(np.array(printed.split(), float), [2.2, 2, 2, 2], 1e-4)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: {"event": ode.Event(3.0)}, "`cond_fn`"),
        (lambda: {"event": ode.Event([])}, "`cond_fn`"),
        (lambda: {"event": ode.Event(lambda t, y, args: 1)}, "`cond_fn`"),
        (lambda: {"event": ode.Event(height, "newton")}, "`root_finder`"),
        (lambda: {"event": ode.Event(height, direction=-1)}, "`direction`"),
        (lambda: {"event": ode.Event([height, height], direction=[True])}, "`direction`"),
        (lambda: {"event": ode.Event([height, height], effect={"a": None})}, "`effect`"),
        (lambda: {"event": ode.Event(height, effect=lambda t, y, args: jnp.ones(3))}, "`effect`"),
        (lambda: {"event": ode.Event(height, effect=height, max_events=0)}, "`max_events`"),
        (lambda: {"event": ode.Event(height, effect=height, max_events=2**31 - 1), "y0": np.ones(999)}, "`max_events`"),
        (lambda: {"event": ode.Event(ode.steady_state_event()), "controller": CONSTANT, "dt0": 0.1}, "`rtol`"),
        (lambda: {"impulses": [0.5]}, "`impulses`"),
        (lambda: {"impulses": ode.Impulses([np.nan], lambda i, t, y, args: y)}, "`impulses`"),
        (lambda: {"impulses": ode.Impulses([0.5], lambda t, y, args: y)}, "`effect`"),
    ],
)
def test_bad_input_is_named(make, named):
    with pytest.raises(ValueError, match=named):
        solve(decay, 0, 1, **{"y0": np.ones(2), "args": 1.0} | make())
