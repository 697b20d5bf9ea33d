"""Random loops give the same values and derivatives after their comparisons have moved out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from odesolve._field.loops import fissioned
from odesolve._tracing.jaxprs import apply_equation, called
from tests.common import close

OPERATIONS = (
    lambda a, b: jnp.where(a < b, jnp.sin(a), b + 1),
    lambda a, b: a,
    lambda a, b: jnp.cos(a * b),
    lambda a, b: jnp.tanh(a + (b > 0.1)),
)


def random_loop(rng):
    """It has two constants, three carries, and a row or a count."""
    steps = [(OPERATIONS[rng.integers(4)], *rng.integers(6 + i, size=2)) for i in range(8)]
    results, kind = rng.integers(14, size=4), rng.integers(3)

    def turn(constants, carry, row):
        values = [*constants, *carry, row]
        for operation, i, j in steps:
            values.append(operation(values[i], values[j]))
        return [values[i] for i in results[:3]], values[results[3]]

    def loop(x):
        if kind < 2:
            return lax.scan(lambda carry, row: turn(x[:2], carry, row), list(x[2:5]), x[5:], reverse=bool(kind))
        body = lambda state: (state[0] + 1, turn(x[:2], state[1], 0.3 * state[0])[0])  # noqa: E731
        return lax.while_loop(lambda state: state[0] < 3 * x[5], body, (0, list(x[2:5])))[1]

    return loop


@pytest.mark.parametrize("seed", range(3))
def test_random_loops(seed):
    rng, moved = np.random.default_rng(seed), []

    def comparisons(equations, can_leave):
        moved.extend(found := [x for x in equations if x.primitive.name in ("lt", "gt") and can_leave(x)])
        return found

    def rule(equation, operands):
        if equation.primitive.name in ("scan", "while"):
            return fissioned(equation, operands, apply_equation, comparisons)
        return apply_equation(equation, operands)

    for _ in range(5):
        loop, (x, tangent) = random_loop(rng), rng.normal(size=(2, 10))
        closed = jax.make_jaxpr(loop)(x)

        @jax.jit
        def both(x, tangent, loop=loop, closed=closed):
            return [jax.jvp(fn, (x,), (tangent,)) for fn in (loop, lambda x: called(closed, [x], rule))]

        for expected, found in zip(*map(jax.tree.leaves, both(x, tangent)), strict=True):
            close(found, expected, 1e-12)
    assert moved
