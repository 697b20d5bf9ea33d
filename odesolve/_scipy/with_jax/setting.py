"""The terms, solver, controller and event that the arguments of `solve_ivp` stand for."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jax import Array

from ..._control.pid import PIDController
from ..._core.direction import directed
from ..._core.overrides import replace_fields
from ..._core.types import PyTree
from ..._events.event import Event
from ..._numpy.form import Function
from ..._solvers.stiff.methods import BDF, BySize, Rodas5P
from ..._solvers.stiff.payoff import LARGEST_SMALL
from ..._solvers.stiff.switch import AutoSwitch
from ..._solvers.tableau import MultiButcherTableau
from ..._terms.base import MultiTerm, ODETerm
from ..arguments import Arguments
from ..functions import Functions
from .methods import solver_of

_ROOT_FINDER: optx.AbstractRootFinder = optx.Newton(0.0, 0.0)  # Any asks for the root, which bisection then finds.


class _Unending(Event):
    """Beyond `max_events` the solve goes on, and a function that starts at zero may fire there."""

    _is_scipys: ClassVar[bool] = True

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)


def _unchanged(t: Array, y: Array, args: None) -> Array:
    return y


def _with_pattern(mass: Function, given: Arguments) -> Function:
    marks = np.frombuffer(given.mass_matrix, np.int8)
    return mass._replace(numbers=jnp.where(marks >= 0, marks.astype(jnp.result_type(mass.numbers)), mass.numbers))


def setting(functions: Functions, given: Arguments, sign: Any, max_events: int | None) -> dict[str, PyTree]:
    """Arguments of `diffeqsolve`, for a solve in the time `sign * t`. `given.jump_ts` are in that time."""

    def in_solver_time(function: Function, is_rate: bool) -> Callable[..., Array]:
        fn = function.bound()
        return lambda t, y, _: directed(sign if is_rate else 1, fn(directed(sign, t), y))

    terms: Any = ODETerm(
        in_solver_time(functions.field, True),
        mass_matrix=given.mass_matrix
        if functions.mass is None
        else in_solver_time(_with_pattern(functions.mass, given), False),
        jacobian=None if functions.jacobian is None else in_solver_time(functions.jacobian, True),
    )
    terms = replace_fields(terms, jacobian_sparsity=given.sparsity)
    solver = solver_of(given.solver)
    if isinstance(getattr(solver, "tableau", None), MultiButcherTableau):
        terms = MultiTerm(ODETerm(lambda t, y, _: 0), terms)
    rosenbrocks = (Rodas5P, BySize) if given.rtol.size <= LARGEST_SMALL else (Rodas5P,)
    if functions.is_on_host and type(solver) is AutoSwitch and type(solver.stiff) in rosenbrocks:
        solver = replace_fields(solver, stiff=BDF())  # It takes the fewest calls, and can do with an old Jacobian.
    event = None
    if functions.events:
        event = _Unending(
            [in_solver_time(fn, False) for fn in functions.events],
            _ROOT_FINDER,
            [None if stop.direction == 0 else stop.direction > 0 for stop in functions.stops],
            effect=[None if stop.after == 1 else _unchanged for stop in functions.stops],
            max_events=max_events,
        )
    steps = {"dtmin": given.min_step, "dtmax": given.max_step, "force_dtmin": False, "jump_ts": given.jump_ts}
    controller = PIDController(given.rtol, given.atol, **steps)
    return {"terms": terms, "solver": solver, "stepsize_controller": controller, "event": event}
