"""How a function of a SciPy problem is to be run: recorded, traced by JAX, or called back."""

import contextlib
import math
from typing import Any

from .._core.errors import InputError, warn
from .._core.garbage import without_collections
from .._core.kinds import holds_tracers, is_traced, real_dtype
from .._core.lazy import jax
from .._numpy.form import Function, function_of
from .._numpy.record import record
from .._numpy.refusals import SideEffectError, UntraceableError, place_of
from .checking import MismatchError
from .functions import Compiled, Source
from .late import with_jax

_WRITES_STATE = (
    "it writes to its `y`. That changes what it returns, but never the solution's state, which some of SciPy's methods "
    "let it do. Work on `y.copy()`. To change the state, stop at an event and solve on, or use `nonnegative=True`."
)
_CLOSES_OVER_TRACERS = (
    "`{}` cannot be traced: {} Nor can it be called back, as it reads a traced value that is not in `args`. Pass that "
    "value in `args`."
)


class Compiler:
    """Compiles each function if it can, and otherwise calls it on the host. It must outlive the solve.

    Attributes:
        given: It begins with the ends of the time and a state, as `Arguments` does.
        compiled: The functions that are not called back, by their names.
        reasons: Why each of the others is.
    """

    called_back: str  # The warning for those, with braces for the reasons.

    def __init__(self, given: Any, args: tuple[Any, ...], is_eager: bool) -> None:
        self.given, self.args, self.is_eager = given, args, is_eager
        self.compiled: dict[str, Compiled] = {}
        self.reasons: dict[str, UntraceableError] = {}
        self.errors: list[BaseException] = []
        self._host_functions: list[Any] = []
        self._told = 0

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

    def try_to_compile(self, source: Source) -> None:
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

    def function_of(self, source: Source) -> Function:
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

    def advise(self) -> None:
        if len(self.reasons) > self._told:
            self._told = len(self.reasons)
            warn(self.called_back.format(" ".join(f"For `{name}`: {reason}" for name, reason in self.reasons.items())))
