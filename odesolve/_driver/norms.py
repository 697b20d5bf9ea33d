"""All the norms of a solve. The largest is the error that the controller judges."""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from .._control.controller import Controller, Error
from .._control.norm import Norm, States, Taken
from .._core.results import first_code
from .._core.trees import either
from .._core.types import Packed, Scalar


class Measures(NamedTuple):
    taken: Taken
    error: Error
    states: States
    nudges: States
    is_spare: Scalar


class Norms:
    def __init__(self, controller: Controller, norms: Sequence[Norm]) -> None:
        self._controller, self.norms = controller, norms

    def measure(self, taken: Taken, states: States) -> Measures:
        error = self._controller.norm(taken.start.y, taken.trial)
        states, nudges = dict(states), {}
        is_spare = taken.trial.is_spare
        for norm in self.norms:
            measured = norm.measure(states[norm.name], taken, error)
            error, taken = measured.error, measured.taken or taken
            states[norm.name], nudges[norm.name] = measured.state, measured.nudge
            is_spare = either(is_spare, measured.is_spare)
        return Measures(taken, error, states, nudges, is_spare)

    def after(self, states: States, taken: Taken, end: tuple[Array, Packed], accepted: Scalar) -> States:
        return states | {x.name: x.after(states[x.name], taken, end, accepted) for x in self.norms}

    def nudged(self, y: Packed, nudges: States) -> Packed:
        for norm in reversed(self.norms):
            y = norm.nudged(y, nudges[norm.name])
        return y

    def result(self, states: States) -> Scalar:
        return first_code(*(x.result(states[x.name]) for x in self.norms))
