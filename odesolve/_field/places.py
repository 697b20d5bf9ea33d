"""The tables that a field reads at a place that moves with time, as `jnp.interp` and splines do."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from .._core.kinds import is_traced
from .._core.trees import cast, stop_gradient
from .._core.types import Leaves, Packed
from .._tracing.closure import Converted, closure_convert
from .._tracing.jaxprs import CONTINUOUS, Environment, apply_equation, called, callee, upstream, walk
from .._tracing.primitives import CALLS, READS
from .flatten import is_marked_continuous, is_transparent
from .intervals import Bounds, as_bounds, bounded, has_bounds
from .loops import fissioned, unrolled
from .stairs import Division, Search, stairs_of

# An index that passes through one of these may come back to a row.
_PERIODIC = frozenset({"atan2", "cos", "rem", "sin", "tan"})
# The reads of a longer `scan` are made for all its turns at once, as each turn's would add to the time to compile.
_LONGEST_OPENED = 32


class MovingRead(NamedTuple):
    equation: JaxprEqn
    axis: int  # Of the table, along which the place moves.
    index: Any  # The variable that holds the place.
    column: int | None  # Its part of that variable's last axis, for a `gather`.

    @property
    def table(self) -> Any:
        return self.equation.invars[0]


class Span(NamedTuple):
    """What a place reads over some time."""

    low: Array  # The first row, for each element.
    high: Array
    knots: Array  # The most that any element passes. The two ends of a table count, though no row changes there.
    found: list[Bounds]  # The results of its searches.


class Place(NamedTuple):
    """The reads that follow from one search or rounding, as those of a spline's coefficients do."""

    reads: list[MovingRead]
    axes: dict[Any, int]  # The variable of each table of values, and its axis.
    abscissa: Any  # The variable of the table that the search is in, or `None`.
    searches: list[JaxprEqn]  # Those that the index follows from.
    equations: list[JaxprEqn]  # Those that compute the index from the time and the state.
    rows: int
    by_state: bool  # Whether the state has a say in it.
    is_switch: bool  # Whether the field jumps from row to row.
    is_periodic: bool
    is_in_rate: bool
    is_observed: bool  # Whether an integrand or an event's condition reads it.
    inputs: Leaves  # The traced arrays of which each entry may have its own derivative.


def _reads_among(equations: Sequence[JaxprEqn], can_leave: Callable[[JaxprEqn], bool]) -> list[JaxprEqn]:
    return [x for x in equations if x.primitive.name in READS and can_leave(x)]


def _opening(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
    """An interpreter's rule that brings each read out of its calls, branches and loops."""
    name = equation.primitive.name
    has_reads = not stairs_of(equation) and any(x.primitive.name in READS for x in walk([equation]))

    def applied() -> Sequence[Any]:
        if has_reads and name in CALLS:
            return called(callee(equation), operands, _opening)
        if has_reads and name == "cond" and not equation.effects:
            results = [called(branch, operands[1:], _opening) for branch in equation.params["branches"]]
            return [lax.select_n(operands[0], *cases) for cases in zip(*results, strict=True)]
        if has_reads and name == "scan" and 0 < equation.params["length"] <= _LONGEST_OPENED and not equation.effects:
            return unrolled(equation, operands, _opening)
        if has_reads and name in ("scan", "while"):
            return fissioned(equation, operands, _opening, _reads_among)
        return apply_equation(equation, operands)

    if is_marked_continuous(equation) or (has_reads and name in CALLS and not is_transparent(equation)):
        with jax.named_scope(CONTINUOUS):
            return applied()
    return applied()


def _followers(jaxpr: Jaxpr, inputs: Iterable[Any]) -> set[int]:
    """The identities of the variables that depend on these `inputs`."""
    found = set(map(id, inputs))
    for equation in jaxpr.eqns:
        if not found.isdisjoint(map(id, equation.invars)):
            found.update(map(id, equation.outvars))
    return found


def _makes_index(equation: JaxprEqn) -> bool:
    stairs = stairs_of(equation)
    is_remainder = isinstance(stairs, Division) and stairs.gives_remainder
    return stairs is not None and not (stairs.has_one_edge or is_remainder)


class TimeTables:
    """`function` takes `(t, y)`. It gives the rate, what else is computed within a step, and what any controls read."""

    def __init__(self, function: Converted, constants: Leaves) -> None:
        flat, self._constants = closure_convert(
            lambda *args: function.with_rule(_opening, constants, *args), *function.in_avals, hoist=False
        )
        self._jaxpr = jaxpr = flat.jaxpr
        self._fixed, self._arguments = jaxpr.invars[: len(self._constants)], jaxpr.invars[len(self._constants) :]
        self._by_time, self._by_state = _followers(jaxpr, self._arguments[:1]), _followers(jaxpr, self._arguments[1:])
        self._rate = jaxpr.outvars[: len(flat.out_avals[0])]
        self._of_rate = upstream(jaxpr.eqns, self._rate)
        self._observed = upstream(jaxpr.eqns, jaxpr.outvars[len(self._rate) :][: len(flat.out_avals[1])])
        self._makers = {id(x): equation for equation in jaxpr.eqns for x in equation.outvars}
        groups: dict[frozenset[int], list[MovingRead]] = {}
        for read in filter(None, map(self._read, jaxpr.eqns)):
            origins = frozenset(map(id, filter(_makes_index, self._moving(upstream(jaxpr.eqns, [read.index])))))
            groups.setdefault(origins or frozenset([id(read.index)]), []).append(read)
        self.places = [x for x in map(self._place, groups.values()) if x.rows > 1]

    def _moves(self, atom: Any) -> bool:
        return id(atom) in self._by_time or id(atom) in self._by_state

    def _moving(self, equations: Iterable[JaxprEqn]) -> list[JaxprEqn]:
        return [x for x in equations if any(map(self._moves, x.outvars))]

    def _read(self, equation: JaxprEqn) -> MovingRead | None:
        """If the place moves along several axes, it is followed along the longest."""
        if equation.primitive.name not in READS or isinstance(table := equation.invars[0], Literal):
            return None
        indices = equation.invars[1:]
        if equation.primitive.name == "gather":
            axes, maker = equation.params["dimension_numbers"].start_index_map, self._makers.get(id(indices[0]))
            is_joined = maker and maker.primitive.name == "concatenate" and len(maker.invars) == len(axes)
            parts = maker.invars if is_joined else indices * len(axes)  # type: ignore[union-attr]
            moving = [i for i, part in enumerate(parts) if id(part) in self._by_time]
            found = [MovingRead(equation, axes[i], indices[0], i) for i in moving]
        else:
            found = [MovingRead(equation, axis, x, None) for axis, x in enumerate(indices) if id(x) in self._by_time]
        if self._moves(table) or not equation.outvars[0].aval.size:  # type: ignore[attr-defined]
            return None
        return max(found, key=lambda x: table.aval.shape[x.axis], default=None)  # type: ignore[attr-defined]

    def _place(self, reads: list[MovingRead]) -> Place:
        equations = upstream(self._jaxpr.eqns, [reads[0].index])
        moving, searched = self._moving(equations), {id(x) for equation in equations for x in equation.invars}
        axes = {x.table: x.axis for x in reads}
        rows = min(table.aval.shape[axis] for table, axis in axes.items())
        abscissa = next((x for x in axes if id(x) in searched and x.aval.ndim == 1 and len(axes) > 1), None)
        sources = {id(x) for equation in upstream(self._jaxpr.eqns, list(axes)) for x in equation.invars}
        sources |= set(map(id, axes))
        pairs = zip(self._fixed, self._constants, strict=True)
        origins, own = list(filter(_makes_index, moving)), {id(x.equation) for x in reads}
        return Place(
            reads=reads,
            axes={table: axis for table, axis in axes.items() if table is not abscissa},
            abscissa=abscissa,
            searches=[x for x in origins if isinstance(stairs_of(x), Search)],
            equations=moving,
            rows=rows,
            by_state=id(reads[0].index) in self._by_state,
            is_switch=bool(origins) and not any(map(is_marked_continuous, origins)),
            is_periodic=any(x.primitive.name in _PERIODIC for x in walk(moving)),
            is_in_rate=not own.isdisjoint(map(id, self._of_rate)),
            is_observed=not own.isdisjoint(map(id, self._observed)),
            inputs=[x for variable, x in pairs if id(variable) in sources and is_traced(x) and x.size >= rows],
        )

    def prepare(self) -> None:
        """Compute, before the first step, all that stays the same throughout a solve."""
        wanted = [*self._rate, *(x for place in self.places for read in place.reads for x in read.equation.invars)]
        equations = upstream(self._jaxpr.eqns, wanted)
        self._known = Environment(self._fixed, stop_gradient(self._constants))
        self._known.run((x for x in equations if not any(map(self._moves, x.outvars))), apply_equation)

    def value(self, table: Any) -> Array:
        return jnp.asarray(self._known.read([table])[0])

    def may_repeat(self, search: JaxprEqn) -> bool:
        """Whether two of the knots that it searches may be equal."""
        knots = next((x for var, x in zip(self._fixed, self._constants, strict=True) if var is search.invars[0]), None)
        is_known = knots is not None and not is_traced(knots)
        return not self._moves(search.invars[0]) and not (is_known and np.all(np.diff(np.asarray(knots)) > 0))

    def operands(self, search: JaxprEqn, t: Array) -> Leaves:
        """Those of a search by time alone, with their derivatives."""
        environment = Environment([*self._fixed, self._arguments[0]], [*self._constants, t])
        environment.run(upstream(self._jaxpr.eqns, search.invars), apply_equation)
        return [jnp.asarray(x) for x in environment.read(search.invars)]

    def span(self, place: Place, t: Bounds, y: Sequence[Any]) -> Span:
        """Within these bounds on the time, and any on the state."""
        read = place.reads[0]

        def indices(arguments: Sequence[Any]) -> Leaves:
            environment = self._known.extended(self._arguments, arguments)
            environment.run(place.equations, bounded)
            return environment.read([read.index, *(x.outvars[0] for x in place.searches)])

        if all(map(has_bounds, place.equations)):
            ends, *searches = map(as_bounds, indices([t, *y]))
        else:  # It is taken to move one way, as the nearest row by `argmin` does.
            ends, *searches = map(Bounds, *map(indices, zip(t, *map(as_bounds, y), strict=True)))
        a, b = (cast(x if read.column is None else x[..., read.column], np.int32).ravel() for x in ends)
        low, high = (jnp.clip(x, 0, place.rows - 1) for x in (jnp.minimum(a, b), jnp.maximum(a, b)))
        passed = [high - low, *(abs(cast(x.high - x.low, np.int32)).ravel() for x in searches)]
        return Span(low, high, jnp.max(jnp.concatenate(passed)), searches)

    def rate_with(self, rows: dict[int, Array], t: Array, y: Packed) -> Packed:
        """The rate, if some reads found one of the `rows` at every place. They go by the identity of the equation."""

        def apply(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
            if id(equation) not in rows:
                return apply_equation(equation, operands)
            sizes, row = equation.params["slice_sizes"], rows[id(equation)]
            table = jnp.broadcast_to(row, tuple(map(max, sizes, row.shape)))
            if equation.primitive.name == "gather":
                equation = equation.replace(params=equation.params | {"mode": lax.GatherScatterMode.CLIP})
            return apply_equation(equation, [table, *operands[1:]])

        environment = self._known.extended(self._arguments, [t, *y])
        environment.run(self._moving(self._of_rate), apply)
        return [jnp.asarray(x) for x in environment.read(self._rate)]
