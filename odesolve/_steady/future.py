"""Whether a field that reads the time will go on leaving a state steady, or has an input still to come."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._control.pid import PIDController
from .._core.random import scattered
from .._core.results import RESULTS, code_of
from .._core.trees import cast
from .._core.types import PyTree
from .._driver.integrator import integrate
from .._driver.problem import Problem, Resume
from .._driver.saveat import SaveAt
from .._events.event import Event
from .._solvers.explicit_methods import Heun
from .._terms.base import ODETerm
from .._terms.directed import summands
from .._terms.flat import Flat

# It looks ahead so many times as far as the solve has come, in steps that grow by this factor, and at every switch.
_HORIZON, _GROWTH, _MOST_STEPS = 1e12, 1.1, 10_000


def next_change(problem: Problem, t: Array, scale: Array, beside: PyTree, y: PyTree) -> Array:
    """A time by which the field at `y` has changed, or infinity. `scale` is the longest time scale there.

    A change counts if it exceeds that from `y` to the state `beside` it.
    """
    flat = Flat.of(y)

    def field(t: Array, y: PyTree) -> Array:
        return sum(flat.ravel_tree(term.vf(t, y, problem.args)) for term in summands(problem.terms))  # type: ignore[return-value]

    now, other = field(t, y), jax.tree.map(lambda a, b: a + (b - a) * scattered(a, 0.3), y, beside)
    allowed = jnp.maximum(abs(field(t, beside) - now), abs(field(t, other) - now))

    def excess(t: Array, *_: PyTree) -> Array:
        return cast(jnp.sum(jnp.maximum(abs(field(t, y) - now) - allowed, 0)), t.dtype)

    length = jnp.maximum(scale, t - problem.t0)
    controller = PIDController(0.0, np.inf, factormax=_GROWTH)  # type: ignore[call-arg]
    ahead = Problem(
        ODETerm(excess), Heun(), t, t + _HORIZON * length, (_GROWTH - 1) * scale, jnp.zeros_like(t), None,
        SaveAt(t1=True), controller, _MOST_STEPS, Resume(None, None, None), 1, None, Event(_has_changed),
    )  # fmt: skip
    outcome = integrate(ahead, None)
    return jnp.where(outcome.code == code_of(RESULTS.event_occurred), outcome.t_reached, np.inf)


def _has_changed(t: Array, total: Array, args: None) -> Array:
    return total > 0
