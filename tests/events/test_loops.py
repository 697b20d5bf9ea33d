"""Switches and tables inside a field's own loops, however long those are."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import odesolve as ode
from tests.common import close, paired, solve

HOURS = np.arange(8761.0)
LOOSE = ode.PIDController(1e-3, 1e-6)


def twice(body):
    """The sum of two turns of a `while` loop."""
    return lax.while_loop(lambda x: x[0] < 2, lambda x: (x[0] + 1, x[1] + body()), (0, 0.0))[1]


def read(t, u):
    return jnp.interp(t, HOURS, u)


def by_a_clock(t, u):
    """Each turn reads at a time that the turn before hands on."""
    turn = lambda x, gap: ((x[0] + gap, x[1] + read(t + x[0], u)), None)  # noqa: E731
    return lax.scan(turn, (0.0, 0.0), np.full(40, 7.0), reverse=True)[0][1] / 40


def one_of_many(t, u):
    tables = jnp.zeros((50, len(u))).at[37].set(u)
    return lax.fori_loop(0, 50, lambda i, total: total + read(t, tables[i]), 0.0)


TABLES = {
    "lags": lambda t, u: lax.fori_loop(0, 100, lambda i, total: total + read(t + 3 * i, u), 0.0) / 100,
    "while": lambda t, u: twice(lambda: read(t, u)) / 2,
    "map": lambda t, u: lax.map(lambda row: read(t, row), np.linspace(0, 2, 33)[:, None] * u).mean(),
    "a clock": by_a_clock,
    "one of many": one_of_many,
    "nested": lambda t, u: lax.map(lambda w: w * twice(lambda: read(t, u)), np.full(64, 1 / 128)).sum(),
}


@paired(quick=2, name=list(TABLES))
def test_a_spike_in_a_table(name):
    area = jax.jit(lambda u: solve(lambda t, y, u: TABLES[name](t, u), 0, 8000, 0.0, u, controller=LOOSE).ys[0])
    for place in 1234, 5555:
        close(area((place == HOURS).astype(float)), 1, 1e-4)


STARTS = np.linspace(1, 9e4, 2500)


def dose(t, start, length):
    return jnp.where((start < t) & (t < start + length), 1.0, 0.0)


# The field, and how many doses it gives.
DOSES = {
    "scan": (lambda t, d: lax.scan(lambda total, s: (total + jax.jit(dose)(t, s, d), None), 0.0, STARTS)[0], 2500),
    "while": (lambda t, d: twice(lambda: dose(t, 777.0, d)), 2),
    "fori_loop": (lambda t, d: lax.fori_loop(0, 2049, lambda i, total: total + dose(t, 5 + 40.0 * i, d), 0.0), 2049),
}


@paired(quick=2, name=list(DOSES))
def test_every_pulse_is_located(name):
    field, count = DOSES[name]
    total = lambda d: solve(lambda t, y, d: field(t, d), 0, 1e5, 0.0, d, controller=LOOSE).ys[0]  # noqa: E731
    close(jax.jvp(total, (0.01,), (1.0,)), (0.01 * count, count), 1e-6)


def test_a_switch_in_the_state_moves():
    field = lambda t, y, s: twice(lambda: jnp.where(y < s, 0.5, 1.0))  # noqa: E731
    close(jax.jvp(lambda s: solve(field, 0, 1, 0.0, s).ys[0], (0.5,), (1.0,)), (1.5, -1))


def test_a_switch_behind_stop_gradient_does_not_move():
    field = lambda t, y, s: twice(lambda: lax.stop_gradient(jnp.where(y < s, 0.5, 1.0)))  # noqa: E731
    close(jax.jvp(lambda s: solve(field, 0, 1, 0.0, s).ys[0], (0.5,), (1.0,)), (1.5, 0), 1e-6)
