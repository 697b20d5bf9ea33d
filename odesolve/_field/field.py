"""A vector field, traced once and rewritten by passes in a fixed order."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn

from .._core.avals import vary, varying_axes
from .._core.materialise import materialise
from .._core.types import Leaves, Packed, Scalar
from .._tracing.closure import closure_convert
from .._tracing.jaxprs import apply_equation, interpret, walk
from .._tracing.widening import with_constants_widened
from .cost import cost_of
from .flatten import any_jumps
from .grouping import with_repeats_grouped
from .hidden import find_suspects
from .matrices import with_sparse_products
from .powers import with_sound_powers
from .roots import with_flat_roots
from .tables import with_tables_hoisted

# Each takes a traced function and its constants, and gives another with the same values.
_PASSES = with_flat_roots, with_sound_powers, with_sparse_products, with_constants_widened, with_tables_hoisted


@dataclass(frozen=True, eq=False)
class Field:
    """dy/dt as a function of `(t, y)`, for a packed state."""

    jaxpr: Jaxpr
    constants: Leaves  # What it closes over.
    function: Callable[[Leaves, Scalar, Packed], Packed]  # It is jitted, and so is differentiated and lowered once.
    may_jump: bool
    # If the field repeats formulas: the same as array code, before any other pass. It spares others a long trace.
    grouped: Callable[[Scalar, Packed], Packed] | None

    @classmethod
    def of(cls, fn: Callable[[Scalar, Packed], Packed], t: Array, y: Packed) -> "Field":
        traced = with_repeats_grouped(*(written := closure_convert(fn, t, y)))
        grouped = None if traced[0] is written[0] else functools.partial(traced[0], traced[1])
        # The passes inline JAX's functions, which then cannot be known.
        may_jump = any_jumps(traced[0].jaxpr.eqns) or bool(find_suspects(traced[0].jaxpr, traced[1]))
        for rewritten in _PASSES:
            traced = rewritten(*traced)
        jaxpr = traced[0].jaxpr

        def vector_field(constants: Leaves, t: Scalar, y: Packed) -> Packed:
            slope = interpret(jaxpr, [*constants, t, *map(materialise, y)], _materialise_products)
            return vary(list(map(materialise, slope)), varying_axes(t))

        return cls(jaxpr, traced[1], jax.jit(vector_field), may_jump, grouped)

    @functools.cached_property
    def operations(self) -> list[str]:
        return [equation.primitive.name for equation in walk(self.jaxpr.eqns)]

    @functools.cached_property
    def cost(self) -> float:
        """A rough time for one evaluation, in nanoseconds."""
        return cost_of(self.jaxpr)


def _materialise_products(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
    """Store each matrix-vector product, and with it its cotangent.

    XLA would recompute that cotangent for every element of the matrix's gradient.
    """
    outputs = apply_equation(equation, operands)
    if equation.primitive.name == "dot_general" and sorted(map(np.ndim, operands)) == [1, 2]:
        return list(map(materialise, outputs))
    return outputs
