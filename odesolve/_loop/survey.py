"""Whether a loop suits the native back end, and in which form. The sizes come from `benchmarks/backends.py`."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from .._core.trees import nbytes, pick, planned
from .._core.types import Mask
from .._native.call import native_target
from .._native.graph import Unsupported, all_nodes
from .._native.kernel import checked_graph
from .._native.translate import SUBROUTINE, computes
from .._tracing.jaxprs import walk
from .batch import Batch, Level, Out, steps_apart
from .op import Op
from .program import Program

# XLA divides larger operations among threads, and so gains the more cores there are.
_LARGEST_OPERATION = 2**19 if (os.cpu_count() or 1) <= 4 else 2**16
# That matters less where products, which a kernel divides too, prevail. But XLA is better at the very largest of those.
_LARGEST_BESIDE_PRODUCTS, _LARGE_PRODUCT, _LARGEST_BESIDE_THAT = 2**18, 2**24, 2**15
# A matrix of this size outgrows the cache. If it multiplies single vectors, XLA is quicker at its gradient.
_LARGE_MATRIX = 2**18
# So many multiplications in one product make a step dear, as a network's is.
_DENSE_PRODUCT = 512
# Lanes hold every element in a register of its own, so a longer step takes too long to compile.
_MOST_IN_LANES, _FEWEST_LANES = 20_000, 4
# A meter counts the members that are done. It follows a smaller batch in time, which takes lockstep.
_FEWEST_COUNTED = 16
# Workers keep each member's gradient of what all share. Beyond this size XLA, which sums as it goes, is taken.
_MOST_SUMMED_BYTES = 2**25
# The lanes of a dense step fill a cache line.
_DENSE_LANE_BYTES = 64
# XLA hands larger factorisations to LAPACK.
_LARGEST_FACTORISED = 40


class Sizes(NamedTuple):
    operations: np.ndarray  # The elements that each computes.
    product: int  # The multiplications in the largest.
    matrix: int  # The same among the products with one vector.
    factorised: int  # The rows of the largest matrix that it factorises.
    has_doubles: bool
    holds_kernels: bool  # Whether a part of it is native in any case, as a sparse LU is.


def multiplications(equation: JaxprEqn) -> int:
    name, params = equation.primitive.name, equation.params
    avals: list[Any] = [x.aval for x in (*equation.invars, *equation.outvars)]
    if name == "dot_general":
        return avals[2].size * math.prod(avals[0].shape[i] for i in params["dimension_numbers"][0][0])
    if name == "conv_general_dilated":
        return avals[2].size * math.prod(avals[1].shape[i] for i in params["dimension_numbers"].rhs_spec[1:])
    return 0


def sizes_of(program: Program) -> Sizes:
    if Sizes not in program.memo:
        equations = [x for jaxpr in program.jaxprs for x in walk(jaxpr.eqns) if computes(x)]
        avals: list[list[Any]] = [[x.aval for x in (*e.invars, *e.outvars)] for e in equations]
        program.memo[Sizes] = Sizes(
            np.array(
                [
                    1,
                    *(
                        max(x.size for x in group[-1 if multiplications(e) else 0 :])
                        for e, group in zip(equations, avals, strict=True)
                    ),
                ]
            ),
            max(map(multiplications, equations), default=0),
            max((n for x in equations if (n := multiplications(x)) in [y.aval.size for y in x.invars]), default=0),  # type: ignore[attr-defined]
            max((x.invars[0].aval.shape[-1] for x in equations if x.primitive.name in ("cholesky", "lu")), default=0),  # type: ignore[attr-defined]
            any(group[-1].dtype in (np.float64, np.complex128) for group in avals),
            any(x.primitive.name == SUBROUTINE for x in equations),
        )
    return program.memo[Sizes]


def _most_elements(sizes: Sizes) -> int:
    if sizes.product >= _LARGE_PRODUCT:
        return _LARGEST_BESIDE_THAT
    return max(_LARGEST_OPERATION, _LARGEST_BESIDE_PRODUCTS * (sizes.product >= 16 * int(sizes.operations.max())))


def is_wanted(program: Program, members: int = 1) -> bool:
    """For so many members in lockstep."""
    if program.backend != "auto":
        return program.backend == "native"
    sizes = sizes_of(program)
    if members * sizes.factorised**3 > _LARGEST_FACTORISED**3:
        return False
    is_streamed = program.is_revised and sizes.matrix >= _LARGE_MATRIX
    return sizes.holds_kernels or (members * int(sizes.operations.max()) <= _most_elements(sizes) and not is_streamed)


def has_dense_product(jaxprs: Sequence[Jaxpr]) -> bool:
    return any(multiplications(x) >= _DENSE_PRODUCT for jaxpr in jaxprs for x in walk(jaxpr.eqns))


def is_dense(program: Program) -> bool:
    return sizes_of(program).product >= _DENSE_PRODUCT


def _suits_workers(program: Program) -> bool:
    if _suits_workers not in program.memo:
        try:
            graphs = [checked_graph(jaxpr, native_target().vector_bytes // 8)[0] for jaxpr in program.jaxprs]
            program.memo[_suits_workers] = all(x.name != "odesolve_host" for graph in graphs for x in all_nodes(graph))
        except Unsupported:
            program.memo[_suits_workers] = False
    return program.memo[_suits_workers]


def members_apart(program: Program, levels: Sequence[Level]) -> int:
    return math.prod(planned(level.size) for level in levels if steps_apart(program, level))


def runs_apart(program: Program, levels: Sequence[Level]) -> bool:
    """Whether workers take the members, each with its own tape.

    It stays true under a further `vmap`, so a sweep can tell whether its run may have left no tape.
    """
    fewest = 2 if program.meter is None else _FEWEST_COUNTED
    return members_apart(program, levels) >= fewest and is_wanted(program) and _suits_workers(program)


def require_room_for_sums(op: Op, levels: tuple[Level, ...], pooled: Mask, lanes: int) -> None:
    """Workers give each member's or group's own gradient of what all share, where XLA sums it as it goes."""
    summed = [any(level.outputs[i] is Out.SUMMED for level in levels) for i in range(len(pooled))]
    sizes = [nbytes(x) / (lanes if flag else 1) for x, flag in zip(op.out_avals, pooled, strict=True)]
    if op.program.backend != "native" and Batch(levels).size * sum(pick(sizes, summed)) > _MOST_SUMMED_BYTES:
        raise Unsupported("the gradients of its members would take too much memory")


def _shares_matrices(program: Program, levels: Sequence[Level]) -> bool:
    """Lanes would have to gather a member's own matrix at each use."""
    params = jax.tree.leaves(program.avals.inputs.params)
    own = [x for level in levels if steps_apart(program, level) for x in pick(params, level.mapped[: len(params)])]
    return all(4 * x.size < sizes_of(program).product or x.shape in program.table_shapes for x in own)


def lanes_for(program: Program, levels: Sequence[Level]) -> int:
    """Two registers' worth, so that one chain of operations hides the other's latency. Larger arrays need none."""
    sizes, members = sizes_of(program), members_apart(program, levels)
    itemsize, operations = 8 if sizes.has_doubles else 4, sizes.operations * (Batch(tuple(levels)).size // members)
    width = native_target().vector_bytes // itemsize
    if is_dense(program):
        lanes = _DENSE_LANE_BYTES // itemsize
        pays = _shares_matrices(program, levels) and lanes * operations.max() <= _LARGEST_BESIDE_PRODUCTS
    else:
        lanes, gain = 2 * width, np.ceil(operations / width).sum() / (operations.sum() / width)
        pays = gain >= 1.35 and operations.sum() <= _MOST_IN_LANES
    return (
        min(lanes, 1 << (members - 1).bit_length())
        if pays and not sizes.holds_kernels and members >= _FEWEST_LANES
        else 1
    )
