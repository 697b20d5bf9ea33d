"""What `solve_ivp` and `odeint` do with their checked arguments, outside a transform or under one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .arguments import Arguments, Method, attainable_rtol
from .binding import Binder
from .eager import RetryError, solve_eagerly
from .functions import Functions
from .late import is_eager, with_jax
from .result import EVENT_OCCURRED, SUCCESSFUL, OdeResult, Outcome, ode_result

_OKAY = SUCCESSFUL, EVENT_OCCURRED


def _explicit_first(solve: Callable[[Arguments], Outcome], given: Arguments) -> Outcome:
    """The stiff half of the default method is compiled only if the explicit half, alone, does not get through.

    The whole method then starts again. It takes the same steps as far as they went, so only the time depends on this.
    """
    first = solve(given._replace(solver=Method.UNTIL_STIFF))
    return first if int(first.code) in _OKAY else solve(given)._replace(t_stiff=first.t_reached)


def _zeros_and_ones(numbers: np.ndarray) -> bytes:
    """Those among the numbers of a mass matrix, which are compiled in so that its pattern shows. The rest are -1."""
    return np.where((numbers == 0) | (numbers == 1), numbers, -1).astype(np.int8).tobytes()


def _once(binder: Binder, functions: Functions, given: Arguments, is_dense: bool) -> Outcome:
    """A function that is called back may remember the calls before, and so is never started again."""

    def solve(given: Arguments) -> Outcome:
        if binder.is_eager:
            return solve_eagerly(binder, functions, given, is_dense)
        return with_jax.solve_transformed(given, functions, is_dense)

    if functions.mass is not None:
        given = given._replace(mass_matrix=_zeros_and_ones(functions.mass.numbers))
    may_restart = given.solver is Method.LSODA and not (binder.reasons or given.progress)
    if may_restart and (binder.is_eager or with_jax.has_values(given, functions)):
        return _explicit_first(solve, given)
    return solve(given)


def _outcomes(binder: Binder, functions: Functions, is_dense: bool) -> tuple[Outcome, Outcome]:
    """The solve's, and that of a second one if the error is to be estimated."""
    try:
        first = _once(binder, functions, binder.given, is_dense)
        has_second = binder.given.estimates_error and len(first.t)
        return first, _once(binder, functions, with_jax.finer(binder.given, first), False) if has_second else first
    except RetryError:
        pass
    return _outcomes(binder, binder.functions(), is_dense)


def solved(
    given: Arguments, field: Any, jacobian: Any, events: Any, args: tuple[Any, ...], is_dense: bool
) -> tuple[OdeResult, Outcome]:
    """The `field` and the `jacobian` are each a name, a caller and a function."""
    if eager := is_eager():
        given = given._replace(rtol=attainable_rtol(given.rtol), keeps_steps=given.keeps_steps or given.t_eval is None)
    else:
        with_jax.check_rtol(given.rtol, given.y0.dtype)
    binder = Binder(given, args, eager, field, jacobian, events)
    functions = binder.functions()
    binder.advise()
    first, second = _outcomes(binder, functions, is_dense)
    binder.advise()  # Of what only the solve showed. Calling the function back might have raised the user's own error.
    error = (with_jax.estimated(given, first, second), second.code) if given.estimates_error else None
    return ode_result(first, binder.has_events, error), first
