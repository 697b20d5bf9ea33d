"""From terms with a `DelayTerm` to ordinary ones that read the past."""

from jax import Array

from .._core.memory import require_memory
from .._core.types import PyTree
from .._solvers.base import AbstractImplicitSolver, AbstractSolver
from .._solvers.explicit_methods import Dopri8
from .._solvers.stiff.diagonal_methods import KenCarp5, Kvaerno5
from .._solvers.stiff.methods import Radau5
from .._terms.delay import delay_terms, with_past
from .._terms.flat import Flat
from .delays import Delays
from .lookup import Lookup

# Without `max_steps`, the past has room for so many numbers, in at most and at least so many steps.
_NUMBERS, _MOST_STEPS, _FEWEST_STEPS = 2**24, 2**20, 4096
# The past and its tangent, and the same for the tape, with a cotangent.
_COPIES = 4
# Those whose interpolants have an order that is at least two below their own.
_COARSE = Dopri8, Kvaerno5, KenCarp5, Radau5


def bind_delays(
    terms: PyTree, solver: AbstractSolver, t0: Array, y0: PyTree, args: PyTree, max_steps: int | None
) -> tuple[PyTree, Delays | None, int | None]:
    """Also the most steps. The past has room for those, and for the empty ones between things that happen at once."""
    if not (found := delay_terms(terms)):
        return terms, None, max_steps
    order, flat = solver.order(with_past(terms)) or 1, Flat.of(y0)
    numbers = (order + 1) * max(flat.size, 1)
    if max_steps is None:
        max_steps = max(min(_NUMBERS // numbers, _MOST_STEPS), _FEWEST_STEPS)
    capacity = max_steps + max_steps // 4 + 64
    what = f"The past of a delay equation with `max_steps={max_steps}`"
    require_memory(_COPIES * capacity * numbers * flat.dtype.itemsize, what, "Lower `max_steps`.")
    overshoots = isinstance(getattr(solver, "stiff", solver), AbstractImplicitSolver)
    lookup = Lookup(found[0], args, t0, y0, order, capacity, overshoots)
    return with_past(terms, lookup), Delays(lookup, order, max_steps, isinstance(solver, _COARSE)), max_steps
