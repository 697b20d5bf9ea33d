"""Schedules as people type them. Each compiles, misses no dose, and has gradients in its amounts and times."""

import bisect
import dataclasses
import math

import jax
import numpy as np
import pytest

from odesolve import solve_ivp
from odesolve._numpy.form import function_of
from odesolve._numpy.graph import in_order
from odesolve._numpy.record import record
from odesolve._scipy import callers
from tests.common import close

pytestmark = pytest.mark.filterwarnings("error")
COUNT, LENGTH, DECAY = 90, 0.1, 0.01
STARTS, END = [24.0 * i + 1 for i in range(COUNT)], 24.0 * COUNT
SHUFFLED = np.random.default_rng(0).permutation(STARTS)


@dataclasses.dataclass
class Dose:
    start: float
    share: float = 1.0


DOSES = [Dose(x) for x in STARTS]


def early_return(t, rate, lag):
    for d in STARTS:
        if d + lag <= t < d + lag + LENGTH:
            return rate
    return 0


def running_total(t, rate, lag):
    total = 0
    for dose in DOSES:
        if 0 <= t - lag - dose.start < LENGTH:
            total += rate * dose.share
    return total


def by_bisection(t, rate, lag):
    i = bisect.bisect_right(STARTS, t - lag) - 1
    return rate if i >= 0 and t - lag < STARTS[i] + LENGTH else 0


def by_subtraction(t, rate, lag):
    while t >= 24:
        t -= 24
    return rate if 1 <= t - lag < 1 + LENGTH else 0


INFUSIONS = {
    **{x.__name__: x for x in (early_return, running_total, by_bisection)},
    "any": lambda t, rate, lag: rate if any(abs(t - lag - d - LENGTH / 2) < LENGTH / 2 for d in SHUFFLED) else 0.0,
    "nearest": lambda t, rate, lag: rate * (0 <= t - lag - SHUFFLED[np.argmin(abs(SHUFFLED - t))] < LENGTH),
}


def level(infusion, rate, lag, end=END):
    def field(t, y):
        return infusion(t, rate, lag) - DECAY * y

    return solve_ivp(field, (0, end), [0], "RK45", [end], rtol=1e-9, atol=1e-9).y[0, 0]


def exact(rate, lag):
    return rate / DECAY * math.expm1(DECAY * LENGTH) * jax.numpy.exp(DECAY * (np.array(STARTS) + lag - END)).sum()


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x == "early_return" else pytest.mark.slow) for x in INFUSIONS]
)
def test_ninety_doses(name):
    close(level(INFUSIONS[name], 160, 0.5), exact(160, 0.5), 1e-7)
    found = jax.jit(jax.value_and_grad(lambda *x: level(INFUSIONS[name], *x), (0, 1)))(160.0, 0.5)
    close(jax.tree.leaves(found), jax.tree.leaves(jax.value_and_grad(exact, (0, 1))(160.0, 0.5)), 1e-6)


def test_a_loop_that_takes_whole_days_off_the_time():
    close(level(by_subtraction, 160, 0.5), exact(160, 0.5), 1e-7)


@pytest.mark.slow
def test_the_gradient_in_each_amount_and_in_the_duration():
    def given(amounts, duration):
        def field(t, y):
            for start, amount in zip(STARTS[:20], amounts, strict=True):
                if start <= t < start + duration:
                    return [amount * t]
            return [0]

        return solve_ivp(field, (0, 480), [0], "RK45", [480], rtol=1e-9).y[0, 0]

    amounts, starts = np.linspace(1, 2, 20), np.array(STARTS[:20])
    in_amounts, in_duration = jax.jit(jax.grad(given, (0, 1)))(amounts, 0.5)
    close([*in_amounts, in_duration], [*(0.5 * starts + 0.125), amounts @ (starts + 0.5)], 1e-7)


@pytest.mark.slow
def test_a_sum_over_the_doses_so_far():
    def absorbed(rate):
        def field(t, y):
            return [sum(rate * math.sqrt(t - d) * math.exp(d - t) for d in STARTS[:30] if t > d)]

        return solve_ivp(field, (0, 800), [0], "RK45", [800], rtol=1e-9, atol=1e-9).y[0, 0]

    close([absorbed(2.0), *jax.value_and_grad(absorbed)(2.0)], 15 * np.pi**0.5 * np.array([2, 2, 1]), 1e-6)


DAYS = [3, 4, 50, 51, 200, 364]
LOOKUPS = {
    "a list": lambda t: int(t) in DAYS,
    "a set": lambda t: math.floor(t) in {3, 4, 50, 51, 200, 364},
    "an array": lambda t: int(t) in np.array(DAYS),
    "a dictionary": lambda t: dict.fromkeys(DAYS, 1).get(t // 1, 0),
    "flags": lambda t: [day in DAYS for day in range(366)][int(t)],
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x == "a set" else pytest.mark.slow) for x in LOOKUPS])
def test_days_that_are_looked_up(name):
    def total(rate):
        return solve_ivp(lambda t, y: [rate * t if LOOKUPS[name](t) else 0], (0, 365), [0], "RK45", [365]).y[0, 0]

    close([total(1.0), *jax.jit(jax.value_and_grad(total))(1.0)], sum(DAYS) + len(DAYS) / 2)


@pytest.mark.parametrize(
    "is_on",
    [
        lambda t, d: (t >= d) & (t < d + 1),
        lambda t, d: not ((t < d) | (t >= d + 1)),
        lambda t, d: np.logical_and(t + 1 >= d + 1, ~np.greater_equal(t, d + 1)),
        lambda t, d: math.isclose(t, d + 0.5, abs_tol=0.5),
        lambda t, d: np.isclose(t, d + 0.5, rtol=0, atol=0.5),
        lambda t, d: np.floor(t) == d,
        lambda t, d: t // 1 == d,
    ],
)
def test_other_ways_to_write_an_interval(is_on):
    def field(t, y):
        return [next((d for d in range(0, 300, 2) if is_on(t, d)), -1.0)]

    ts = np.arange(-1.25, 302, 0.5)
    found = jax.vmap(function_of(record(callers.field, field, (), np.ones(1), (-2, 302)).result).bound(), (0, None))
    close(found(ts, np.ones(1)), [field(t, None) for t in ts])


def test_the_program_does_not_grow_with_the_schedule():
    def size(count):
        def field(t, y):
            inflow = next((1 + i for i in range(count) if i <= t < i + 0.1), 0)
            return inflow - (np.sqrt(y) if y[0] > 1 else y)

        return len(in_order(record(callers.field, field, (), np.ones(1), (0, count)).result))

    assert size(10) == size(200) < 20
