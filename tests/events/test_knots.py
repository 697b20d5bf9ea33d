"""Tables that are read by time. Each field is an input, so the state is an area that the trapezium rule gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.interpolate

import odesolve as ode
from tests.common import FAMILIES, close, each, mesh_of_two, paired, solve

HOURS = np.arange(87_601.0)
END = HOURS[-1]
LOOSE = ode.PIDController(1e-3, 1e-6)
slow = pytest.mark.slow


def spike(rows, *places):
    return np.isin(np.arange(rows), places).astype(float)


def area(read, u, t1=END, t0=0, **options):
    return solve(lambda t, y, u: read(t, u), t0, t1, 0.0, u, **{"controller": LOOSE} | options).ys[0]


def interpolated(t, u):
    return jnp.interp(t, HOURS, u)


READS = {
    "interp": interpolated,
    "LinearInterpolation": lambda t, u: ode.LinearInterpolation(HOURS, u).evaluate(t),
    "in days": lambda t, u: jnp.interp(t / 24, HOURS / 24, u),
    "backwards": lambda t, u: jnp.interp(END - t, HOURS, u),
    "a column": lambda t, u: jax.vmap(interpolated, (None, 1))(t, jnp.stack([HOURS, u], 1))[1],
    "several times": lambda t, u: interpolated(t - np.array([0.0, 0.5, 900]), u).mean(),
    "scaled": lambda t, u: jnp.interp(t, HOURS, 300 + 2 * u) / 2 - 150,
    "capped": lambda t, u: jnp.minimum(interpolated(t, u), 1),
    "a difference": lambda t, u: interpolated(t, 2 * u) - interpolated(t, jnp.roll(u, 700)),
    "by the hour": lambda t, u: u[t.astype(int)],
    "cubic": lambda t, u: ode.CubicInterpolation(HOURS, (0 * u[1:], 0 * u[1:], jnp.diff(u), u[:-1])).evaluate(t),
}


@pytest.mark.native
@paired(quick=3, name=list(READS))
def test_a_spike_in_ten_years(name):
    found = jax.jit(lambda u: area(READS[name], u))
    for place in np.random.default_rng(0).integers(1000, 85_000, 10):
        close(found(spike(len(HOURS), place)), 1, 1e-6)


@slow
def test_a_table_in_a_branch():
    def read(t, u):
        return jax.lax.cond(t < 0.5, lambda: 0.0, lambda: interpolated(t, u))

    close(area(read, spike(len(HOURS), 33_333)), 1, 1e-6)


@each(*FAMILIES[1:], ode.Dopri5(), ode.Vern9(), quick=["AutoSwitch"])
def test_every_family(solver):
    close(area(interpolated, spike(len(HOURS), 9000, 61_234), solver=solver), 2, 3e-2)


@pytest.mark.xla
def test_a_wide_bump_on_a_noisy_trend():
    base = 1e-3 * np.sin(HOURS / 9000) + 1e-10 * np.random.default_rng(0).normal(size=len(HOURS))
    u = base + np.exp(-(((HOURS - 51_000) / 40) ** 2))
    close(area(interpolated, u, controller=ode.PIDController(1e-6, 1e-6)), np.trapezoid(u), 1e-3)


def test_a_spike_twice_a_day():
    close(area(interpolated, spike(len(HOURS), *range(500, 5000, 12))), 375, 2e-2)


def test_a_dense_train_of_spikes():
    """Steps that sampled these would keep those that missed the spikes, and come out short by 10% to 100%."""
    rng, hours = np.random.default_rng(0), HOURS[:8761]
    found = jax.jit(
        lambda u: area(lambda t, u: jnp.interp(t, hours, u), u, 8760, controller=ode.PIDController(1e-6, 1e-6))
    )
    rains = [(rng.random(8761) < share) * rng.exponential(1, 8761) for share in (0.1, 0.3)]
    for u in *(hours % period == 1 for period in (3, 4, 6)), *rains:
        close(found(1.0 * u), np.trapezoid(1.0 * u), 2e-4)


def test_hundreds_of_spikes_do_not_use_up_max_steps():
    close(area(interpolated, spike(len(HOURS), *range(50, 87_000, 174)), max_steps=1000), 500, 2e-2)


@pytest.mark.parametrize("rows", [5, pytest.param(101, marks=slow)])
def test_a_narrow_spike_among_uneven_knots(rows):
    ts = np.sort(np.r_[np.linspace(0, 10, rows - 3), 6.01, 6.011, 6.012])
    close(area(lambda t, u: jnp.interp(t, ts, u), 1000.0 * (ts == 6.011), 10), 1, 1e-6)


@paired(rows=[3, 100])
def test_a_table_that_lies_within_the_solve(rows):
    ts = np.linspace(3000, 3002, rows)
    close(area(lambda t, u: jnp.interp(t, ts, u), spike(rows, rows // 2), 9000), 2 / (rows - 1), 1e-6)


@slow
def test_very_uneven_knots():
    found = jax.jit(lambda ts, u: area(lambda t, u: jnp.interp(t, ts, u), u, ts[-1], ts[0]))
    for rng in map(np.random.default_rng, range(300)):
        ts, u = np.cumsum(rng.lognormal(0, 2, 2000)), spike(2000, rng.integers(20, 1980))
        close(found(ts, u / np.trapezoid(u, ts)), 1, 0.1)


@slow
def test_the_nearest_row():
    def read(t, u):
        return u[jnp.argmin(abs(t - HOURS[:200]))]

    close(area(read, spike(200, 77), 199), 1, 1e-6)
    close(jax.grad(area, 1)(read, np.ones(200), 199), np.r_[0.5, np.ones(198), 0.5], 1e-6)


@slow
def test_a_grid_in_time_and_in_a_state_that_is_at_rest():
    def field(t, y, u):
        grid = HOURS[:3000], np.array([-1.0, 100])
        return jax.scipy.interpolate.RegularGridInterpolator(grid, jnp.stack([u, u], 1))(jnp.stack([t, y]))[0]

    close(solve(field, 0, 2999, 0.0, spike(3000, 2222), controller=LOOSE).ys[0], 1, 1e-6)


@slow
def test_each_entry_of_a_table_by_the_backward_solve():
    adjoint = ode.BacksolveAdjoint(stepsize_controller=ode.PIDController(1e-3, 1e-6, norm=ode.adjoint_rms_seminorm))
    found = jax.grad(area, 1)(lambda t, u: jnp.interp(t, HOURS[:200], u), np.ones(200), 199, adjoint=adjoint)
    close(found, np.r_[0.5, np.ones(198), 0.5], 1e-6)


YEAR = np.arange(8761.0)
PERIODIC = {
    "remainder": (lambda t, u: jnp.interp(t % 8760, YEAR, u), 10),
    "period": (lambda t, u: jnp.interp(t, YEAR[:-1], u[:-1], period=8760), 10),
    "sine": (
        lambda t, u: jnp.interp(4380 + 4380 * jnp.sin(t * (np.pi / 4380)), YEAR, u),
        20 / (np.pi * np.sqrt(1 - (620 / 4380) ** 2)),
    ),
}


@paired(name=list(PERIODIC))
def test_a_periodic_table(name):
    read, exact = PERIODIC[name]
    close(area(read, spike(len(YEAR), 5000)), exact, 1e-3)


@slow
def test_backwards_in_time_in_single_precision():
    with jax.enable_x64(False):
        hours = HOURS.astype(np.float32)
        close(area(lambda t, u: jnp.interp(t, hours, u), spike(len(HOURS), 4321), 0, END), -1, 1e-2)


@slow
def test_a_batch_on_two_devices():
    us = np.stack([i * spike(len(HOURS), 1000 * i) for i in range(1, 9)])
    areas = jax.vmap(lambda u: area(interpolated, u))
    close(areas(us), np.arange(1, 9), 1e-6)
    split = jax.P("members")
    close(jax.jit(jax.shard_map(areas, mesh=mesh_of_two(), in_specs=split, out_specs=split))(us), np.arange(1, 9), 1e-6)


@paired(controller=[LOOSE, ode.PIDController(1e-8, 1e-8)], solver=[ode.Tsit5(), ode.Rodas5P()])
def test_steps_span_a_smooth_table(controller, solver):
    def solved(**options):
        field = lambda t, y, u: (interpolated(t, u) - y) / 500  # noqa: E731
        return solve(field, 0, END, 0.0, np.sin(HOURS / 1400), controller=controller, solver=solver, **options)

    assert solved().stats["num_steps"] <= 1.1 * solved(locate_switches=False).stats["num_steps"]


def test_rounding_and_noise_are_left_to_the_method():
    def steps(u, locates):
        field = lambda t, y, u: (interpolated(t, u) - y) / 100  # noqa: E731
        options = {"controller": ode.PIDController(1e-4, 1e-6), "max_steps": 10**5, "locate_switches": locates}
        return solve(field, 0, END, 10.0, u, **options).stats["num_steps"]

    smooth, counted = 10 + 5 * np.sin(HOURS / 1400), jax.jit(steps, static_argnums=1)
    for u in smooth.round(1), smooth + 0.1 * np.random.default_rng(0).normal(size=len(HOURS)):
        assert counted(u, True) <= 1.2 * counted(u, False)


def test_a_table_by_the_hour_with_fewer_rows_of_output_than_hours():
    u = 1e-4 * np.sin(HOURS / 9000) + spike(len(HOURS), 70_000)
    close(area(READS["by the hour"], u, saveat=ode.SaveAt(t1=True, dense=True)), u[:-1].sum(), 1e-2)


@paired(delays=[[1.0], lambda t, y, args: jnp.stack([1 + 1e-9 * y])])
def test_a_spike_in_a_history(delays):
    ts = np.linspace(-1, 0, 2049)
    term = ode.DelayTerm(lambda t, y, past, u: past[0], delays, lambda t, u: jnp.interp(t, ts, u))
    close(solve(term, 0, 1, 0.0, 2048 * spike(2049, 1234), controller=ode.PIDController(1e-6, 1e-6)).ys[0], 1, 1e-4)


TABLES = {
    "np.interp": lambda ts, u: lambda t: np.interp(t, ts, u),
    "in days": lambda ts, u: lambda t: np.interp(t / 24, ts / 24, u),
    "interp1d": scipy.interpolate.interp1d,
    "PchipInterpolator": scipy.interpolate.PchipInterpolator,
}


@paired(quick=2, name=list(TABLES), rows=[2049, 101, len(HOURS)])
def test_in_solve_ivp(name, rows):
    table = TABLES[name](HOURS[:rows], spike(rows, rows // 3))
    close(ode.solve_ivp(lambda t, y: [table(t)], (0, rows - 1), [0]).y[0, -1], 1, 1e-6)


def stepped_up(t, p):
    """From 0 to 1 at `p`, which `interp` is given twice."""
    return jnp.interp(t, jnp.array([0, p, p, 9]), np.array([0.0, 0, 1, 1]))


JUMPS = {
    "its time": stepped_up,
    "a lag": lambda t, p: jnp.interp(t - p, np.array([-5.0, 0, 0, 9]), np.array([0.0, 0, 1, 1])),
    "backwards": lambda t, p: jnp.interp(p - t, np.array([-9.0, 0, 0, 5]), np.array([1.0, 1, 0, 0])),
    "one of several": lambda t, p: stepped_up(t - np.array([0.0, 7]), p).sum(),
}


@paired(quick=1, name=list(JUMPS))
def test_a_jump_that_is_written_as_a_repeated_knot_moves(name):
    def final(p):
        return solve(lambda t, y, p: t * JUMPS[name](t, p), 0, 3, 0.0, p).ys[0]

    close([*jax.value_and_grad(final)(1.3), jax.jacfwd(final)(1.3)], [(9 - 1.3**2) / 2, -1.3, -1.3])


@slow
def test_a_repeated_knot_stays_where_it_is_when_the_start_moves():
    close(jax.grad(lambda t0: solve(lambda t, y, _: stepped_up(t, 1.3), t0, 3, 0.0).ys[0])(0.2), 0)


@slow
def test_a_spike_in_a_loop_an_integrand_or_a_condition():
    u, options = spike(len(HOURS), 33_333), {"controller": LOOSE}

    def in_a_loop(t, u):
        return jax.lax.fori_loop(0, 3, lambda i, total: total + interpolated(t + 1000 * i, u), 0.0)

    close(area(in_a_loop, u), 3, 1e-6)
    saveat = ode.SaveAt(t1=True, integrand=lambda t, y, u: y * interpolated(t, u))
    close(solve(lambda t, y, u: 0 * y, 0, END, 2.0, u, saveat=saveat, **options).integrals, [2], 1e-3)
    flooded = lambda t, y: np.interp(t, HOURS, u) - 0.5  # noqa: E731
    close(ode.solve_ivp(lambda t, y: 0 * y, (0, END), [1], "RK45", events=flooded).t_events[0], [33_332.5, 33_333.5])
