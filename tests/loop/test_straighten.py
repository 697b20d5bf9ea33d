"""The form that a loop's program takes on a GPU or a TPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from odesolve._loop.straighten import straightened
from odesolve._tracing.flow import count, repeat, when
from odesolve._tracing.jaxprs import walk
from tests.common import close

ROWS = np.linspace(-2, 3, 120).reshape(40, 3)


def loops_left(member, rows=ROWS):
    def batch(rows):
        return [jax.vmap(member)(rows)]

    def straight(rows):
        return straightened(batch, rows)

    close(jax.jit(straight)(rows), jax.jit(batch)(rows), 1e-14)
    return sum(x.primitive.name == "while" for x in walk(jax.make_jaxpr(straight)(rows).eqns))


def halved(y):
    return repeat(lambda y: y[0] > 0.1, lambda y: y / 2, y)


@pytest.mark.parametrize(
    ("member", "loops"),
    [
        (lambda y: when(y[0] > 0, jnp.log, y), 0),
        (lambda y: when(y[0] > 0, lambda y: count(3, lambda i, y: y.at[i].get() * jnp.sqrt(y), y), y), 0),
        (lambda y: count(0, lambda i, y: y + 1, y), 0),
        (lambda y: count(50, lambda i, y: when(y[0] < i, jnp.cos, y), y), 1),
        (lambda y: when(y[0] > 0, halved, y), 2),
        (lambda y: repeat(lambda c: c[0], lambda c: (c[1][0] > 1, c[1] - 1), (y[0] > 0, y))[1], 1),
        (lambda y: repeat(lambda c: c[0] < 4, lambda c: (c[0] + 2, 2 * c[1]), (0, y))[1], 1),
    ],
    ids=["once", "counted", "never", "in a long loop", "around a loop", "a flag that stays", "a longer stride"],
)
def test_only_loops_that_are_short_and_harmless_go(member, loops):
    assert loops_left(member) == loops


def test_what_is_dear_is_still_skipped():
    assert loops_left(lambda y: when(y[0] > 0, lambda y: np.eye(300) @ y, y), np.tile(ROWS, 100)) == 1
