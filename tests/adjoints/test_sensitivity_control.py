"""Derivatives that need shorter steps than their solution does. Most solutions here are constant."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import grad, jacfwd, jit, vmap

import odesolve as ode
from tests.common import FAMILIES, close, decay, each, mesh_of_two, paired, solve

slow = pytest.mark.slow
MODES = pytest.mark.parametrize("derivative", [grad, jacfwd])
UNCONTROLLED = ode.RecursiveCheckpointAdjoint(control_sensitivities=False)
WAVE = np.sin(50) / 5  # The integral of cos 5t over [0, 10].


def pid(tolerance, **options):
    return ode.PIDController(tolerance, tolerance, **options)


def wave(t, y, a):
    return a * jnp.cos(5 * t)


def waved(a, tolerance=1e-8, field=wave, **options):
    return solve(field, 0, 10, 1.0, a, **{"controller": pid(tolerance)} | options).ys[0]


def test_without_control_the_derivative_is_wrong():
    assert abs(grad(waved)(0.0, adjoint=UNCONTROLLED) - WAVE) > 1


@each(*FAMILIES, ode.Bosh3(), ode.DOP853(), ode.HalfSolver(ode.Bosh3()), quick=["Tsit5", "Rodas5P", "BDF"])
def test_every_family(solver):
    close(grad(waved)(0.0, 1e-7, solver=solver, max_steps=20_000), WAVE, 1e-3, atol=0)


@MODES
def test_an_integrable_singularity(derivative):
    def field(t, y, k):
        return k * (jnp.where(t > 0, t, np.inf) ** -0.5 + jnp.cos(20 * t))

    close(derivative(waved)(0.0, field=field), 2 * np.sqrt(10) + np.sin(200) / 20, 1e-5)


@MODES
def test_the_unit_of_a_parameter_does_not_matter(derivative):
    def final(a, unit):
        return waved(a, 1e-6, lambda t, y, a: unit * wave(t, y, a))

    units = np.array([1e-30, 1e-9, 1, 1e9, 1e30])
    found = jit(vmap(derivative(final), (None, 0)))(0.0, units) / units
    close(found, WAVE, 1e-4, atol=0)


@pytest.mark.parametrize("as_array", [False, True], ids=["scalars", "array"])
def test_a_small_influence_beside_a_large_one(as_array):
    def final(p):
        return waved(p, 1e-6, lambda t, y, p: p[0] + 1e-9 * p[1] * jnp.cos(5 * t))

    gradient = jit(grad(final))
    for value in (0.0, 1.0):
        close(gradient(np.full(2, value) if as_array else (value, value)), [10, 1e-9 * WAVE], 1e-2, atol=0)


def test_a_small_influence_through_the_kernel_of_a_convolution():
    def field(t, y, p):
        return p[0] + jnp.convolve(jnp.ones(3), 1e-9 * p[1] * jnp.cos(5 * t), "valid")[0]

    gradient = jit(grad(lambda p: waved(p, 1e-6, field)))
    for value in (0.0, 1.0):
        drift, kernel = gradient((value, np.full(2, value)))
        close([drift, *kernel], [10, 1e-9 * WAVE, 1e-9 * WAVE], 1e-2, atol=0)


def test_a_small_influence_in_a_field_that_does_not_read_the_time():
    def final(p):
        def field(t, y, p):
            return jnp.stack([1.0, p[0] + 1e-9 * p[1] * jnp.cos(5 * y[0])])

        return solve(field, 0, 10, np.array([0.0, 1]), p, controller=pid(1e-6)).ys[0, 1]

    gradient = jit(grad(final))
    for value in (0.0, 1.0):
        close(gradient(np.full(2, value)), [10, 1e-9 * WAVE], 1e-2, atol=0)


def test_a_state_that_is_driven_far_beyond_its_start():
    gradient = jit(grad(lambda p: waved(p, 1e-6, lambda t, y, p: p[0] + p[1] * jnp.cos(5 * t))))
    for drive in (1e3, 1e6):
        close(gradient(np.array([drive, 0])), [10, WAVE], 1e-2, atol=0)


@pytest.mark.xla
def test_float32_at_loose_tolerances():
    """Rounding soon changes every step of such a solve, so one alone says little."""
    with jax.enable_x64(False):
        loose = ode.PIDController(1e-3, 1e-6)
        found = [grad(waved)(0.0, controller=loose, dt0=dt0) for dt0 in np.geomspace(1e-3, 0.1, 21).tolist()]
    assert np.median(abs(np.array(found) / WAVE - 1)) < 0.02


@MODES
def test_the_initial_state_at_an_equilibrium(derivative):
    def final(x0):
        return solve(lambda t, y, _: jnp.stack([y[1], -9 * jnp.sin(y[0])]), 0, 10, jnp.stack([x0, 0])).ys[0, 0]

    close(derivative(final)(0.0), np.cos(30), 1e-6)


def test_no_step_changes_where_the_derivative_follows_the_solution():
    def steps(y0):
        sol = solve(decay, 0, 2, y0, 0.7)
        return sol.ys[0], sol.stats["num_steps"]

    assert grad(steps, has_aux=True)(3.0)[1] == steps(3.0)[1]


@MODES
def test_a_field_that_reads_an_earlier_solve(derivative):
    def final(k):
        def spring(t, y, k):
            return jnp.stack([y[1], -k * y[0]])

        first = solve(spring, 0, 20, np.array([1.0, 0]), k, controller=pid(1e-8), saveat=ode.SaveAt(dense=True))
        second = solve(lambda t, y, _: first.evaluate(t)[0] - y, 0, 20, 0.0, controller=pid(1e-8))
        return second.ys[0], second.stats["num_steps"]

    def exact(k):
        w = jnp.sqrt(k)
        return (jnp.cos(20 * w) + w * jnp.sin(20 * w) - np.exp(-20)) / (1 + k)

    found, steps = derivative(final, has_aux=True)(1.0)
    close(found, grad(exact)(1.0), 1e-6)
    assert steps < 400


KNOTS = np.linspace(0, 10, 101)
TRAPEZIUM = np.r_[0.05, np.full(99, 0.1), 0.05]
TABLES = {
    "interp": (lambda t, u: jnp.interp(t, KNOTS, u), TRAPEZIUM),
    "LinearInterpolation": (lambda t, u: ode.LinearInterpolation(KNOTS, u).evaluate(t), TRAPEZIUM),
    "index": (lambda t, u: u[(10 * t).astype(int)], np.r_[np.full(100, 0.1), 0]),
    "derived": (lambda t, u: jnp.interp(t, KNOTS, 2 * u) / 2, TRAPEZIUM),
}


@pytest.mark.parametrize("data", [np.zeros(101), np.ones(101), np.sin(KNOTS)], ids=["zeros", "ones", "smooth"])
@pytest.mark.parametrize("name", TABLES)
def test_each_entry_of_a_table(name, data):
    close(_of_table(name)(data), TABLES[name][1], 1e-6)


@functools.cache
def _of_table(name):
    return jit(grad(lambda u: waved(u, 1e-6, lambda t, y, u: TABLES[name][0](t, u))))


@paired(rows=[20_001, 2100], solver=[ode.Tsit5(), ode.BDF()])
def test_a_table_with_more_rows_than_max_steps_allows(rows, solver):
    ts = np.linspace(0, 10, rows)
    found = grad(waved)(np.sin(ts), 1e-6, lambda t, y, u: jnp.interp(t, ts, u), solver=solver, max_steps=1000)
    close(found / ts[1], np.r_[0.5, np.ones(rows - 2), 0.5], 1e-3)


def test_the_unit_of_a_table_does_not_matter():
    def field(t, y, p):
        return p[2] * jnp.interp(t, KNOTS[::25], p[0]) * jnp.cos(5 * t) + p[1]

    gradient = jit(grad(lambda table, drift, unit: waved((table, drift, unit), 1e-6, field), (0, 1)))
    for value, unit in [(1.0, 1.0), (1e-9, 1.0), (0.0, 1e-9), (0.0, 1e9)]:
        close(gradient(np.full(5, value), 1.0, unit)[0].sum() / unit, WAVE, 1e-2, atol=0)


def leaking(read, u, **options):
    sol = solve(lambda t, y, u: read(t, u) - y, 0, 10, 0.0, u, **{"controller": pid(1e-6)} | options)
    return sol.ys[0], sol.stats["num_steps"]


@pytest.mark.filterwarnings("error")
def test_known_data_times_a_parameter_is_no_table():
    ts = np.linspace(0, 10, 10_000)
    found, steps = grad(leaking, 1, has_aux=True)(lambda t, a: jnp.interp(t, ts, a * np.sin(ts)), 0.0)
    close(found, (np.sin(10) - np.cos(10) + np.exp(-10)) / 2, 1e-4)
    assert steps < 100


def test_a_periodic_table_that_is_read_many_times_over():
    gradient = jit(grad(lambda u, rate: leaking(lambda t, u: u[(rate * t % 4).astype(int)], u, max_steps=400)[0]))
    for rate in (2, 100):
        exact = np.diff(np.exp(np.arange(10 * rate + 1) / rate - 10)).reshape(-1, 4).sum(axis=0)
        close(gradient(np.ones(4), 1.0 * rate), exact, 1e-5)


def test_a_parameter_that_also_decides_the_place_in_a_table():
    def field(t, y, a):
        return wave(t, y, a) * jnp.interp(t - a, KNOTS, np.ones(101))

    close(grad(waved)(0.0, field=field), WAVE, 1e-5, atol=0)


def test_a_short_table_that_the_state_reads():
    def final(u):
        return solve(
            lambda t, y, u: jnp.stack([1, u[y[0].astype(int)]]), 0, 10, np.zeros(2), u, controller=pid(1e-6)
        ).ys[0, 1]

    close(grad(final)(np.zeros(10)), 1, 5e-3)


@paired(solver=[ode.Rodas5P(), ode.Radau5(), ode.BDF()], derivative=[grad, jacfwd])
def test_mass_matrices(solver, derivative):
    def regular(a):
        term = ode.ODETerm(lambda t, y, a: wave(t, y, a) * np.ones(2), mass_matrix=np.diag([2.0, 4]))
        return solve(term, 0, 10, np.ones(2), a, solver=solver, controller=pid(1e-8)).ys[0].sum()

    def singular(a):
        term = ode.ODETerm(lambda t, y, a: jnp.stack([y[1], y[1] - wave(t, y, a)]), mass_matrix=np.diag([1.0, 0]))
        return solve(term, 0, 10, np.array([1.0, 0]), a, solver=solver, controller=pid(1e-8)).ys[0, 0]

    close([derivative(f)(0.0) for f in (regular, singular)], [0.75 * WAVE, WAVE], 1e-4, atol=0)


def test_the_mass_matrix_itself():
    def final(m):
        term = ode.ODETerm(lambda t, y, _: jnp.stack([1, 0]), mass_matrix=jnp.array([[1, 0], [m, 1]]))
        return solve(term, 0, 10, np.zeros(2), solver=ode.Rodas5P()).ys[0, 1]

    close(grad(final)(0.0), -10)


def test_a_field_with_only_a_reverse_rule():
    times = jax.custom_vjp(jnp.multiply)
    times.defvjp(lambda a, b: (a * b, (a, b)), lambda saved, g: (g * saved[1], g * saved[0]))
    close(grad(waved)(0.0, field=lambda t, y, a: times(a, jnp.cos(5 * t))), WAVE, 1e-5, atol=0)


def test_a_reverse_rule_on_the_host_warns():
    doubled = jax.custom_vjp(lambda a: 2 * a)
    doubled.defvjp(lambda a: (2 * a, None), lambda _, g: (jax.pure_callback(lambda g: 2 * g, g, g),))
    with pytest.warns(UserWarning, match="not controlled since the field has a reverse derivative"):
        close(grad(waved)(1.0, field=lambda t, y, a: wave(t, y, doubled(a))), 2 * WAVE, 1e-6)


def test_a_collective_warns_unless_control_is_off():
    def total(a, **options):
        def field(t, y, a):
            return jax.lax.pmean(wave(t, y, a), "i")

        return vmap(lambda a: waved(a, field=field, **options), axis_name="i")(a).sum()

    with pytest.warns(UserWarning, match="not controlled since the field holds a collective"):
        close(grad(total)(np.ones(2)), WAVE, 1e-6)
    with warnings.catch_warnings(action="error"):
        close(grad(total)(np.ones(2), adjoint=UNCONTROLLED), WAVE, 1e-6)


class Cautious(ode.PIDController):
    def adapt_step_size(self, *arguments):
        return super().adapt_step_size(*arguments)


def test_a_users_controller():
    close(grad(waved)(0.0, controller=Cautious(1e-8, 1e-8)), WAVE, 1e-5, atol=0)


@pytest.mark.xla
def test_after_impulses_and_events():
    def final(a):
        impulses = ode.Impulses([2.0, 2.0, 7.0], lambda i, t, y, a: 2 * y)
        event = ode.Event(lambda t, y, a: t - 4.0, effect=lambda t, y, a: y / 4)
        return waved(a, impulses=impulses, event=event)

    parts = np.diff(np.sin(5 * np.array([0, 2, 4, 7, 10]))) / 5
    close(grad(final)(0.0), parts @ [2, 0.5, 2, 1], 1e-5)


@slow
def test_on_two_devices():
    mesh = mesh_of_two()
    spread = jax.shard_map(vmap(grad(waved)), mesh=mesh, in_specs=jax.P("members"), out_specs=jax.P("members"))
    close(jit(spread)(np.zeros(4)), WAVE, 1e-5, atol=0)


@pytest.mark.parametrize(
    ("field", "options"),
    [
        (lambda t, y, a: a[0] * jnp.cos(500 * t), {"max_steps": 64}),
        (lambda t, y, a: a[0] * jnp.cos(500 * t), {"controller": pid(1e-8, dtmin=0.1, force_dtmin=False), "dt0": 0.1}),
        (lambda t, y, a: a[0] / jnp.maximum(abs(t - 3), 1e-300), {}),
    ],
    ids=["max_steps", "dtmin", "no integral"],
)
def test_a_failure_names_the_derivative(field, options):
    def final(a, throw):
        sol = solve(field, 0, 10, 1.0, jnp.full(8, a), throw=throw, **{"controller": pid(1e-8)} | options)
        return sol.ys[0], sol.result

    assert final(0.0, True)[1] == ode.RESULTS.successful
    assert grad(final, has_aux=True)(0.0, False)[1] == ode.RESULTS.sensitivity_unresolved
    with pytest.raises(Exception, match=r"derivative.*control_sensitivities=False"):
        grad(final, has_aux=True)(0.0, True)


def test_a_failure_of_the_solution_is_not_blamed_on_the_derivative():
    def final(a):
        sol = solve(wave, 0, 10, 1.0, a, max_steps=16, throw=False)
        return sol.ys[0], sol.result

    assert grad(final, has_aux=True)(1.0)[1] == ode.RESULTS.max_steps_reached
