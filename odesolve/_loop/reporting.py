"""A loop that shows its progress. Its steps run in an inner loop with no callback, which can still be one kernel."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.display import Display, report
from .._core.trees import cast, write_row
from .._core.types import Scalar
from .program import Program

Carry = TypeVar("Carry")

# The inner loop also ends when it has noted so many rises.
_NOTES = 128


class _Notes(NamedTuple):
    steps: Array
    noted: Array
    last: Array  # The progress that was last noted.
    rises: Array


def reporting_loop(
    program: Program,
    display: Display,
    running: Callable[[Carry], Scalar],
    body: Callable[[Carry], Carry],
    init: Carry,
    progress: Callable[[Carry], Array],
) -> Carry:
    """`program.loop(running, body, init)`. `running` and `progress` must be the same for all members."""

    def step(noted: tuple[Carry, _Notes]) -> tuple[Carry, _Notes]:
        carry, notes = body(noted[0]), noted[1]
        if display.increase < np.inf:
            fraction = progress(carry)
            rose = fraction - notes.last > display.increase
            rises = write_row(notes.rises, notes.noted, cast(fraction, np.float32))
            last = jnp.where(rose, fraction, notes.last)
            notes = _Notes(notes.steps, notes.noted + cast(rose, np.int32), last, rises)
        return carry, notes._replace(steps=notes.steps + 1)

    def stretch(state: tuple[Carry, Array, Array, Scalar]) -> tuple[Carry, Array, Array, Scalar]:
        carry, last, (ticket, steps), _ = state
        notes = _Notes(jnp.int32(0), jnp.int32(0), last, jnp.zeros(_NOTES, np.float32))
        carry, notes = program.loop(
            lambda x: running(x[0]) & (x[1].steps < steps) & (x[1].noted < _NOTES), step, (carry, notes)
        )
        goes_on = running(carry)
        head = [cast(x, np.float32) for x in (ticket, notes.steps, ~goes_on, notes.noted, progress(carry))]
        answer = report(display, jnp.concatenate([jnp.stack(head), notes.rises]))
        return carry, notes.last, answer, goes_on & (answer[0] > 0)  # The answer is used, so the call is not dropped.

    start = init, jnp.zeros_like(progress(init)), jnp.zeros(2, np.int32), jnp.array(True)
    return program.loop(lambda state: state[3], stretch, start)[0]
