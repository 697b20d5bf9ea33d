"""The tangent that stands in for the true one: that along one fixed direction of whatever is being differentiated."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.avals import zeros_of
from .._core.closure import Converted, closure_convert
from .._core.jaxprs import walk
from .._core.raising import warn_if
from .._core.random import scattered
from .._core.times import Times
from .._core.trees import cast, pick, put, scale, select, zeros_like
from .._core.types import Leaves, Packed, PyTree, Scalar
from .._driver.carry import Attempt
from .._loop.program import Inputs
from .._solvers.method import Point
from .._terms.tables import Read, find_reads, rows_read
from .direction import Probes, alternating, fractions, magnitude, smooth

# The influence of parameters is probed if there are so few of them, or else that of the scalars, in a state so small.
_PROBED_PARAMS, _PROBED_STATE = 128, 2**16
_UNSAFE_TO_PROBE = ("callback", "while", "ffi", "odesolve_loop", "odesolve_raise")
# Each entry of so short a table moves by itself, even though the state decides which is read.
_SHORT_TABLE = 32
# How close the knots lie is judged at so many times.
_SAMPLES = 64


class Functions(NamedTuple):
    """Of the loop's constants, a point and a record."""

    first: Converted  # The first point, as the solve derives it.
    step: Converted  # The next point and the error.
    rate: Converted  # What the field reads.


def uncontrolled(what: str, cure: str) -> str:
    return (
        f"The error of this derivative is not controlled {what}. {cure}. "
        "`RecursiveCheckpointAdjoint(control_sensitivities=False)` accepts that without a warning."
    )


def _only_as_a_whole(table: str, cure: str) -> str:
    return uncontrolled(
        f"in single entries of {table}, only in a smooth change of the whole", f"{cure} if each entry matters"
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
        # Tables that are read at one place, as a spline's coefficients are, have the same knots and move together.
        self.groups: dict[Read, set[int]] = {}
        for read in (x for x in self.tables if not self._is_axis(x.table)):
            self.groups.setdefault(read._replace(table=None, sources=frozenset()), set()).add(read.table)  # type: ignore[arg-type]
        self.rows = sum(read.rows for read in self.groups if not read.by_state)
        self.primitives = {x.primitive.name for x in walk(functions.rate.jaxpr.eqns)}
        self.may_be_periodic = "rem" in self.primitives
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
            closure_convert(
                self.pushed, params, pick(params, self.moved), pick(point, self.active), point, record.attempt
            )
        except (TypeError, ValueError, NotImplementedError):
            return False
        return True

    def _is_long(self, read: Read) -> bool:
        return read.rows > _SHORT_TABLE if read.by_state else self.rows > self.knots

    def warn_of_long_tables(self) -> None:
        for read in (x for x in self.groups if self._is_long(x) and not x.is_dense_output):
            cure = "Bound the steps with `dtmax`" if read.by_state else "Raise `max_steps`"
            return warnings.warn(_only_as_a_whole(f"a table of {read.rows:,} rows", cure), stacklevel=1)

    def _is_axis(self, constant: int | None) -> bool:
        return any(constant in read.axes for read in self.reads if read.moves and read.table is not None)

    def _arguments(self, point: Point) -> tuple[Point, PyTree]:
        return point, zeros_of(self.functions.rate.in_avals[1])

    def rows_at(self, params: Leaves, point: Point, t: Array) -> Array:
        """The rows that the field reads of the tables that depend on time alone."""
        operands = [*params, *jax.tree.leaves(self._arguments(point._replace(t=t)))]
        return rows_read(self.functions.rate.jaxpr, operands, self.reads, self.followed)

    def can_follow_knots(self, inputs: Inputs, times: Times) -> Scalar:
        """A solve may cross only a part of a long table, or a periodic one many times."""
        if not (any(self.followed) and (self.rows > self.knots or self.may_be_periodic)):
            return any(self.followed)
        span = times.t1 - times.t0
        starts, gap = times.t0 + span * cast(fractions(_SAMPLES), span.dtype), span / (2 * self.knots)
        ts = jnp.concatenate([jnp.stack(times[:2]), starts, starts + gap])
        rows = lax.map(functools.partial(self.rows_at, inputs.params, inputs.state), ts)
        (first, last), before, after = jnp.split(rows, [2, 2 + _SAMPLES])
        are_many = (jnp.sum(jnp.any(before != after, axis=1)) > 0.6 * _SAMPLES) | (
            jnp.max(abs(last - first)) > self.knots
        )
        if self.rows > self.knots:
            return ~are_many
        return ~(
            are_many
            & warn_if(are_many, _only_as_a_whole("a table that is read so many times over", "Raise `max_steps`"))
        )

    def direction(self, inputs: Inputs, times: Times, unit: Array, follows_knots: Scalar) -> Leaves:
        """Each entry moves by itself, unless its table is too long for that. The times of its rows stay."""
        params, probes = inputs.params, self._probes(inputs, times, unit)
        found = {i: scattered(x, 1.3 + 0.37 * i) for i, x in enumerate(params) if self.moved[i]}
        free = [i for i in found if not (self._is_axis(i) or any(i in group for group in self.groups.values()))]
        are_few, reads = sum(params[i].size for i in free) <= _PROBED_PARAMS, self.functions.rate.reads_constants()
        probed = [i for i in free if probes and reads[i] and params[i].size and (are_few or params[i].size == 1)]
        sizes = dict(zip(probed, probes.of_entries(probed), strict=True)) if probes and probed else {}
        for i, x in found.items():
            found[i] = x * cast(0 if self._is_axis(i) else sizes[i] if i in sizes else magnitude(params[i]), x.dtype)
        for read, group in self.groups.items():
            places = sorted(group)
            changes = [alternating(found[i]) if read.by_state else found[i] for i in places]
            if read.is_dense_output:  # Its entries are far from independent.
                changes = [smooth(params[i], False) for i in places]
            elif self._is_long(read) or (self.may_be_periodic and not read.by_state):
                whole = [smooth(params[i], len(places) == 1) for i in places]
                changes = select(follows_knots & (not read.by_state), changes, whole)
            size = probes.along(places, changes) if probes and not self.is_reverse_only else 1
            found |= {i: scale(size, x) for i, x in zip(places, changes, strict=True)}
        return list(found.values())

    def _probes(self, inputs: Inputs, times: Times, unit: Array) -> Probes | None:
        """`None` if there is nothing to weigh, or if that would be dear or might not end."""
        rate, point = self.functions.rate, inputs.state
        tables = set().union(*self.groups.values())
        count = len(self.groups) + sum(x.size for i, x in enumerate(inputs.params) if self.moved[i] and i not in tables)
        is_unsafe = rate.jaxpr.effects or any(part in name for name in self.primitives for part in _UNSAFE_TO_PROBE)
        if (
            count + any(self.moves_y0) < 2
            or is_unsafe
            or not self.is_ode
            or sum(y.size for y in point.y) > _PROBED_STATE
        ):
            return None

        def at(params: Leaves, t: Array, y: Leaves) -> Leaves:
            return rate(params, *self._arguments(Point(t, y, point.memory)))

        return Probes(at, inputs.params, list(point.y), unit, *times[:2])

    def first(self, inputs: Inputs, direction: Leaves, unit: Array) -> Leaves:
        point = inputs.state
        y = [
            scale(int(flag) * unit, scattered(x, 1.1 + i))
            for i, (x, flag) in enumerate(zip(point.y, self.moves_y0, strict=True))
        ]
        tangent = pick(zeros_like(point)._replace(y=y), self.active)
        return self._pushed(self.functions.first, inputs.params, direction, tangent, *self._arguments(point))[0]

    def pushed(self, params: Leaves, direction: Leaves, tangent: Leaves, point: Point, attempt: Attempt) -> Any:
        """The tangent after a step, and its error."""
        record = self._arguments(point)[1]._replace(attempt=attempt)
        return self._pushed(self.functions.step, params, direction, tangent, point, record)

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
