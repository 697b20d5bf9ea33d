"""From a function that is written for NumPy to one that JAX can run."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import constructors, values
from .graph import DOUBLE, STATE, TIME, Node, UntraceableError
from .operations import node_of
from .paths import Recording
from .program import Function, function_of
from .view import View

# Of `(fn, t, y, args)`: it calls the user's function, and makes what that returns one array.
Caller = Callable[[Callable[..., Any], Any, Any, tuple[Any, ...]], Any]


class Recorded(NamedTuple):
    function: Function
    may_raise: bool
    uses_jax: bool
    reads_outside: bool  # Whether it reads anything that another function could change.
    writes_state: bool = False


def record(caller: Caller, fn: Callable[..., Any], args: tuple[Any, ...], y0: Any) -> Recorded:
    """It raises `UntraceableError`, with the line of the function at which it stopped."""
    recording, like = Recording(), np.ones(y0.shape, np.result_type(y0.dtype, float))
    t, y, states = Node(TIME, (), DOUBLE), Node(STATE, (), like), []

    def run() -> Node:
        view, time, state = View(recording), values.Scalar(recording, t), values.Array(recording, y)
        states.append(state)
        try:
            return node_of(recording, caller(view(fn), time, state, view(args)))
        finally:
            view.close()

    try:
        with np.errstate(all="ignore"):
            function = function_of(recording.result(run))
        function.program.require_rules(function.numbers, function.arrays, y0)
    except Exception as error:
        raise _explained(recording.refusal or error, fn) from error
    writes_state = any(x.was_written for x in states)
    return Recorded(function, recording.may_raise, recording.uses_jax, recording.reads_outside, writes_state)


def as_array_like(value: Any, y: Any, otherwise: Callable[[Any], Any]) -> Any:
    """`value` as a recorded array, if `y` is one."""
    return constructors.array(y.recording, value) if type(y) is values.Array else otherwise(value)


def _at(code: Any, line: int) -> str:
    return f"at {Path(code.co_filename).name}:{line} "


def place_of(fn: Any) -> str:
    """Where it is defined, as the start of a sentence."""
    code = getattr(getattr(fn, "func", fn), "__code__", None) or getattr(type(fn).__call__, "__code__", None)
    return _at(code, code.co_firstlineno) if code else ""


def _explained(error: Exception, fn: Any) -> UntraceableError:
    """The copies of the user's functions are known by their globals."""
    frames = traceback.walk_tb(error.__traceback__)
    place = [place_of(fn), *(_at(x.f_code, line) for x, line in frames if type(x.f_globals) is not dict)][-1]
    if isinstance(error, UntraceableError):
        return type(error)(f"{place}it {error}")
    text = next(iter(str(error).splitlines()), "")[:120]
    return UntraceableError(f"{place}it raises `{type(error).__name__}: {text}`")
