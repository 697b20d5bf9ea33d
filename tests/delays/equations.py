"""Delay equations with closed forms. A letter and a number name a problem in the test set of Enright and Hayashi,
"The evaluation of numerical software for delay differential equations" (1997).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

import odesolve as ode
from tests.common import solve


def feedback(rate, delay, level, y0, t1=3.3, **options):
    term = ode.DelayTerm(lambda t, y, past, args: -rate * past[0], jnp.stack([delay]), lambda t, args: level)
    return solve(term, 0, t1, y0, **options)


def after_unit_jump(t, rate, delay, terms=30):
    """y′ = −rate y(t − delay) from a history of 0 and y(0) = 1, by the method of steps."""
    k = np.arange(terms)
    elapsed = jnp.asarray(t)[..., None] - k * delay
    return jnp.sum(jnp.where(elapsed > 0, (-rate * elapsed) ** k, 0) / scipy.special.factorial(k), axis=-1)


@jax.jit
def feedback_solution(rate, delay, level, y0, t=3.3):
    return level * after_unit_jump(t + delay, rate, delay) + (y0 - level) * after_unit_jump(t, rate, delay)


class Published(NamedTuple):
    term: ode.DelayTerm
    t0: float
    t1: float
    solution: Callable


def _neves(t):
    return np.select([t <= np.e, t <= np.e**2], [t, np.exp(t / np.e)], (np.e / (3 - np.log(t))) ** np.e)


def _relay(t):
    return np.select(
        [t <= 2 * np.log(2), t <= 2 * np.log(6)], [2 * np.exp(-t) - 1, 1 - 6 * np.exp(-t)], 66 * np.exp(-t) - 1
    )


PUBLISHED = {
    # The delay vanishes at t = 1.
    "B1": Published(
        ode.DelayTerm(
            lambda t, y, past, _: 1 - past[0], lambda t, y, _: [t - jnp.exp(1 - 1 / t)], lambda t, _: jnp.log(t)
        ),
        0.1,
        10,
        np.log,
    ),
    # It vanishes at the start, and the field jumps with the delayed state.
    "B2": Published(
        ode.DelayTerm(lambda t, y, past, _: -1 - y + 2 * (past[0] < 0), lambda t, y, _: [t / 2], lambda t, _: 1.0),
        0,
        2 * np.log(66) - 0.1,
        _relay,
    ),
    # It depends on the state, and vanishes at t = 1.
    "D1": Published(
        ode.DelayTerm(
            lambda t, y, past, _: jnp.array([y[1], -past[0, 1] * y[1] ** 2 * jnp.exp(1 - y[1])]),
            lambda t, y, _: [t - jnp.exp(1 - y[1])],
            lambda t, _: jnp.array([jnp.log(t), 1 / t]),
        ),
        0.1,
        5,
        lambda t: np.stack([np.log(t), 1 / t], -1),
    ),
    # An example of Thompson and Shampine's DDE_SOLVER. The kink at 1 comes back at e and e², where the state decides.
    "logarithm": Published(
        ode.DelayTerm(lambda t, y, past, _: y * past[0] / t, lambda t, y, _: [t - jnp.log(y)], lambda t, _: 1.0),
        1,
        10,
        _neves,
    ),
}
