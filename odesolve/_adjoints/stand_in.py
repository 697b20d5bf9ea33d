"""The tangent that stands in for the true one: that along one fixed direction of whatever is being differentiated."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._core.avals import zeros_of
from .._core.random import scattered
from .._core.times import Times
from .._core.trees import cast, pick, put, scale, zeros_like
from .._core.types import Leaves, Packed, PyTree
from .._driver.replay import Replayed
from .._loop.program import Inputs, Recalled
from .._loop.survey import has_dense_product
from .._solvers.method import Point
from .._tracing.closure import Converted, closure_convert
from .._tracing.jaxprs import walk
from .._tracing.primitives import UNSAFE_TO_PROBE
from .direction import Probes, magnitude, makes_kernels
from .tables import Tables, change_of

# Each probe holds a copy of the state and of the parameters that it weighs, so neither may have more entries.
_MOST_PROBED = 2**16


class Functions(NamedTuple):
    """Of the loop's constants, a point, and what is recalled of a step."""

    first: Converted  # The first point, as the solve derives it.
    step: Converted  # The next point and the error.
    rate: Converted  # What the field reads.


class StandIn:
    """A tangent in a fixed random direction, which estimates the derivative's error."""

    def __init__(self, functions: Functions, given: Inputs, active: Inputs, is_ode: bool) -> None:
        self.functions, self.is_ode = functions, is_ode
        used = zip(functions.first.reads_constants(), functions.step.reads_constants(), given.params, strict=True)
        self.moved = [flag and (by_first or by_step) for by_first, by_step, flag in used]
        self.moves_y0, self.active = given.state.y, active.state._replace(t=False)
        equations = walk([*functions.step.jaxpr.eqns, *functions.rate.jaxpr.eqns])  # An implicit step hides its field.
        self.is_reverse_only = any(x.primitive.name == "custom_vjp_call" for x in equations)
        self.tables = Tables(functions.rate.jaxpr, self.moved)

    @property
    def is_zero(self) -> bool:
        return not any([*self.moved, *self.moves_y0])

    @property
    def moves_a_network(self) -> bool:
        """Whether the field holds a large product, and matrices that are differentiated."""
        rate = self.functions.rate.jaxpr
        moved = pick([x.aval for x in rate.invars[: len(self.moved)]], self.moved)
        return has_dense_product([rate]) and any(x.ndim > 1 for x in moved)

    @property
    def is_mixed(self) -> bool:
        """Whether it sums the tangents of several inputs. A table counts as one, and so does `y0`."""
        sizes = [x.aval.size for x in self.functions.rate.jaxpr.invars[: len(self.moved)]]  # type: ignore[attr-defined]
        free = sum(size for i, size in enumerate(sizes) if self.moved[i] and i not in self.tables.places)
        return len(self.tables.groups) + free + any(self.moves_y0) > 1

    def can_be_pushed(self) -> bool:
        """A backward rule that calls out of JAX has no transpose. Only tracing can tell."""
        step = self.functions.step
        if not self.is_reverse_only:
            return True
        params, (point, recalled) = [x.aval for x in step.jaxpr.invars[: len(self.moved)]], step.in_avals
        attempted = recalled._replace(choice=recalled.choice.attempt)
        try:
            closure_convert(self.pushed, params, pick(params, self.moved), pick(point, self.active), point, attempted)
        except (TypeError, ValueError, NotImplementedError):
            return False
        return True

    def _arguments(self, point: Point) -> tuple[Point, PyTree]:
        return point, zeros_of(self.functions.rate.in_avals[1])

    def direction(self, inputs: Inputs, times: Times, unit: Array) -> tuple[Leaves, Array]:
        """Of the constants that move, and the smallest share of any, up to 1. The times of a table's rows stay."""
        params, probes = inputs.params, self._probes(inputs, times, unit)
        sizes = {i: magnitude(x) * int(i not in self.tables.axes) for i, x in enumerate(params) if self.moved[i]}
        entries, kernels = self._probed(params)
        if probes and entries:
            sizes |= zip(entries, probes.of_entries(entries), strict=True)
        found = {i: scattered(params[i], 1.3 + 0.37 * i) * cast(size, params[i].dtype) for i, size in sizes.items()}

        def weigh(places: list[int], changes: Leaves) -> None:
            size = probes.along(places, changes) if probes and places and not self.is_reverse_only else 1
            found.update({i: scale(size, x) for i, x in zip(places, changes, strict=True)})

        weigh(kernels, [found[i] for i in kernels])
        for read, group in self.tables.groups.items():
            places = sorted(group)
            tables, changes = ([x[i] for i in places] for x in (params, found))
            weigh(places, change_of(read, tables, changes))
        weights = [_weight(x) for i, x in sizes.items() if x.size and i not in self.tables.places]
        return list(found.values()), functools.reduce(jnp.minimum, [cast(x, unit.dtype) for x in weights], unit**0)

    def _free(self, params: Leaves) -> dict[int, int]:
        """The size of each constant that moves and is no table."""
        return {i: x.size for i, x in enumerate(params) if self.moved[i] and x.size and i not in self.tables.places}

    def _probed(self, params: Leaves) -> tuple[list[int], list[int]]:
        """The constants that are weighed entry by entry, and those that make kernels, which are weighed as one."""
        free, reads = self._free(params), self.functions.rate.reads_constants()
        only_scalars = self.moves_a_network or sum(free.values()) > _MOST_PROBED
        probed = [i for i, size in free.items() if reads[i] and (size == 1 or not only_scalars)]
        is_kernel = makes_kernels(self.functions.rate.jaxpr)
        return [i for i in probed if not is_kernel[i]], [i for i in probed if is_kernel[i]]

    def _probes(self, inputs: Inputs, times: Times, unit: Array) -> Probes | None:
        """`None` if there is nothing to weigh, or if that would be dear or might not end."""
        rate, point = self.functions.rate, inputs.state
        names = {x.primitive.name for x in walk(rate.jaxpr.eqns)}
        is_unsafe = rate.jaxpr.effects or names & UNSAFE_TO_PROBE
        if not self.is_mixed or is_unsafe or not self.is_ode or sum(y.size for y in point.y) > _MOST_PROBED:
            return None

        def at(params: Leaves, t: Array, y: Leaves) -> Leaves:
            return rate(params, *self._arguments(point._replace(t=t, y=y)))

        return Probes(at, inputs.params, list(point.y), unit, *times[:2], not rate.reads_arguments()[0].t)

    def first(self, inputs: Inputs, direction: Leaves, scales: Packed) -> Leaves:
        """Each component of a `y0` that is differentiated moves by about its entry in `scales`."""
        point = inputs.state
        y = [scale(int(self.moves_y0[i]), x * scattered(x, 1.1 + i)) for i, x in enumerate(scales)]
        tangent = pick(zeros_like(point)._replace(y=y), self.active)
        pushed = self._pushed(self.functions.first, inputs.params, direction, tangent, *self._arguments(point))
        return [jnp.where(jnp.isfinite(x), x, 0) for x in jax.tree.leaves(pushed.end)]

    def pushed(self, params: Leaves, direction: Leaves, tangent: Leaves, point: Point, attempted: Recalled) -> Replayed:
        """The tangents of a step's results. Its `end` has those of the active leaves."""
        record = self._arguments(point)[1].choice._replace(attempt=attempted.choice)
        return self._pushed(self.functions.step, params, direction, tangent, point, attempted._replace(choice=record))

    def _pushed(
        self, fn: Converted, params: Leaves, direction: Leaves, tangent: Leaves, point: Point, recalled: Recalled
    ) -> Replayed:
        def of_active(chosen: Leaves, active: Leaves, coefficients: Array | None) -> Replayed:
            own = recalled._replace(past=past and past._replace(coefficients=coefficients))
            found = fn(put(params, self.moved, chosen), put(point, self.active, active), own)
            return found._replace(end=pick(found.end, self.active))

        past = recalled.past
        primals = pick(params, self.moved), pick(point, self.active), past and past.coefficients
        arguments = of_active, primals, (direction, tangent, past and past.tangent)
        return _transposed_jvp(*arguments) if self.is_reverse_only else jax.jvp(*arguments)[1]


def _weight(sizes: Array) -> Array:
    """The entries of a matrix are in proportion, and its smallest say nothing."""
    return jnp.mean(sizes) if sizes.ndim > 1 else jnp.min(sizes)


def _transposed_jvp(fn: Callable[..., PyTree], primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]) -> PyTree:
    """A `custom_vjp` has no forward mode. Its pullback is linear, so the pullback of that gives the tangent."""
    value, pull = jax.vjp(fn, *primals)
    return jax.vjp(pull, zeros_like(value))[1](tangents)[0]
