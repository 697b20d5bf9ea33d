"""The functions of a SciPy problem in a form that a solve can call: recorded, traced by JAX, or called back."""

import functools
from typing import Any, NamedTuple

import numpy as np

from .._core.checks import require_function, show
from .._core.errors import InputError, warn
from .._core.trees import real_dtype
from .._linalg.choice import LARGEST_ALWAYS_DENSE
from .._linalg.pattern import Pattern, sparse
from . import callers
from .arguments import Arguments
from .host import HostFunction, on_host_with_tracers
from .recording import (
    Caller,
    Function,
    Recorded,
    SideEffectError,
    TooManyPathsError,
    UntraceableError,
    place_of,
    record,
)
from .tracing import traced_by_jax

_WRITES_STATE = (
    "it writes to its `y`. That changes what it returns, but never the solution's state, which some of SciPy's methods "
    "let it do. Work on `y.copy()`. To change the state, stop at an event and solve on, or use `nonnegative=True`."
)


class Stop(NamedTuple):
    """The attributes of an event function."""

    after: int  # How many occurrences end the solve; 0 if none do.
    direction: int


def _stop(event: Any) -> Stop:
    terminal, direction = getattr(event, "terminal", None) or 0, getattr(event, "direction", 0)
    if not (isinstance(terminal, int | float | np.number | np.bool_) and terminal >= 0 and float(terminal) % 1 == 0):
        raise InputError(f"An event's `terminal` must be a boolean or a positive integer, but got {show(terminal)}.")
    return Stop(int(terminal), int(np.sign(direction)))


class Source(NamedTuple):
    """A function as the user gave it."""

    name: str
    caller: Caller
    fn: Any
    shape: tuple[int, ...]


class Functions(NamedTuple):
    """A pytree."""

    field: Function
    jacobian: Function | None
    events: tuple[Function, ...]
    stops: tuple[Stop, ...]

    @property
    def is_on_host(self) -> bool:
        return self.field.program.is_on_host


class Binder:
    """Compiles each function if it can, and otherwise calls it on the host. It must outlive the solve.

    Attributes:
        compiled: Those that are not called back.
        reasons: Why each of the others is, by its name.
    """

    def __init__(
        self, given: Arguments, args: tuple[Any, ...], is_eager: bool, field: Any, jacobian: Any, events: Any
    ) -> None:
        """The `field` and the `jacobian` are each a name, a caller and a function."""
        self.given, self.args, self.is_eager = given, args, is_eager
        self.field = field = Source._make((*field, given.y0.shape))
        self.jacobian = jacobian = Source._make((*jacobian, given.y0.shape * 2))
        self.events = [Source(f"events[{i}]", callers.event, fn, ()) for i, fn in enumerate(events or ())]
        self.has_events = events is not None
        self.compiled: dict[str, tuple[Source, Recorded]] = {}
        self.reasons: dict[str, str] = {}
        self.errors: list[BaseException] = []
        self._host_functions: list[HostFunction] = []
        self._told = 0
        for source in (field, *self.events):
            if not callable(source.fn):
                require_function(source.name.partition("[")[0], source.fn, "t", "y")
        if not (jacobian.fn is None or callable(jacobian.fn) or np.shape(jacobian.fn) == jacobian.shape):
            raise InputError(
                f"`jac` must be a function or have shape {jacobian.shape}, but it has {np.shape(jacobian.fn)}."
            )

    def call(self, source: Source, t: Any, y: np.ndarray) -> Any:
        """The function itself, on a state of its own."""
        return source.caller(source.fn, t, y.copy(), self.args)

    def _recorded(self, source: Source) -> Recorded:
        try:
            return record(source.caller, source.fn, self.args, self.given.y0)
        except SideEffectError:
            if not self.is_eager:
                raise
        # What only a first call does, such as filling a cache, is harmless.
        self.call(source, self.given.t0, self.given.y0)
        return record(source.caller, source.fn, self.args, self.given.y0)

    def _compiled(self, source: Source) -> Recorded:
        """JAX can trace what uses its own control flow or transforms."""
        try:
            return self._recorded(source)
        except UntraceableError as error:
            if isinstance(error.__cause__, InputError | IndexError) and not self.is_eager:
                raise error.__cause__ from None
            is_hopeless = isinstance(error, TooManyPathsError) or (self.is_eager and isinstance(error, SideEffectError))
            found = (
                None if is_hopeless else traced_by_jax(source.caller, source.fn, self.args, self.given, self.is_eager)
            )
            if found is None:
                raise
            return Recorded(found, False, True, True)

    def _try_to_compile(self, source: Source) -> None:
        if source.name not in self.reasons and source.name not in self.compiled:
            try:
                recorded = self._compiled(source)
            except UntraceableError as error:
                self.reasons[source.name] = str(error)
                return
            self.compiled[source.name] = source, recorded
            if recorded.writes_state:
                warn(f"For `{source.name}`: {place_of(source.fn)}{_WRITES_STATE}")

    def call_back(self, name: str, reason: str) -> None:
        self.reasons[name] = place_of(self.compiled.pop(name)[0].fn) + reason

    def _function(self, source: Source) -> Function:
        if source.name in self.compiled:
            return self.compiled[source.name][1].function
        (caller, fn, shape), args, y0 = source[1:], self.args, self.given.y0
        dtype = y0.dtype if shape else real_dtype(y0.dtype)
        if not self.is_eager:
            return on_host_with_tracers(caller, fn, args, shape, dtype)
        self.call(source, self.given.t0, y0)  # A plain mistake in the function raises here, with its own traceback.
        self._host_functions.append(HostFunction(caller, fn, args, self.errors))
        return self._host_functions[-1].function(shape, dtype)

    def _call_back_readers(self) -> None:
        """A function that is called back may change anything."""
        if self.reasons and self.is_eager:
            for name in [name for name, (_, x) in self.compiled.items() if x.reads_outside]:
                self.call_back(name, f"it reads what `{next(iter(self.reasons))}` could change")

    def keep_sparse(self, pattern: Pattern) -> None:
        """Take only these entries of `jac`."""
        caller = functools.partial(callers.sparse_jacobian, pattern)
        self.jacobian = self.jacobian._replace(caller=caller, shape=pattern.rows.shape)
        self.given = self.given._replace(sparsity=pattern)
        self.errors.clear()

    def _prepare_jacobian(self) -> None:
        """A sparse one is called back, as its pattern may grow."""
        (_, caller, fn, shape), (t0, _, y0, *_) = self.jacobian, self.given
        if caller is callers.jacobian and self.is_eager and y0.dtype.kind == "f" and len(y0) > LARGEST_ALWAYS_DENSE:
            value = fn(t0, y0.copy(), *self.args) if callable(fn) else fn
            if sparse().issparse(value) and value.shape == shape:
                self.keep_sparse(Pattern(value).with_diagonal())
        if len(self.jacobian.shape) == 2:
            self._try_to_compile(self.jacobian)
            self._call_back_readers()

    def functions(self) -> Functions:
        """A compiled field has an exact Jacobian of its own."""
        for source in (self.field, *self.events):
            self._try_to_compile(source)
        self._call_back_readers()
        if has_jacobian := self.jacobian.fn is not None and self.field.name in self.reasons:
            self._prepare_jacobian()
        jacobian = self._function(self.jacobian) if has_jacobian else None
        stops = tuple([_stop(x.fn) for x in self.events])
        return Functions(self._function(self.field), jacobian, tuple(map(self._function, self.events)), stops)

    def advise(self) -> None:
        if len(self.reasons) > self._told:
            self._told = len(self.reasons)
            causes = " ".join(f"For `{name}`: {reason}." for name, reason in self.reasons.items())
            warn(f"odesolve cannot trace every function, so the solve calls back into Python, which is slow. {causes}")
