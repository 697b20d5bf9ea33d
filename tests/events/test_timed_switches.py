"""Switches that depend on time alone. Each expected value is a closed form, differentiated by JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import odesolve as ode
from tests.common import FAMILIES, close, each, mesh_of_two, solve
from tests.released.solves import Wrapped

SWITCHES = "num_located_switches"


def end(field, t0, t1, y0, args=None, **options):
    return solve(field, t0, t1, y0, args, **options).ys[-1]


def infusion(t, y, p):
    return jnp.where((t > p[0]) & (t < p[0] + p[1]), 100 / p[1], 0) - 0.2 * y


def infused(p, t=10):
    return 500 / p[1] * (jnp.exp(0.2 * (p[0] + p[1] - t)) - jnp.exp(0.2 * (p[0] - t)))


P = np.array([1.5, 2.0])


@pytest.mark.native
@each(*FAMILIES, ode.HalfSolver(ode.Bosh3()), ode.DOP853(), quick=["Tsit5", "Rodas5P"])
def test_the_start_and_length_of_an_infusion(solver):
    value, gradient = jax.value_and_grad(lambda p: end(infusion, 0, 10, 0.0, p, solver=solver))(P)
    close(value, infused(P), 1e-6)
    close(gradient, jax.grad(infused)(P), 1e-5)


@pytest.mark.xla
@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd])
def test_the_length_of_a_dose(mode):
    def field(t, y, length):
        return jnp.where(t < length, 100 / length, 0) - 0.2 * y

    close(mode(lambda length: end(field, 0, 10, 0.0, length))(2.0), 1.7747, 1e-4)


@pytest.mark.parametrize(
    "second",
    [
        jax.hessian,
        pytest.param(lambda f: jax.jacfwd(jax.jacfwd(f)), marks=pytest.mark.slow),
        pytest.param(lambda f: jax.jacrev(jax.jacrev(f)), marks=pytest.mark.slow),
    ],
)
def test_second_derivatives(second):
    close(second(lambda p: end(infusion, 0, 10, 0.0, p))(P), jax.hessian(infused)(P), 1e-6)


@pytest.mark.native
@pytest.mark.parametrize("members", [3, pytest.param(70, marks=pytest.mark.slow)])
def test_each_member_has_its_own_switches(members):
    ps = np.stack([np.linspace(0.5, 5, members), np.geomspace(1e-3, 3, members)], axis=1)
    got = jax.vmap(jax.value_and_grad(lambda p: end(infusion, 0, 10, 0.0, p)))(ps)
    for a, b in zip(got, jax.vmap(jax.value_and_grad(infused))(ps), strict=True):
        close(a, b, 1e-5)


@pytest.mark.slow
def test_in_shard_map():
    ps, split = np.array([P, 2 * P]), jax.P("members")
    gradients = jax.vmap(jax.grad(lambda p: end(infusion, 0, 10, 0.0, p)))
    got = jax.jit(jax.shard_map(gradients, mesh=mesh_of_two(), in_specs=split, out_specs=split))(ps)
    close(got, jax.vmap(jax.grad(infused))(ps), 1e-6)


def test_backwards_in_time():
    def exact(p):
        return (1 - infused(p)) * np.exp(2)

    close(jax.grad(lambda p: end(infusion, 10, 0, 1.0, p))(P), jax.grad(exact)(P), 1e-6)


@pytest.mark.xla
@pytest.mark.native
def test_saved_rows_and_dense_output():
    def read(p):
        solution = solve(infusion, 0, 10, 0.0, p, saveat=ode.SaveAt(ts=[1, 2.5, 9], dense=True))
        return jnp.append(solution.ys, solution.evaluate(4.0))

    def exact(p):
        return jnp.stack([0, 500 / p[1] * (1 - jnp.exp(0.2 * (p[0] - 2.5))), infused(p, 9), infused(p, 4)])

    close(jax.jacrev(read)(P), jax.jacrev(exact)(P), 1e-6)


@pytest.mark.parametrize("kind", ["step_ts", "jump_ts"])
@pytest.mark.parametrize("moves", [True, False])
def test_a_time_that_the_controller_is_told_too(kind, moves):
    def area(s):
        controller = ode.PIDController(1e-8, 1e-8, **{kind: jnp.stack([s if moves else 0.5])})
        field = lambda t, y, s: jnp.stack([jnp.where(t < s, 0, 1) - y[0], y[0]])  # noqa: E731
        return end(field, 0, 1, jnp.array([1.0, 0]), s, controller=controller)[1]

    close(jax.grad(area)(0.5), np.exp(-0.5) - 1, 1e-6)


@pytest.mark.native
def test_beside_an_impulse_at_the_same_time_and_an_event():
    def stop(p):
        impulses = ode.Impulses(jnp.stack([p[1]]), lambda t, y, args, i: 2 * y)
        event = ode.Event(lambda t, y, args, **_: y - 10, effect=lambda t, y, args: 0 * y, max_events=2)
        field = lambda t, y, p: jnp.where(t < p[0], 1.0, 3.0)  # noqa: E731
        return solve(field, 0, 4, 0.0, p, impulses=impulses, event=event).event_ts[0]

    time, gradient = jax.value_and_grad(stop)(np.array([1.0, 1.0]))
    close(time, 1 + 8 / 3)
    close(gradient.sum(), 1 - 2 / 3)  # Apart, each has a kink here.


@jax.jit
def nested(t, width):
    return jax.jit(lambda t: (t > 6) * (t < 6 + width))(t)


def scanned(t, width):
    return lax.scan(lambda total, start: (total + (t > start) * (t < start + width / 2), None), 0.0, np.r_[3.0, 6])[0]


# Each is 1 for a total time of `width`, and 0 for the rest of (0, 10).
PULSES = {
    "product": lambda t, w: (t > 6) * (t < 6 + w),
    "remainder": lambda t, w: (t + 1) % 2 < w / 5,
    "floor": lambda t, w: jnp.array([0.0, 1, 0])[jnp.clip(jnp.floor((t - 6) / w) + 1, 0, 2).astype(int)],
    "cond": lambda t, w: lax.cond(t < 6, lambda: 0.0, lambda: lax.cond(t < 6 + w, lambda: 1.0, lambda: 0.0)),
    "jit": nested,
    "abs": lambda t, w: abs(t - 6) < w / 2,
    "square": lambda t, w: (t - 6) ** 2 < w**2 / 4,
    "sign": lambda t, w: (jnp.sign(t - 6) - jnp.sign(t - 6 - w)) / 2,
    "heaviside": lambda t, w: jnp.heaviside(t - 6, 1) - jnp.heaviside(t - 6 - w, 1),
    "searchsorted": lambda t, w: jnp.array([0.0, 1, 0])[jnp.searchsorted(jnp.stack([6, 6 + w]), t)],
    "select": lambda t, w: jnp.select([t < 6, t < 6 + w], [0.0, 1.0], 0.0),
    "piecewise": lambda t, w: jnp.piecewise(t, [t > 6, t > 6 + w], [1.0, 0.0, 0.0]),
    "vector": lambda t, w: jnp.sum((t > np.r_[3, 6]) & (t < np.r_[3, 6] + w / 2)),
    "scan": scanned,
    "cosine": lambda t, w: jnp.cos((t - 6) / 2) > jnp.cos(w / 4),
    "interp's ends": lambda t, w: jnp.interp(t, jnp.stack([6, 6 + w]), np.ones(2), left=0, right=0),
    "copysign": lambda t, w: (jnp.copysign(1, t - 6) - jnp.copysign(1, t - 6 - w)) / 2,
    "tan": lambda t, w: jnp.tan(t / 4) > jnp.tan(np.pi / 2 - w / 4),
    "arctan2": lambda t, w: abs(jnp.arctan2(jnp.sin(t - 6), jnp.cos(t - 6))) * (t > 3) + (t <= 3) < w / 2,
    "logaddexp": lambda t, w: jnp.logaddexp(t - 6, 6 - t) < jnp.logaddexp(w / 2, -w / 2),
    "interp": lambda t, w: jnp.interp(t, np.r_[0.0, 5, 10], np.r_[0.0, 5, 0]) > 5 - w / 2,
}
QUICK = ("product", "remainder", "floor", "cond", "jit", "cosine")


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in PULSES])
def test_no_pulse_is_missed(name):
    def area(width):
        field = lambda t, y, width: 1.0 * PULSES[name](t, width)  # noqa: E731
        return end(field, 0, 10, 0.0, width, controller=ode.PIDController(1e-3, 1e-6))

    both = jax.jit(jax.value_and_grad(area))
    for width in (1e-4, *np.linspace(0.1, 1.9, 50)):
        close(both(width), (width, 1), 1e-5, atol=0)


@pytest.mark.parametrize("method", ["RK45", pytest.param("BDF", marks=pytest.mark.slow)])
def test_a_pulse_in_solve_ivp(method):
    result = ode.solve_ivp(lambda t, y: 2 * (t > 6) * (t < 8) - y / 2, (0, 10), [0], method=method)
    close(result.y[0, -1], 4 * (np.exp(-1) - np.exp(-2)), 5e-3)


@pytest.mark.xla
def test_single_precision():
    with jax.enable_x64(False):
        gradient = jax.grad(lambda p: end(infusion, 0, 10, 0.0, p, controller=ode.PIDController(1e-4, 1e-6)))(P)
    close(gradient, jax.grad(infused)(P), 2e-3)


def test_a_table_is_read_by_the_hour():
    doses = np.random.default_rng(0).uniform(size=300)
    solution = solve(lambda t, y, args: jnp.asarray(doses)[t.astype(int)], 0, 300, 0.0, max_steps=100)
    close(solution.ys[0], doses.sum(), 1e-12)
    assert solution.stats[SWITCHES] == 299


def test_switches_that_recur_do_not_count_against_max_steps():
    close(solve(lambda t, y, args: 1.0 * (t % 1 < 0.01), 0, 20_000, 0.0, max_steps=50).ys[0], 200)


def test_a_fine_staircase_is_stepped_across_in_the_end():
    close(end(lambda t, y, args: jnp.cos(jnp.round(t, 12)), 0, 10, 0.0), np.sin(10))


def test_pulses_for_which_there_are_too_few_rows_fail_the_solve():
    options = {"max_steps": 400, "saveat": ode.SaveAt(t1=True, dense=True), "throw": False}
    close(end(lambda t, y, args: 1.0 * (t % 1 < 0.01), 0, 150, 0.0, **options), 1.5)
    assert (
        solve(lambda t, y, args: 1.0 * (t % 1 < 0.01), 0, 300, 0.0, **options).result == ode.RESULTS.max_steps_reached
    )


def test_thousands_of_switches_are_all_located():
    starts = np.linspace(0, 1, 2100, endpoint=False) + 1e-4
    solution = solve(lambda t, y, args: jnp.sum((t > starts) & (t < starts + 1e-5)), 0, 1, 0.0)
    close(solution.ys[0], 2100e-5)
    assert solution.stats[SWITCHES] == 4200


def test_rounding_at_a_slow_switch_is_not_counted():
    assert solve(lambda t, y, args: jnp.exp(-t) - jnp.exp(-1.05 * t) > 0.0179, 0, 10, 0.0).stats[SWITCHES] == 2


def test_a_branch_is_never_shown_a_time_beyond_its_switch():
    def field(t, y, args):
        return jnp.where(t < 1, jnp.sqrt(1 - t), jnp.sqrt(t - 1))

    close(end(field, 0, 2, 0.0), 4 / 3, 1e-6)


@each(ode.Rodas5P(), ode.Radau5())
def test_a_constraint_that_jumps(solver):
    def field(t, y, s):
        return jnp.stack([y[1], y[1] - jnp.where(t < s, 3, -3) * jnp.cos(t)])

    def position(s):
        return end(ode.ODETerm(field, mass_matrix=np.diag([1.0, 0])), 0, 2, np.r_[0.0, 3], s, solver=solver)[0]

    close(jax.value_and_grad(position)(0.8), (6 * np.sin(0.8) - 3 * np.sin(2), 6 * np.cos(0.8)), 1e-5)


def test_a_controlled_equation():
    path = ode.LinearInterpolation(np.r_[0.0, 2], np.r_[0.0, 6])

    def total(s):
        return end(ode.ControlTerm(lambda t, y, s: jnp.where(t < s, 1.0, 2.0), path).to_ode(), 0, 2, 0.0, s)

    close(jax.value_and_grad(total)(0.5), (10.5, -3))


def test_they_are_counted_or_turned_off():
    assert solve(infusion, 0, 10, 0.0, P).stats[SWITCHES] == 2
    assert SWITCHES not in solve(infusion, 0, 10, 0.0, P, locate_switches=False).stats


@pytest.mark.slow
def test_with_a_solver_of_the_users():
    close(jax.grad(lambda p: end(infusion, 0, 10, 0.0, p, solver=Wrapped()))(P), jax.grad(infused)(P), 1e-5)


@pytest.mark.slow
def test_without_jit():
    with jax.disable_jit():
        close(end(infusion, 0, 10, 0.0, P, controller=ode.PIDController(1e-4, 1e-4)), infused(P), 1e-4)


@pytest.mark.slow
def test_a_search_in_a_table_that_the_field_derives():
    def field(t, y, table):
        return table[:, 1][jnp.searchsorted(table[:, 0], t)]

    table = np.stack([np.arange(1.0, 400), np.random.default_rng(0).normal(size=399)], 1)
    close(solve(field, 0, 399, 0.0, table, controller=ode.PIDController(1e-3, 1e-3)).ys[0], table[:, 1].sum(), 1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_a_branch_that_is_nan_on_its_edge_beside_a_switch_at_the_same_time(order):
    def release(t, p):
        return lax.cond(t > p[0], lambda: p[1] * jnp.exp(2.5 * jnp.log(t - p[0])), lambda: 0.0)

    def field(t, y, p):
        return sum(part(t, p) for part in (release, lambda t, p: jnp.where(t < p[0], 1.0, 0))[::order])

    expected = jax.grad(lambda p: p[0] + p[1] * (3 - p[0]) ** 3.5 / 3.5)(P)
    close(jax.grad(lambda p: end(field, 0, 3, 0.0, p))(P), expected, 1e-6)
