"""The functions of a SciPy problem in a form that a solve can call, and the terms and events that they make."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jax import Array

from .._control.pid import PIDController
from .._core.checks import require_function, show
from .._core.closure import closure_convert
from .._core.direction import directed
from .._core.errors import InputError
from .._core.jit import split_arrays
from .._core.overrides import replace_fields
from .._core.trees import cast, is_traced, real_dtype
from .._core.types import PyTree
from .._events.event import Event
from .._solvers.base import AbstractSolver
from .._solvers.stiff.methods import BDF, Rodas5P
from .._solvers.stiff.switch import AutoSwitch
from .._solvers.tableau import MultiButcherTableau
from .._terms.base import MultiTerm, ODETerm
from .arguments import CALLER, Arguments
from .host import Guest, call_on_host
from .probe import Probe, UntraceableError
from .tracing import Caller, Tracer

Bound = Callable[..., Array]  # Of `(t, y)`.
_ROOT_FINDER: optx.AbstractRootFinder = optx.Newton(0.0, 0.0)  # Any asks for the root, which bisection then finds.


def _fitted(name: str, value: Any, shape: tuple[int, ...], y: Any) -> Any:
    """What a function returned as one array: NumPy's on the host, and otherwise JAX's."""
    xp: Any = jnp if is_traced(y) else np
    value = value.toarray() if hasattr(value, "toarray") else value
    if value is None or isinstance(value, str | dict):
        raise InputError(f"`{name}` must return numbers, but it returned {show(value)}. Is a `return` missing?")
    value, dtype = xp.asarray(value), y.dtype if shape else real_dtype(y.dtype)
    if value.shape != shape and not (value.size == 1 and (len(shape) < 2 or shape == (1, 1))):
        raise InputError(f"`{name}` must return shape {shape}, but it returned shape {value.shape}.")
    if xp.iscomplexobj(value) and dtype.kind != "c":
        cure = " Make `y0` complex, as in `y0 + 0j`." if shape else ""
        raise InputError(f"`{name}` must return real values, but it returned complex ones.{cure}")
    return (value if value.shape == shape else xp.broadcast_to(value.reshape(()), shape)).astype(dtype)


def _call_field(fn: Callable[..., Any], t: Any, y: Any, args: tuple[Any, ...]) -> Any:
    return _fitted("fun", fn(t, y, *args), y.shape, y)


def _call_vectorized(fn: Callable[..., Any], t: Any, y: Any, args: tuple[Any, ...]) -> Any:
    value = (jnp if is_traced(y) else np).asarray(fn(t, y[:, None], *args))
    return _fitted("fun", value.ravel(), y.shape, y)


def _call_jacobian(fn: Callable[..., Any], t: Any, y: Any, args: tuple[Any, ...]) -> Any:
    return _fitted("jac", fn(t, y, *args) if callable(fn) else fn, y.shape * 2, y)


def call_event(fn: Callable[..., Any], t: Any, y: Any, args: tuple[Any, ...]) -> Any:
    return _fitted("events", fn(t, y, *args), (), y)


class Stop(NamedTuple):
    """The attributes of an event function."""

    after: int  # How many occurrences end the solve; 0 if none do.
    direction: int


def _stop(event: Any) -> Stop:
    terminal, direction = getattr(event, "terminal", None) or 0, getattr(event, "direction", 0)
    if not (isinstance(terminal, int | float | np.number | np.bool_) and terminal >= 0 and float(terminal) % 1 == 0):
        raise InputError(f"An event's `terminal` must be a boolean or a positive integer, but got {show(terminal)}.")
    return Stop(int(terminal), int(np.sign(direction)))


class Functions(NamedTuple):
    """A pytree, if the call is eager."""

    field: Bound
    jacobian: Bound | None
    events: tuple[Bound, ...]
    stops: tuple[Stop, ...]
    is_on_host: bool  # Whether the field is.


class Binder:
    """Traces each function if it can, and otherwise calls it on the host. It must outlive the solve."""

    def __init__(self, given: Arguments, args: tuple[Any, ...], is_eager: bool) -> None:
        self.given, self.args, self.is_eager = given, args, is_eager
        self.errors: list[BaseException] = []
        self.reasons: dict[str, Exception] = {}
        self._guests: list[Guest] = []

    def _bound(self, name: str, caller: Caller, fn: Any, shape: tuple[int, ...]) -> Any:
        t0, y0, args = self.given.t0, self.given.y0, self.args
        try:
            if self.is_eager:
                return Tracer(caller, fn, args, Probe(t0, self.given.t1, y0)).function()
            converted, constants = closure_convert(lambda t, y: caller(fn, t, y, args), t0, y0)
            return lambda t, y: converted(constants, cast(t, t0.dtype), cast(y, y0.dtype))
        except Exception as error:
            if isinstance(error, InputError) and not self.is_eager:
                raise
            self.reasons[name] = error
        dtype = y0.dtype if shape else real_dtype(y0.dtype)
        if not self.is_eager:
            operands, rest = split_arrays(args, is_traced)
            return lambda t, y: call_on_host(
                lambda t, y, *x: caller(fn, t, y, rest.fill(list(x))), shape, dtype, t, y, *operands
            )
        caller(fn, float(t0), y0.copy(), args)  # A plain mistake in the function raises here, with its own traceback.
        self._guests.append(Guest(lambda t, y: caller(fn, t, y, args), self.errors))
        return self._guests[-1].function(shape, dtype)

    def functions(self, fun: Any, vectorized: bool, jac: Any, events: Sequence[Any]) -> Functions:
        """A traced field has an exact Jacobian of its own, so `jac` is then only checked."""
        shape = self.given.y0.shape
        for name, fn in (("fun", fun), *(("events", event) for event in events)):
            if not callable(fn):
                require_function(name, fn, "t", "y")
        field = self._bound("fun", _call_vectorized if vectorized else _call_field, fun, shape)
        is_on_host, jacobian = "fun" in self.reasons, None
        if jac is not None and not callable(jac) and np.shape(jac) != shape * 2:
            raise InputError(f"`jac` must be a function or have shape {shape * 2}, but it has {np.shape(jac)}.")
        if jac is not None and is_on_host:
            jacobian = self._bound("jac", _call_jacobian, jac, shape * 2)
        bound = tuple(self._bound(f"events[{i}]", call_event, event, ()) for i, event in enumerate(events))
        if self.reasons:
            warnings.warn(self._advice(), stacklevel=CALLER)
        return Functions(field, jacobian, bound, tuple(map(_stop, events)), is_on_host)

    def _advice(self) -> str:
        error = next(iter(self.reasons.values()))
        cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')[:120]}"
        return (
            f"JAX cannot trace {' or '.join(f'`{name}`' for name in self.reasons)}, so the solve calls back into "
            "Python, which is slower than SciPy. To make it fast, write `jax.numpy` for `numpy` and `math`, and "
            "`jnp.where` for `if`, and return new values rather than change any in place. "
            f"({error if isinstance(error, UntraceableError) else cause})"
        )


def _unchanged(t: Array, y: Array, args: None) -> Array:
    return y


def setting(functions: Functions, given: Arguments, sign: Any, max_events: int | None) -> dict[str, PyTree]:
    """Arguments of `diffeqsolve`, for a solve in the time `sign * t`."""

    def in_solver_time(fn: Bound, is_rate: bool) -> Callable[..., Array]:
        return lambda t, y, _: directed(sign if is_rate else 1, fn(directed(sign, t), y))

    jacobian = None if functions.jacobian is None else in_solver_time(functions.jacobian, True)
    terms: Any = ODETerm(in_solver_time(functions.field, True), jacobian=jacobian, jacobian_sparsity=given.sparsity)
    solver: AbstractSolver = given.solver
    if isinstance(getattr(solver, "tableau", None), MultiButcherTableau):
        terms = MultiTerm(ODETerm(lambda t, y, _: 0), terms)
    if functions.is_on_host and type(solver) is AutoSwitch and type(solver.stiff) is Rodas5P:
        solver = replace_fields(solver, stiff=BDF())  # It takes the fewest calls, and can do with an old Jacobian.
    event = None
    if functions.events:
        event = Event(
            [in_solver_time(fn, False) for fn in functions.events],
            _ROOT_FINDER,
            [None if stop.direction == 0 else stop.direction > 0 for stop in functions.stops],
            effect=[None if stop.after == 1 else _unchanged for stop in functions.stops],
            max_events=max_events,
        )
    controller = PIDController(given.rtol, given.atol, dtmin=given.min_step, dtmax=given.max_step, force_dtmin=False)  # type: ignore[call-arg]
    return {"terms": terms, "solver": solver, "stepsize_controller": controller, "event": event}
