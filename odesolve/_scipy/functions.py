"""The functions of a SciPy problem: as the user gave them, and in a form that a solve can call."""

from typing import Any, NamedTuple

import numpy as np

from .._core.checks import show
from .._core.errors import InputError
from .._numpy.form import Function
from .._numpy.record import Caller, Recorded


class Stop(NamedTuple):
    """The attributes of an event function."""

    after: int  # How many occurrences end the solve; 0 if none do.
    direction: int

    @classmethod
    def of(cls, event: Any) -> "Stop":
        terminal, direction = getattr(event, "terminal", None) or 0, getattr(event, "direction", 0)
        is_number = isinstance(terminal, int | float | np.number | np.bool_)
        if not (is_number and terminal >= 0 and float(terminal) % 1 == 0):
            raise InputError(
                f"An event's `terminal` must be a boolean or a positive integer, but got {show(terminal)}."
            )
        return cls(int(terminal), int(np.sign(direction)))


class Source(NamedTuple):
    """A function as the user gave it."""

    name: str
    caller: Caller
    fn: Any
    shape: tuple[int, ...]

    def call(self, t: Any, y: np.ndarray, args: tuple[Any, ...]) -> Any:
        """On a state of its own."""
        return self.caller(self.fn, t, y.copy(), args)


class Compiled(NamedTuple):
    source: Source
    function: Function
    recorded: Recorded | None  # `None` if JAX traced it.

    @property
    def uses_jax(self) -> bool:
        return self.recorded is None or self.recorded.uses_jax


class Functions(NamedTuple):
    """A pytree."""

    field: Function
    jacobian: Function | None
    events: tuple[Function, ...]
    stops: tuple[Stop, ...]
    mass: Function | None = None

    @property
    def all(self) -> list[Function]:
        return [self.field, *self.events, *filter(None, [self.mass, self.jacobian])]

    @property
    def is_on_host(self) -> bool:
        return self.field.program.is_on_host
