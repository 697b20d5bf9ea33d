"""From a function that is written for NumPy to the graph of what it computes."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from . import functions, indexing, numbers, operands, ufuncs
from .graph import DOUBLE, GUARD, NUMBER, STATE, TIME, Node
from .objects import Attributes, attributes
from .ranges import EVERYTHING, Range
from .refusals import UntraceableError, is_users, place_in, place_of
from .values import Array, Recording, Scalar
from .view import View

# Of `(fn, t, y, args)`: it calls the user's function, and makes what that returns one array.
Caller = Callable[[Callable[..., Any], Any, Any, tuple[Any, ...]], Any]


class _Recorder(Recording):
    ufunc, function, foreign = ufuncs.ufunc, functions.function, operands.foreign
    in_python, to_python, converted = numbers.in_python, numbers.to_python, operands.converted
    read, write, assembled = indexing.read, indexing.write, indexing.assembled
    element, as_element = indexing.element, indexing.as_element


class Recorded(NamedTuple):
    result: Node
    may_raise: bool
    uses_jax: bool
    reads_outside: bool  # Whether it reads anything that another function could change.
    writes_state: bool
    reads: Attributes
    scratch: Attributes  # Those that it sets before it reads them.


@contextlib.contextmanager
def _viewed(recording: Recording) -> Iterator[View]:
    view = View(recording)
    try:
        with np.errstate(all="ignore"):
            yield view
    finally:
        view.close()


def record(
    caller: Caller, fn: Callable[..., Any], args: tuple[Any, ...], y0: Any, span: Range = EVERYTHING
) -> Recorded:
    """For times in this `span`, and states like `y0`. It raises `UntraceableError` if it cannot."""
    recording, like = _Recorder(span), np.ones(y0.shape, np.result_type(y0.dtype, float))
    t, y, states = Node(TIME, (), DOUBLE), Node(STATE, (), like), []

    def run() -> Node:
        states.append(state := Array(recording, y))
        try:
            return operands.node_of(recording, caller(view(fn), Scalar(recording, t), state, view(args)))
        finally:
            view.end_run()

    with _viewed(recording) as view:
        try:
            result = recording.result(run)
        except Exception as error:
            raise _explained(recording, error, fn) from error
        result = result.args[0] if result.op is GUARD and result.args[1].is_known else result
        flags = recording.may_raise, recording.uses_jax, recording.reads_outside, any(x.was_written for x in states)
        return Recorded(result, *flags, *attributes(view.objects))


def evaluated(caller: Caller, fn: Any, args: tuple[Any, ...], t: Any, y: np.ndarray, values: Mapping[int, Any]) -> Any:
    """The function at one point, computed by NumPy, with these `values` in place of tracers of those identities."""
    recording = _Recorder(EVERYTHING)
    recording.tracers = {key: Node(NUMBER, (), x) for key, x in values.items()}
    with _viewed(recording) as view:
        return np.array(caller(view(fn), t, operands.own(recording, y), view(args)))


def as_array_like(value: Any, y: Any, otherwise: Callable[[Any], Any]) -> Any:
    """`value` as a recorded array, if `y` is one."""
    return operands.as_array(y.recording, value) if type(y) is Array else otherwise(value)


def _explained(recording: Recording, error: Exception, fn: Any) -> UntraceableError:
    if (found := recording.refusal) is None:
        text = next(iter(str(error).splitlines()), "")[:120].rstrip(".")
        found = UntraceableError(f"raises `{type(error).__name__}: {text}`")
        for frame, line in traceback.walk_tb(error.__traceback__):
            found.place = place_in(frame.f_code, line) if is_users(frame) else found.place
    found.place, found.reaches_jax = found.place or place_of(fn), recording.reaches_jax or recording.uses_jax
    return found
