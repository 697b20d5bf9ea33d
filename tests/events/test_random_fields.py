"""Seeded random fields of comparisons, tables and `stop_gradient`, against a solve that goes piece by piece in NumPy.

x′ = 1 + Σ aᵢ flagᵢ and z′ = −k z + Σ bᵢ flagᵢ + table(t). Since x only rises, each of its switches is passed once.
"""

import contextlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import odesolve as ode
from tests.common import close, solve

END = 4.0
NODES, WEIGHTS = np.polynomial.legendre.leggauss(8)
# For each kind of switch in time: its flag, and the times at which that changes, for a level c between 0 and 1.
TIMED = {
    "late": (lambda xp, t, c: t > 4 * c, lambda c: [4 * c]),
    "duty": (lambda xp, t, c: t % 1.3 < c, lambda c: [1.3 * k + x for k in range(4) for x in (0, c)]),
    "crest": (lambda xp, t, c: xp.sin(t) > c, lambda c: [np.arcsin(c), np.pi - np.arcsin(c)]),
    "stair": (lambda xp, t, c: xp.floor(t / 3 + c) > 0.5, lambda c: [3 * (1 - c), 3 * (2 - c)]),
}
# For each in the state, the share of the time in its position: the flag is x + share × t > 5 c.
WATCHED = {"level": 0.0, "ramp": 0.7}
CHOICES = [
    lambda flag: jnp.where(flag, 1.0, 0.0),
    lambda flag: flag.astype(float),
    lambda flag: lax.cond(flag, lambda: 1.0, lambda: 0.0),
    jax.jit(lambda flag: jnp.array([0.0, 1.0])[flag.astype(int)]),
]
# For each way to read a table: in JAX, and in NumPy.
TABLES = [
    (jnp.interp, np.interp),
    (lambda t, ts, u: ode.LinearInterpolation(ts, u).evaluate(t), np.interp),
    (lambda t, ts, u: u[jnp.searchsorted(ts, t)], lambda t, ts, u: u[np.searchsorted(ts, t)]),
]


class Program(NamedTuple):
    kinds: list[str]
    choices: list[int]
    are_stopped: np.ndarray
    a: np.ndarray
    b: np.ndarray
    table: int
    knots: np.ndarray


def random_program(seed):
    """Also its parameters: the levels, the table, the decay rate and the start."""
    rng = np.random.default_rng(seed)
    count, rows = rng.integers(2, 6), rng.choice([4, 40, 300])
    kinds = list(rng.choice([*TIMED, *WATCHED, *WATCHED], count))
    knots = np.r_[-0.1, np.sort(rng.uniform(0, END, rows - 2)), END + 0.1]
    choices, are_stopped = list(rng.integers(len(CHOICES), size=count)), rng.random(count) < 0.3
    program = Program(kinds, choices, are_stopped, rng.random(count), rng.normal(size=count), seed % 3, knots)
    table = np.sin(knots) + 20.0 * (np.arange(rows) == rng.integers(1, rows - 1))
    return program, [rng.uniform(0.1, 0.9, count), table, rng.uniform(0.1, 1, ()), rng.uniform(0, 0.3, 2)]


def by_odesolve(program, solver, parameters):
    def field(t, y, parameters):
        levels, table, rate, _ = parameters
        flags = []
        for kind, choice, is_stopped, c in zip(*program[:3], levels, strict=True):
            flag = TIMED[kind][0](jnp, t, c) if kind in TIMED else y[0] + WATCHED[kind] * t > 5 * c
            value = CHOICES[choice](flag)
            flags.append(lax.stop_gradient(value) if is_stopped else value)
        flags, forcing = jnp.stack(flags), TABLES[program.table][0](t, program.knots, table)
        return jnp.stack([1 + flags @ program.a, flags @ program.b + forcing - rate * y[1]])

    return solve(field, 0, END, parameters[3], parameters, solver=solver).ys[0].sum()


def piecewise(program, parameters, first=None):
    """The sum of the final state, and what a stopped switch keeps from this `first` solve: its level, or its time."""
    levels, table, rate, (x, z) = parameters
    levels = levels if first is None else np.where(program.are_stopped, first[0], levels)
    timed = [time for kind, c in zip(program.kinds, levels, strict=True) if kind in TIMED for time in TIMED[kind][1](c)]
    passed = {} if first is None else {i: time for i, time in first[1].items() if program.are_stopped[i]}
    known, t = np.unique([*timed, *program.knots, *passed.values(), END]), 0.0
    while t < END:
        end = known[known > t][0]
        flags = np.array(
            [
                TIMED[kind][0](np, (t + end) / 2, c) if kind in TIMED else passed.get(i, np.inf) <= t
                for i, (kind, c) in enumerate(zip(program.kinds, levels, strict=True))
            ]
        )
        speed = 1 + flags @ program.a
        ahead = {
            i: t + (5 * levels[i] - x - WATCHED[kind] * t) / (speed + WATCHED[kind])
            for i, kind in enumerate(program.kinds)
            if kind in WATCHED and i not in passed
        }
        end = min([end, *ahead.values()])
        passed |= {i: time for i, time in ahead.items() if time == end}
        ts = t + (end - t) * (NODES + 1) / 2
        forcing = flags @ program.b + TABLES[program.table][1](ts, program.knots, table)
        z = z * np.exp(rate * (t - end)) + (end - t) / 2 * WEIGHTS @ (forcing * np.exp(rate * (ts - end)))
        x, t = x + speed * (end - t), end
    return x + z, (levels, passed)


@contextlib.contextmanager
def strictly():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(x, marks=pytest.mark.slow) for x in range(2, 8))])
def test_values_and_gradients(seed):
    program, parameters = random_program(seed)
    solver = ode.Rodas5P() if seed % 5 == 4 else ode.Tsit5()
    exact, first = piecewise(program, parameters)
    with strictly() if seed % 2 else contextlib.nullcontext():
        plain = by_odesolve(program, solver, parameters)
        value, gradient = jax.value_and_grad(lambda x: by_odesolve(program, solver, x))(parameters)
    close([plain, value], exact, 1e-6)
    rng = np.random.default_rng(seed)
    for i, part in enumerate(gradient):
        change = rng.normal(size=part.shape)
        moved = ([x + sign * 1e-6 * change if j == i else x for j, x in enumerate(parameters)] for sign in (1, -1))
        above, below = (piecewise(program, x, first)[0] for x in moved)
        close(np.sum(part * change), (above - below) / 2e-6, 1e-5)
