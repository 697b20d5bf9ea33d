"""Adding a pullback's results to running totals in place.

JAX's cotangent for an array of which a step reads a few entries is a whole array of zeros with those entries written
in. To add that to a total in every step would cost the steps times the array. So the pullback is run with the totals
threaded through it, and each such write goes straight into its total. So does each product that makes up the cotangent
of a matrix.
"""

import enum
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from .._core.avals import vary, varying_axes
from .._core.types import Leaves, Scalar
from .._native.workers import sum_lanes
from .._tracing.closure import closure_convert
from .._tracing.flow import switch
from .._tracing.jaxprs import Environment, apply_equation, callee, opened, scan_counts
from .._tracing.primitives import CALLS, PRODUCTS, REARRANGING

Sinks = Mapping[int, int]
"""For the places of some outputs, the total that each is added to."""


class Total(enum.Enum):
    """How the gradient of a parameter is added up."""

    WHOLE = enum.auto()
    IN_PLACE = enum.auto()
    IN_LOCKSTEP = enum.auto()  # In place, where a branch is a choice between its results, which would copy the total.
    OVER_LANES = enum.auto()  # In place, and as one total for all lanes of a worker.


def accumulate(pull: Callable[[], Leaves], totals: Mapping[int, Array], kinds: Sequence[Total], live: Scalar) -> Leaves:
    """`pull()`, in which each place that has a total holds that, plus its result if `live`."""
    converted, constants = closure_convert(pull, hoist=False)

    def threaded() -> Leaves:
        adder = _Adder(dict(totals), kinds, live)
        outputs = adder.run(converted.jaxpr, constants, {i: i for i in totals})
        return [adder.totals.get(i, x) for i, x in enumerate(outputs)]

    pruned, values = closure_convert(threaded, hoist=False)  # Without the arrays of zeros, which nothing now reads.
    return pruned(values)


def _zeros(jaxpr: Jaxpr) -> set[Any]:
    zeros: set[Any] = set()
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("broadcast_in_dim", "pvary") and _is_zero(equation.invars[0], zeros):
            zeros.add(equation.outvars[0])
    return zeros


def _is_zero(atom: Any, zeros: set[Any]) -> bool:
    return not np.any(atom.val) if isinstance(atom, Literal) else atom in zeros


def _summands(equation: JaxprEqn, place: int, zeros: set[Any], kind: Total) -> list[int] | None:
    """The operands that pass into an output by addition alone. `None` if that output has to be formed."""
    name = equation.primitive.name
    if kind is Total.OVER_LANES and name not in (*CALLS, "add_any", "scan"):  # Lanes may differ in a branch or a place.
        return None
    if name in ("add_any", "scatter-add"):
        return [0, 1] if name == "add_any" else [0]
    if name == "dynamic_update_slice":
        return [] if _is_zero(equation.invars[0], zeros) else None
    if name == "pad":
        is_plain = all(
            min(low, high) >= 0 and not interior for low, high, interior in equation.params["padding_config"]
        )
        return [] if is_plain and _is_zero(equation.invars[1], zeros) else None
    if name == "scan":
        (body, _), (constants, carried) = opened(equation.params["jaxpr"]), scan_counts(equation)
        is_sum = place < carried and body.invars[constants + place] in _routes(body, {place: 0}, [kind])
        return [constants + place] if is_sum else None
    return [] if name in CALLS or (name == "cond" and equation.params.get("branches_platforms") is None) else None


def _uses(jaxpr: Jaxpr) -> Counter[Any]:
    atoms = [*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]
    return Counter(x for x in atoms if not isinstance(x, Literal))


def _routes(jaxpr: Jaxpr, sinks: Sinks, kinds: Sequence[Total]) -> dict[Any, int]:
    """The variables whose only use is to be added into one of the `sinks`, and their totals."""
    uses, zeros = _uses(jaxpr), _zeros(jaxpr)

    def used_once(atoms: Sequence[Any], total: int) -> dict[Any, int]:
        return {x: total for x in atoms if not isinstance(x, Literal) and uses[x] == 1}

    routes = {x: total for i, total in sinks.items() for x in used_once([jaxpr.outvars[i]], total)}
    for equation in reversed(jaxpr.eqns):
        for place, output in enumerate(equation.outvars):
            if output in routes:
                if (summands := _summands(equation, place, zeros, kinds[routes[output]])) is None:
                    del routes[output]
                else:
                    routes |= used_once([equation.invars[i] for i in summands], routes[output])
    return routes


class _Adder:
    """An interpreter, in which `None` stands for a value that is in its total already."""

    def __init__(self, totals: dict[int, Array], kinds: Sequence[Total], live: Scalar) -> None:
        self.totals, self.kinds, self.live = totals, kinds, live

    def _masked(self, x: Array) -> Array:
        return jnp.where(self.live, x, jnp.zeros_like(x))

    def run(self, closed: Any, operands: Leaves, sinks: Sinks) -> Leaves:
        jaxpr, constants = opened(closed)
        values = Environment([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands])
        routes, zeros, uses = _routes(jaxpr, sinks, self.kinds), _zeros(jaxpr), _uses(jaxpr)
        sources = {x: equation for equation in jaxpr.eqns for x in equation.outvars if uses[x] == 1}

        def share(atom: Any, kind: Total) -> Array:
            """The factors of a product are masked, so that it can be added as it is computed."""
            source = None if isinstance(atom, Literal) else sources.get(atom)
            if source is not None and source.primitive.name in REARRANGING:
                return apply_equation(source, [share(source.invars[0], kind)])[0]
            if source is not None and source.primitive.name in PRODUCTS:
                value = apply_equation(source, list(map(self._masked, values.read(source.invars))))[0]
            else:
                value = self._masked(values.read([atom])[0])
            return sum_lanes(value) if kind is Total.OVER_LANES else value

        def add(atom: Any, total: int) -> None:
            if values.read([atom])[0] is not None and not _is_zero(atom, zeros):
                self.totals[total] += share(atom, self.kinds[total])

        for equation in jaxpr.eqns:
            routed = {i: routes[x] for i, x in enumerate(equation.outvars) if x in routes}
            for place, total in routed.items():
                for i in _summands(equation, place, zeros, self.kinds[total]) or ():
                    add(equation.invars[i], total)
            operands = values.read(equation.invars)
            values.write(equation.outvars, self._apply(equation, operands, routed))
        for place, total in sinks.items():
            add(jaxpr.outvars[place], total)
        return [None if i in sinks else x for i, x in enumerate(values.read(jaxpr.outvars))]

    def _apply(self, equation: JaxprEqn, operands: Leaves, sinks: Sinks) -> Sequence[Any]:
        name = equation.primitive.name
        if not sinks:
            return apply_equation(equation, operands)
        if name in CALLS:
            return self.run(callee(equation), operands, sinks)
        if name in ("cond", "scan"):
            return getattr(self, f"_{name}")(equation, operands, sinks)
        total = self.totals[sinks[0]]
        if name == "scatter-add":
            arguments = [total, operands[1], self._masked(operands[2])]
            total = apply_equation(equation, vary(arguments, varying_axes(arguments)))[0]
        elif name == "dynamic_update_slice":
            total = _add_block(total, self._masked(operands[1]), operands[2:])
        elif name == "pad":
            total = _add_block(total, self._masked(operands[0]), [x[0] for x in equation.params["padding_config"]])
        self.totals[sinks[0]] = total
        return [None]

    def _inside(self, totals: dict[int, Array], jaxpr: Any, operands: Leaves, sinks: Sinks) -> tuple[Any, Leaves]:
        inner = _Adder(dict(totals), self.kinds, self.live)
        outputs = inner.run(jaxpr, operands, sinks)
        return inner.totals, outputs

    def _cond(self, equation: JaxprEqn, operands: Leaves, sinks: Sinks) -> Leaves:
        if any(self.kinds[total] is Total.IN_LOCKSTEP for total in sinks.values()):
            return self._every_branch(equation, operands, sinks)
        totals = {total: self.totals[total] for total in sinks.values()}
        branches = [lambda x=x: self._inside(totals, x, operands[1:], sinks) for x in equation.params["branches"]]
        totals, outputs = switch(operands[0], branches)
        self.totals |= totals
        return outputs

    def _every_branch(self, equation: JaxprEqn, operands: Leaves, sinks: Sinks) -> Leaves:
        results = []
        for i, branch in enumerate(equation.params["branches"]):
            inner = _Adder(self.totals, self.kinds, self.live & (operands[0] == i))
            results.append(inner.run(branch, operands[1:], sinks))
        return [None if cases[0] is None else lax.select_n(operands[0], *cases) for cases in zip(*results, strict=True)]

    def _scan(self, equation: JaxprEqn, operands: Leaves, sinks: Sinks) -> Leaves:
        first, carried = scan_counts(equation)
        init = [None if i in sinks else x for i, x in enumerate(operands[first : first + carried])]

        def body(carry: tuple[Any, Leaves], row: Leaves) -> tuple[Any, Leaves]:
            totals, outputs = self._inside(
                carry[0], equation.params["jaxpr"], [*operands[:first], *carry[1], *row], sinks
            )
            return (totals, outputs[:carried]), outputs[carried:]

        options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
        start = {total: self.totals[total] for total in sinks.values()}, init
        (totals, carry), stacked = lax.scan(body, start, operands[first + carried :], **options)
        self.totals |= totals
        return [*carry, *stacked]


def _add_block(total: Array, block: Array, start: Sequence[Any]) -> Array:
    old = lax.dynamic_slice(total, start, block.shape, allow_negative_indices=False)
    return lax.dynamic_update_slice(total, old + block, start, allow_negative_indices=False)
