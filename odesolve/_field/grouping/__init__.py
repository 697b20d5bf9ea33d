"""Code that repeats a few formulas, one element at a time, as array code: gathers, and each formula once.

Every stage and derivative multiplies the operations of a field, so their count decides the time to compile.
`reading.py` follows each element through a jaxpr, `formulas.py` finds the formulas and orders them in batches, and
`writing.py` computes those.
"""

import jax

from ..._core.avals import in_shard_map, mesh_of
from ..._core.garbage import without_collections
from ..._core.types import Leaves, PyTree
from ..._tracing.closure import Converted, closure_convert
from ..._tracing.jaxprs import walk
from .formulas import best_schedule
from .reading import read
from .writing import written

# A shorter function compiles quickly as it is, and runs faster in registers than through gathers.
_FEWEST_EQUATIONS = 400


@without_collections()
def with_repeats_grouped(function: Converted, constants: Leaves) -> tuple[Converted, Leaves]:
    """Its last two arguments are the time and the state."""
    count = sum(1 for _ in walk(function.jaxpr.eqns))
    is_sharded = in_shard_map() or mesh_of((function.in_avals, constants)) is not None
    if count < _FEWEST_EQUATIONS or function.jaxpr.effects or is_sharded:
        return function, constants
    graph = read(function.jaxpr, len(jax.tree.leaves(function.in_avals[-2:])), count)
    if (batches := best_schedule(graph)) is None:
        return function, constants

    def grouped(*args: PyTree) -> PyTree:
        outputs = written(graph, batches, [*constants, *jax.tree.leaves(args)])
        return jax.tree.unflatten(jax.tree.structure(function.out_avals), outputs)

    return closure_convert(grouped, *function.in_avals, hoist=False)
