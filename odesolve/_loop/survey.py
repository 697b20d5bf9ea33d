"""Whether a loop suits the native back end, and in which form. The sizes come from `benchmarks/backends.py`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from .._core.jaxprs import walk
from .._core.trees import nbytes
from .._native.call import native_target
from .._native.graph import Unsupported, all_nodes
from .._native.kernel import checked_graph
from .._native.translate import computes
from .batch import Batch, Level, Out, steps_apart
from .op import Op
from .program import Program

# XLA divides larger operations among threads, and hands larger products to a library.
_LARGEST_OPERATION, _LARGEST_PRODUCT = 2**14, 2**13
# Lanes hold every element in a register of its own, so a longer step takes too long to compile.
_MOST_IN_LANES, _FEWEST_LANES = 20_000, 4
# A meter counts the members that are done. It follows a smaller batch in time, which takes lockstep.
_FEWEST_COUNTED = 16
_MOST_SUMMED_BYTES = 2**26


class Sizes(NamedTuple):
    operations: np.ndarray  # The elements that each computes.
    product: int  # The multiplications in the largest.
    has_doubles: bool


def _multiplications(equation: JaxprEqn) -> int:
    name, params = equation.primitive.name, equation.params
    avals: list[Any] = [x.aval for x in (*equation.invars, *equation.outvars)]
    if name == "dot_general":
        return avals[2].size * math.prod(avals[0].shape[i] for i in params["dimension_numbers"][0][0])
    if name == "conv_general_dilated":
        return avals[2].size * math.prod(avals[1].shape[i] for i in params["dimension_numbers"].rhs_spec[1:])
    return avals[0].size * avals[0].shape[-1] // 8 if name in ("cholesky", "lu") else 0


def sizes_of(program: Program) -> Sizes:
    if Sizes not in program.memo:
        equations = [x for jaxpr in program.jaxprs for x in walk(jaxpr.eqns) if computes(x)]
        avals: list[list[Any]] = [[x.aval for x in (*e.invars, *e.outvars)] for e in equations]
        program.memo[Sizes] = Sizes(
            np.array([1, *(max(x.size for x in group) for group in avals)]),
            max(map(_multiplications, equations), default=0),
            any(group[-1].dtype in (np.float64, np.complex128) for group in avals),
        )
    return program.memo[Sizes]


def is_wanted(program: Program, members: int = 1) -> bool:
    """For so many members in lockstep."""
    if program.backend != "auto":
        return program.backend == "native"
    sizes = sizes_of(program)
    return members * sizes.operations.max() <= _LARGEST_OPERATION and members * sizes.product <= _LARGEST_PRODUCT


def _suits_workers(program: Program) -> bool:
    if _suits_workers not in program.memo:
        try:
            graphs = [checked_graph(jaxpr, native_target().vector_bytes)[0] for jaxpr in program.jaxprs]
            program.memo[_suits_workers] = all(x.name != "odesolve_host" for graph in graphs for x in all_nodes(graph))
        except Unsupported:
            program.memo[_suits_workers] = False
    return program.memo[_suits_workers]


def members_apart(program: Program, levels: Sequence[Level]) -> int:
    return math.prod(level.size for level in levels if steps_apart(program, level))


def runs_apart(program: Program, levels: Sequence[Level]) -> bool:
    """Whether workers take the members, each with its own tape.

    It stays true under a further `vmap`, so a sweep can tell whether its run may have left no tape.
    """
    fewest = 2 if program.meter is None else _FEWEST_COUNTED
    return members_apart(program, levels) >= fewest and is_wanted(program) and _suits_workers(program)


def fits_workers(op: Op, levels: tuple[Level, ...]) -> bool:
    """They give each member's own gradient of what all share, where XLA sums it as it goes."""
    summed = [x for i, x in enumerate(op.out_avals) if any(level.outputs[i] is Out.SUMMED for level in levels)]
    members = Batch(levels).size
    return members > 0 and (op.program.backend == "native" or members * nbytes(summed) <= _MOST_SUMMED_BYTES)


def lanes_for(program: Program, members: int, directions: int) -> int:
    """Two registers' worth, so that one chain of operations hides the other's latency. Larger arrays need none."""
    sizes = sizes_of(program)
    width, operations = native_target().vector_bytes // (8 if sizes.has_doubles else 4), sizes.operations * directions
    gain = np.ceil(operations / width).sum() / (operations.sum() / width)
    if members < _FEWEST_LANES or gain < 1.35 or operations.sum() > _MOST_IN_LANES:
        return 1
    return min(2 * width, 1 << (members - 1).bit_length())
