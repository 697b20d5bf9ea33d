"""The tangent that stands in for the true one: that along one fixed direction of whatever is being differentiated."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._core.avals import zeros_of
from .._core.closure import Converted, closure_convert
from .._core.jaxprs import walk
from .._core.times import Times
from .._core.trees import cast, pick, put, scale, zeros_like
from .._core.types import Leaves, Packed, PyTree, Scalar
from .._loop.direction import influential, magnitude, scattered
from .._loop.program import Inputs
from .._solvers.method import Point
from .._terms.tables import find_reads, rows_read

# The influence of parameters is probed if there are so few of them, or else that of the scalars, in a state so small.
_PROBED_PARAMS, _PROBED_STATE = 128, 2**16
_UNSAFE_TO_PROBE = ("callback", "while", "ffi", "odesolve_loop", "odesolve_raise")
# Each entry of so short a table moves by itself, even though the state decides which is read.
_SHORT_TABLE = 32


class Functions(NamedTuple):
    """Of the loop's constants, a point and a record."""

    first: Converted  # The first point, as the solve derives it.
    step: Converted  # The next point and the error.
    rate: Converted  # What the field reads.


def warn_uncontrolled(what: str, cure: str) -> None:
    warnings.warn(
        f"The error of this derivative is not controlled {what}. {cure}. "
        "`RecursiveCheckpointAdjoint(control_sensitivities=False)` accepts that without a warning.",
        stacklevel=1,
    )


class StandIn:
    """`knots` is how many rows of a table the solve can afford to step through one by one."""

    def __init__(self, functions: Functions, given: Inputs, active: Inputs, knots: float, is_ode: bool) -> None:
        self.functions, self.knots, self.is_ode = functions, knots, is_ode
        used = zip(functions.first.reads_constants(), functions.step.reads_constants(), given.params, strict=True)
        self.moved = [flag and (by_first or by_step) for by_first, by_step, flag in used]
        self.moves_y0, self.active = given.state.y, active.state._replace(t=False)
        self.is_reverse_only = any(x.primitive.name == "custom_vjp_call" for x in walk(functions.step.jaxpr.eqns))
        self.reads = find_reads(functions.rate.jaxpr, len(self.moved))
        self.tables = [x for x in self.reads if x.moves and x.table is not None and self.moved[x.table]]
        self.followed = [x in self.tables and not x.by_state for x in self.reads]

    @property
    def is_zero(self) -> bool:
        return not any([*self.moved, *self.moves_y0])

    def can_be_pushed(self) -> bool:
        """A backward rule that calls out of JAX has no transpose. Only tracing can tell."""
        step = self.functions.step
        if not self.is_reverse_only:
            return True
        params, (point, record) = [x.aval for x in step.jaxpr.invars[: len(self.moved)]], step.in_avals
        try:
            closure_convert(self.pushed, params, pick(params, self.moved), pick(point, self.active), point, record)
        except (TypeError, ValueError, NotImplementedError):
            return False
        return True

    def warn_of_long_tables(self) -> None:
        for read in (x for x in self.tables if not x.is_dense_output and not self._is_axis(x.table)):
            if read.rows > (_SHORT_TABLE if read.by_state else self.knots):
                cure = "Bound the steps with `dtmax`" if read.by_state else "Raise `max_steps`"
                what = f"in single entries of a table of {read.rows:,} rows, only in smooth changes of the whole"
                return warn_uncontrolled(what, f"{cure} if each entry matters")

    def _is_axis(self, constant: int | None) -> bool:
        return any(constant in read.axes for read in self.reads if read.moves and read.table is not None)

    def _arguments(self, point: Point) -> tuple[Point, PyTree]:
        return point, zeros_of(self.functions.rate.in_avals[1])

    def rows_at(self, params: Leaves, point: Point, t: Array) -> Array:
        """The rows that the field reads of the tables that depend on time alone."""
        operands = [*params, *jax.tree.leaves(self._arguments(point._replace(t=t)))]
        return rows_read(self.functions.rate.jaxpr, operands, self.reads, self.followed)

    def can_follow_knots(self, inputs: Inputs, times: Times) -> Scalar:
        if all(read.rows <= self.knots for read in itertools.compress(self.reads, self.followed)):
            return any(self.followed)
        first, last = (self.rows_at(inputs.params, inputs.state, t) for t in times[:2])
        return jnp.max(abs(last - first)) <= self.knots

    def direction(self, inputs: Inputs, times: Times, unit: Array, follows_knots: Scalar) -> Leaves:
        """A table moves as a whole, so its tangent is as smooth as it is. The times of its rows stay."""
        params = {i: x for i, x in enumerate(inputs.params) if self.moved[i]}
        whole = {x.table for x in self.tables if not (x.by_state and x.rows <= _SHORT_TABLE)}
        free = {i: x for i, x in params.items() if i not in whole and not self._is_axis(i)}
        sizes = {i: magnitude(x) for i, x in free.items()} | self._probed(free, inputs, times, unit)

        def along(i: int, x: Array) -> Array:
            if i in free:
                return scattered(x, 1.3 + 0.37 * i) * cast(sizes[i], x.dtype)
            if self._is_axis(i):
                return zeros_like(x)
            return jnp.where(jnp.isfinite(x), jnp.where(follows_knots & (x == 0), cast(magnitude(x), x.dtype), x), 0)

        return [along(*pair) for pair in params.items()]

    def _probed(self, params: dict[int, Array], inputs: Inputs, times: Times, unit: Array) -> dict[int, Array]:
        rate, point, reads = self.functions.rate, inputs.state, self.functions.rate.reads_constants()
        are_few = sum(x.size for x in params.values()) <= _PROBED_PARAMS
        places = [i for i, x in params.items() if reads[i] and x.size and (are_few or x.size == 1)]
        is_alone = sum(x.size for x in pick(inputs.params, self.moved)) == 1 and not any(self.moves_y0)
        is_unsafe = rate.jaxpr.effects or any(
            s in x.primitive.name for x in walk(rate.jaxpr.eqns) for s in _UNSAFE_TO_PROBE
        )
        if is_alone or is_unsafe or not (places and self.is_ode) or sum(y.size for y in point.y) > _PROBED_STATE:
            return {}

        def at(chosen: Leaves, t: Array, y: Leaves) -> Leaves:
            constants = put(inputs.params, [i in places for i in range(len(reads))], chosen)
            return rate(constants, *self._arguments(Point(t, y, point.memory)))

        return dict(
            zip(places, influential(at, [params[i] for i in places], list(point.y), unit, *times[:2]), strict=True)
        )

    def first(self, inputs: Inputs, direction: Leaves, unit: Array) -> Leaves:
        point = inputs.state
        y = [
            scale(int(flag) * unit, scattered(x, 1.1 + i))
            for i, (x, flag) in enumerate(zip(point.y, self.moves_y0, strict=True))
        ]
        tangent = pick(zeros_like(point)._replace(y=y), self.active)
        return self._pushed(self.functions.first, inputs.params, direction, tangent, *self._arguments(point))[0]

    def pushed(
        self, params: Leaves, direction: Leaves, tangent: Leaves, point: Point, record: Any
    ) -> tuple[Leaves, Packed]:
        """The tangent after a step, and its error. `record` needs only what was known of the attempt."""
        blank = zeros_of(self.functions.step.in_avals[1])
        full = type(record)(*(zeros if x is None else x for x, zeros in zip(record, blank, strict=True)))
        return self._pushed(self.functions.step, params, direction, tangent, point, full)

    def _pushed(
        self, fn: Converted, params: Leaves, direction: Leaves, tangent: Leaves, point: Point, record: Any
    ) -> Any:
        def of_active(chosen: Leaves, active: Leaves) -> tuple[Leaves, Packed]:
            after, error = fn(put(params, self.moved, chosen), put(point, self.active, active), record)
            return pick(after, self.active), error

        arguments = of_active, (pick(params, self.moved), pick(point, self.active)), (direction, tangent)
        return _transposed_jvp(*arguments) if self.is_reverse_only else jax.jvp(*arguments)[1]


def _transposed_jvp(fn: Callable[..., PyTree], primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]) -> PyTree:
    """A `custom_vjp` has no forward mode. Its pullback is linear, so the pullback of that gives the tangent."""
    value, pull = jax.vjp(fn, *primals)
    return jax.vjp(pull, zeros_like(value))[1](tangents)[0]
