"""The terms of one solve, bound to its arguments and acting on packed states in solver time."""

import copy
from collections.abc import Callable

from jax import Array

from .._core.direction import directed
from .._core.layout import Layout
from .._core.trees import stop_gradient
from .._core.types import Leaves, Packed, PyTree, Scalar
from .._field.field import Field
from .base import ODETerm, is_term
from .conform import conform
from .directed import Tally, direct, is_ode, summands, undirect

Slope = Callable[[Scalar, Packed], Packed]


class Equation:
    """Its `terms` and `args` are what a user's solver or controller is given."""

    def __init__(
        self, terms: PyTree, args: PyTree, direction: Scalar, t0: Array, y0: PyTree, tally: Tally | None = None,
        clipping: Callable[[PyTree], PyTree] | None = None,
    ) -> None:  # fmt: skip
        self.tally = tally or Tally()
        self.terms = direct(terms, direction, self.tally)
        self.args = args
        self.direction = direction
        self.layout = Layout.of(y0)
        self.t0, self.y0 = t0, self.layout.pack(y0)
        self.is_ode = is_ode(terms, in_any_time=False)
        self.has_field = self.is_ode and is_term(terms)
        self.nudges_mass, self.clipping = False, clipping
        self.traced: Field | None = None  # Until `trace_field`, and unless it `has_field`.

    def state(self, y: Packed) -> PyTree:
        """As the user sees it."""
        state = self.layout.unpack(y)
        return state if self.clipping is None else self.clipping(state)

    def increment(self, t: Scalar, y: Packed, control: PyTree) -> Packed:
        state = self.layout.unpack(y)
        return self.layout.pack(conform(self.terms.vf_prod(t, state, self.args, control), state, "A term's product"))

    def _field(self, t: Scalar, y: Packed) -> Packed:
        state = self.layout.unpack(y)
        fields = [conform(term.vf(t, state, self.args), state, "The vector field") for term in summands(self.terms)]
        return [sum(parts[1:], parts[0]) for parts in zip(*map(self.layout.pack, fields), strict=True)]

    def summand(self, index: int) -> "Equation":
        """The equation of one of the terms of a `MultiTerm`."""
        part = Equation(
            undirect(self.terms.terms[index])[0], self.args, self.direction, self.t0, self.layout.unpack(self.y0),
            None if index else self.tally,
        )  # fmt: skip
        part.trace_field()
        return part

    def with_mass_nudged(self) -> "Equation":
        """The equation in which the mass matrix has a derivative only along one direction that keeps its rank."""
        nudged = copy.copy(self)
        nudged.nudges_mass = True
        return nudged

    def trace_field(self) -> None:
        """Trace the field once for all stages."""
        if self.has_field:
            self.traced = Field.of(self._field, self.t0, self.y0)

    @property
    def constants(self) -> Leaves:
        """What the traced field closes over."""
        return [] if self.traced is None else self.traced.constants

    @property
    def grouped(self) -> Callable[[Scalar, Packed], Packed] | None:
        """`Field.grouped`, if that is the field of one plain term."""
        return self.traced.grouped if self.traced is not None and type(undirect(self.terms)[0]) is ODETerm else None

    def _evaluated(self, constants: Leaves, t: Scalar, y: Packed) -> Packed:
        return self._field(t, y) if self.traced is None else self.traced.function(constants, t, y)

    def field(self, t: Scalar, y: Packed) -> Packed:
        """dy/dt with respect to true time, if the equation `has_field`."""
        return self._evaluated(self.constants, t, list(y))

    def written_field(self, t: Scalar, y: Packed) -> Packed:
        """`field`, with no part of it computed ahead."""
        return (self.grouped or self._field)(t, list(y))

    def frozen_field(self, t: Scalar, y: Packed) -> Packed:
        """`field` for step control, where differentiating it would be wasted or give NaN."""
        return self._evaluated(*stop_gradient((self.constants, t, list(y))))

    def over(self, t0: Scalar, t1: Scalar, length: Scalar) -> tuple[Slope, Scalar]:
        """A function and a number whose product is the increment that the terms give from `t0` to `t1`."""
        if self.has_field:
            return self.field, directed(self.direction, length)
        control = self.terms.contr(t0, t1)
        return lambda t, y: self.increment(t, y, control), 1.0
