"""The functions of `solve_ivp` and `odeint`, compiled or called back together."""

import functools
import itertools
from typing import Any

import numpy as np

from .._core.checks import require_function
from .._core.errors import InputError
from .._linalg.pattern import Pattern, sparse
from . import callers
from .arguments import Arguments
from .compiling import Compiler
from .functions import Functions, Source, Stop
from .late import with_jax


class Binder(Compiler):
    given: Arguments
    called_back = (
        "odesolve cannot trace every function, so the solve calls back into Python. {} That is slow, gradients are "
        "unavailable, and a short pulse can be missed unless `max_step` is shorter."
    )

    def __init__(
        self, given: Arguments, args: tuple[Any, ...], is_eager: bool, field: Any, jacobian: Any, events: Any
    ) -> None:
        """The `field` and the `jacobian` are each a name, a caller and a function."""
        super().__init__(given, args, is_eager)
        self.field = field = Source._make((*field, given.y0.shape))
        self.jacobian = jacobian = Source._make((*jacobian, given.y0.shape * 2))
        self.events = [Source(f"events[{i}]", callers.event, fn, ()) for i, fn in enumerate(events or ())]
        mass = Source("mass_matrix", callers.mass, given.mass_matrix, jacobian.shape)
        self.masses = [mass] if callable(mass.fn) else []
        self.has_events = events is not None
        for source in (field, *self.events, *self.masses):
            if not callable(source.fn):
                require_function(source.name.partition("[")[0], source.fn, "t", "y")
        if not (jacobian.fn is None or callable(jacobian.fn) or np.shape(jacobian.fn) == jacobian.shape):
            raise InputError(
                f"`jac` must be a function or have shape {jacobian.shape}, but it has {np.shape(jacobian.fn)}."
            )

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
            self.try_to_compile(self.jacobian)
            self._call_back_readers()

    def functions(self) -> Functions:
        """A compiled field has an exact Jacobian of its own."""
        for source in (self.field, *self.events, *self.masses):
            self.try_to_compile(source)
        if self.events or self.masses:
            self._call_back_readers()
        if has_jacobian := self.jacobian.fn is not None and self.field.name in self.reasons:
            self._prepare_jacobian()
        jacobian = self.function_of(self.jacobian) if has_jacobian else None
        stops = tuple([Stop.of(x.fn) for x in self.events])
        masses = [self.function_of(x._replace(caller=callers.square_mass)) for x in self.masses]
        return Functions(
            self.function_of(self.field), jacobian, tuple(map(self.function_of, self.events)), stops, *masses
        )
