"""How each function of a SciPy problem is to be run: recorded, traced by JAX, or called back."""

import contextlib
import functools
import itertools
import math
from typing import Any

import numpy as np

from .._core.checks import require_function
from .._core.errors import InputError, warn
from .._core.garbage import without_collections
from .._core.kinds import holds_tracers, is_traced, real_dtype
from .._core.lazy import jax
from .._linalg.pattern import Pattern, sparse
from .._numpy.form import Function, function_of
from .._numpy.record import record
from .._numpy.refusals import SideEffectError, UntraceableError, place_of
from . import callers
from .arguments import Arguments
from .checking import MismatchError
from .functions import Compiled, Functions, Source, Stop
from .late import with_jax

_WRITES_STATE = (
    "it writes to its `y`. That changes what it returns, but never the solution's state, which some of SciPy's methods "
    "let it do. Work on `y.copy()`. To change the state, stop at an event and solve on, or use `nonnegative=True`."
)
_CALLED_BACK = (
    "odesolve cannot trace every function, so the solve calls back into Python. {} That is slow, gradients are "
    "unavailable, and a short pulse can be missed unless `max_step` is shorter."
)
_CLOSES_OVER_TRACERS = (
    "`{}` cannot be traced: {} Nor can it be called back, as it reads a traced value that is not in `args`. Pass that "
    "value in `args`."
)


class Binder:
    """Compiles each function if it can, and otherwise calls it on the host. It must outlive the solve.

    Attributes:
        compiled: Those that are not called back, by their names.
        reasons: Why each of the others is.
    """

    def __init__(
        self, given: Arguments, args: tuple[Any, ...], is_eager: bool, field: Any, jacobian: Any, events: Any
    ) -> None:
        """The `field` and the `jacobian` are each a name, a caller and a function."""
        self.given, self.args, self.is_eager = given, args, is_eager
        self.field = field = Source._make((*field, given.y0.shape))
        self.jacobian = jacobian = Source._make((*jacobian, given.y0.shape * 2))
        self.events = [Source(f"events[{i}]", callers.event, fn, ()) for i, fn in enumerate(events or ())]
        mass = Source("mass_matrix", callers.mass, given.mass_matrix, jacobian.shape)
        self.masses = [mass] if callable(mass.fn) else []
        self.has_events = events is not None
        self.compiled: dict[str, Compiled] = {}
        self.reasons: dict[str, UntraceableError] = {}
        self.errors: list[BaseException] = []
        self._host_functions: list[Any] = []
        self._told = 0
        for source in (field, *self.events, *self.masses):
            if not callable(source.fn):
                require_function(source.name.partition("[")[0], source.fn, "t", "y")
        if not (jacobian.fn is None or callable(jacobian.fn) or np.shape(jacobian.fn) == jacobian.shape):
            raise InputError(
                f"`jac` must be a function or have shape {jacobian.shape}, but it has {np.shape(jacobian.fn)}."
            )

    @without_collections()
    def _recorded(self, source: Source) -> Compiled:
        t0, t1, y0 = self.given[:3]
        span = (-math.inf, math.inf) if is_traced(t0, t1) else (float(min(t0, t1)), float(max(t0, t1)))
        recorded = record(source.caller, source.fn, self.args, y0, span)
        return Compiled(source, function_of(recorded.result), recorded)

    def _require_rules(self, compiled: Compiled) -> None:
        source, (program, *operands), recorded = compiled
        if recorded is None:
            return
        lowered = program.lowered
        try:
            lowered.require_rules(*operands, self.given.y0)
        except Exception as error:
            text = next(iter(str(error).splitlines()), "")[:120].rstrip(".")
            raise MismatchError(source.name, f"does what JAX cannot: `{text}`") from error

    def require_rules(self) -> None:
        """An eager solve asks only once it has failed to compile, so that a cached one needs no JAX."""
        for compiled in self.compiled.values():
            self._require_rules(compiled)

    def _has_only_values(self, source: Source) -> bool:
        """Whether it can be called as SciPy would, with no tracer."""
        return self.is_eager or not (
            holds_tracers((self.given[:3], self.args)) or with_jax.closes_over_tracers(source.fn, self.args)
        )

    def _recorded_when_warm(self, source: Source) -> Compiled:
        """What only a first call does, such as filling a cache, is harmless."""
        try:
            return self._recorded(source)
        except SideEffectError:
            if not self._has_only_values(source):
                raise
        with contextlib.nullcontext() if self.is_eager else jax.core.eval_context():
            source.call(self.given.t0, self.given.y0, self.args)
        return self._recorded(source)

    def _compiled(self, source: Source) -> Compiled:
        """JAX can trace what uses its own control flow or transforms. Other code could mean something else to it."""
        try:
            return self._recorded_when_warm(source)
        except UntraceableError as error:
            if isinstance(error.__cause__, InputError | IndexError) and not self.is_eager:
                raise error.__cause__ from None
            is_offered = error.reaches_jax and type(error) is UntraceableError
            found = with_jax.traced_by_jax(source, self.args, self.given, self.is_eager) if is_offered else None
            if found is None:
                raise
            return Compiled(source, found, None)

    def _try_to_compile(self, source: Source) -> None:
        if source.name in self.reasons or source.name in self.compiled:
            return
        try:
            self.compiled[source.name] = compiled = self._compiled(source)
            if not self.is_eager:
                self._require_rules(compiled)
                with_jax.check_ahead(compiled, self.args, self.given)
        except UntraceableError as error:
            self.reasons[source.name] = error.with_traceback(None)
        except MismatchError as error:
            self.call_back(*error.args)
        else:
            if compiled.recorded is not None and compiled.recorded.writes_state:
                warn(f"For `{source.name}`: {place_of(source.fn)}{_WRITES_STATE}")

    def call_back(self, name: str, reason: str, cure: str = "") -> None:
        self.reasons[name] = UntraceableError(reason, cure, place_of(self.compiled.pop(name).source.fn))

    def _function(self, source: Source) -> Function:
        if source.name in self.compiled:
            return self.compiled[source.name].function
        (name, caller, fn, shape), args, y0 = source, self.args, self.given.y0
        dtype = y0.dtype if shape else real_dtype(y0.dtype)
        if self.is_eager:
            source.call(self.given.t0, y0, args)  # A plain mistake in the function raises here, with its own traceback.
            self._host_functions.append(with_jax.HostFunction(caller, fn, args, self.errors))
            return self._host_functions[-1].function(shape, dtype)
        if with_jax.closes_over_tracers(fn, args):
            raise InputError(_CLOSES_OVER_TRACERS.format(name, self.reasons[name]))
        why = f"`{name}` has no derivative: {self.reasons[name]}"
        return with_jax.on_host_with_tracers(caller, fn, args, shape, dtype, why)

    def _call_back_sharers(self) -> None:
        """A scratch attribute that another function reads is no scratch."""
        pairs = itertools.permutations([x for x in self.compiled.values() if x.recorded is not None], 2)
        for (writer, _, written), (reader, _, read) in pairs:
            shared = written.scratch and written.scratch.keys() & read.reads.keys()  # type: ignore[union-attr]
            if shared and writer.name in self.compiled:
                reason = f"sets the attribute `{min(shared)[1]}`, which `{reader.name}` reads"
                self.call_back(writer.name, reason, "Compute it in both.")

    def _call_back_readers(self) -> None:
        """A function that is called back may change anything."""
        self._call_back_sharers()
        for name, (_, _, recorded) in list(self.compiled.items()) if self.reasons else ():
            if recorded is None or recorded.reads_outside:
                self.call_back(name, f"reads what `{next(iter(self.reasons))}` could change")

    def keep_sparse(self, pattern: Pattern) -> None:
        """Take only these entries of `jac`."""
        caller = functools.partial(callers.sparse_jacobian, pattern)
        self.jacobian = self.jacobian._replace(caller=caller, shape=pattern.rows.shape)
        self.given = self.given._replace(sparsity=pattern)
        self.errors.clear()

    def _prepare_jacobian(self) -> None:
        """A sparse one is called back, as its pattern may grow."""
        (_, caller, fn, shape), (t0, _, y0, *_) = self.jacobian, self.given
        is_large = y0.dtype.kind == "f" and len(y0) > with_jax.LARGEST_ALWAYS_DENSE
        if caller is callers.jacobian and self.is_eager and is_large:
            value = fn(t0, y0.copy(), *self.args) if callable(fn) else fn
            if sparse().issparse(value) and value.shape == shape:
                self.keep_sparse(Pattern(value).with_diagonal())
        if len(self.jacobian.shape) == 2:
            self._try_to_compile(self.jacobian)
            self._call_back_readers()

    def functions(self) -> Functions:
        """A compiled field has an exact Jacobian of its own."""
        for source in (self.field, *self.events, *self.masses):
            self._try_to_compile(source)
        if self.events or self.masses:
            self._call_back_readers()
        if has_jacobian := self.jacobian.fn is not None and self.field.name in self.reasons:
            self._prepare_jacobian()
        jacobian = self._function(self.jacobian) if has_jacobian else None
        stops = tuple([Stop.of(x.fn) for x in self.events])
        masses = [self._function(x._replace(caller=callers.square_mass)) for x in self.masses]
        return Functions(self._function(self.field), jacobian, tuple(map(self._function, self.events)), stops, *masses)

    def advise(self) -> None:
        if len(self.reasons) > self._told:
            self._told = len(self.reasons)
            warn(_CALLED_BACK.format(" ".join(f"For `{name}`: {reason}" for name, reason in self.reasons.items())))
