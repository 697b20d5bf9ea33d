"""The solver that a `method` stands for."""

from typing import Any

from ..._core.checks import require_instance
from ..._core.errors import InputError
from ..._solvers import explicit_methods
from ..._solvers.base import AbstractAdaptiveSolver, AbstractSolver
from ..._solvers.half import HalfSolver
from ..._solvers.stiff import diagonal_methods, methods
from ..._solvers.stiff.switch import AutoSwitch, UntilStiff
from ..arguments import SCIPY_METHODS, Method

_NAMED: dict[Method, AbstractSolver] = {
    Method.RK45: explicit_methods.Dopri5(),
    Method.RK23: explicit_methods.Bosh3(),
    Method.DOP853: explicit_methods.DOP853(),
    Method.Radau: methods.Radau5(),
    Method.BDF: methods.BDF(),
    Method.LSODA: AutoSwitch(),
    Method.UNTIL_STIFF: UntilStiff(),
    Method.WITH_MASS: methods.BySize(),
}
_OURS = {
    name: kind
    for module in (explicit_methods, diagonal_methods, methods)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, AbstractSolver) and kind.__module__ in (module.__name__, "odesolve")
    if not name.startswith(("_", "Abstract", "BySize"))
} | {"AutoSwitch": AutoSwitch}


def as_solver(method: Any) -> AbstractSolver:
    """Of a `method` that is not one of SciPy's."""
    name = method.__name__ if isinstance(method, type) else method
    if isinstance(method, str) and method not in _OURS:
        raise InputError(
            f"`method` must be one of {list(SCIPY_METHODS)}, or a solver such as `Tsit5()`, but got {method!r}."
        )
    solver = _OURS[name]() if isinstance(name, str) and name in _OURS else method
    require_instance("method", solver, AbstractSolver, "Tsit5()")
    has_estimate = getattr(getattr(solver, "tableau", None), "b_error", True) is not None
    return solver if isinstance(solver, AbstractAdaptiveSolver) and has_estimate else HalfSolver(solver)


def solver_of(method: Method | AbstractSolver) -> AbstractSolver:
    return _NAMED[method] if isinstance(method, Method) else method
