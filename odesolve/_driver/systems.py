"""The `System` of a solve, whether or not its method has one."""

from .._linalg.choice import LARGEST_ALWAYS_DENSE, LinearAlgebra
from .._solvers.method import Accuracy
from .._solvers.stiff.base import flat_tolerances
from .._system.system import System
from .._terms.dynamics import Dynamics, StiffDynamics
from .._terms.flat import Flat
from .._terms.linearise import build_system


def system_of(dynamics: Dynamics, accuracy: Accuracy, algebra: LinearAlgebra | None = None) -> tuple[Flat, System]:
    """If an explicit method can solve it, GMRES needs no preconditioner."""
    if isinstance(dynamics, StiffDynamics) and algebra is None:
        return dynamics.flat, dynamics.system
    flat = Flat(dynamics.equation.layout, dynamics.equation.y0)
    plain = LinearAlgebra(preconditioner=None if flat.size <= LARGEST_ALWAYS_DENSE else lambda *given: given[-1])
    return flat, build_system(dynamics.equation, flat, flat_tolerances(flat, accuracy), algebra or plain)
