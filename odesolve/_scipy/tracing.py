"""A user's function as a program and its numbers, so that new numbers need no compiling."""

import contextlib
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from .._core.closure import closure_convert
from .._core.jaxprs import apply_equation, interpret, opened
from .._core.jit import cached_jit, split_arrays
from .._core.trees import is_array, pick, put
from .._core.types import Leaves, PyTree
from .probe import Probe
from .snapshot import Same, snapshot

# Of `(fn, t, y, args)`: it calls the user's function, and makes what that returns one array.
Caller = Callable[[Callable[..., Any], Any, Any, tuple[Any, ...]], Array]
_KEPT = 128


def _is_number(x: Any) -> bool:
    return np.ndim(x) == 0 and np.result_type(x) == np.float64


def _hoisted(equation: JaxprEqn) -> list[bool]:
    """Flags the operands that are literal numbers, except an exponent, which XLA turns into quicker operations."""
    flags = [isinstance(x, Literal) and x.aval.shape == () and x.aval.dtype == np.float64 for x in equation.invars]  # type: ignore[attr-defined]
    return [flags[0], False] if equation.primitive.name == "pow" else flags


def _form(jaxpr: Jaxpr, hoists: bool) -> Hashable:
    """Equal for jaxprs that compute the same from their operands and any hoisted numbers."""
    places = {x: i for i, x in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def atom(x: Any, is_hoisted: bool = False) -> Hashable:
        return None if is_hoisted else _parameter(np.asarray(x.val)) if isinstance(x, Literal) else places[x]

    form: list[Hashable] = [x.aval for x in places]
    for equation in jaxpr.eqns:
        flags = _hoisted(equation) if hoists else [False] * len(equation.invars)
        # A custom derivative is a fresh thunk in every trace. Its function's name and body stand for it.
        is_custom = equation.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        parameters = [equation.params["call_jaxpr"]] if is_custom else list(equation.params.items())
        name = equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info if is_custom else None
        form.append((equation.primitive, name, *map(atom, equation.invars, flags), _parameter(parameters)))
        places |= {x: len(places) + i for i, x in enumerate(equation.outvars)}
    return *form, *map(atom, jaxpr.outvars)


def _parameter(x: Any) -> Hashable:
    if hasattr(x, "eqns"):
        jaxpr, constants = opened(x)
        return _form(jaxpr, False), _parameter(constants)
    if type(x) in (tuple, list):
        return tuple(map(_parameter, x))
    if isinstance(x, np.ndarray):
        return x.dtype, x.shape, x.tobytes()
    return x if isinstance(x, Hashable) and not is_array(x) else Same(x)


@dataclass(frozen=True, eq=False)
class _Program:
    """Its operands are constants, the traced `args`, `t` and `y`. Those that are `scalars` join the numbers."""

    jaxpr: Jaxpr
    scalars: tuple[bool, ...]

    def __call__(self, numbers: Array, arrays: Leaves, t: Array, y: Array) -> Array:
        remaining, others = iter(jnp.unstack(numbers) if len(numbers) else ()), iter(arrays)
        operands = [next(remaining if flag else others) for flag in self.scalars]

        def apply(equation: JaxprEqn, operands: Leaves) -> Any:
            return apply_equation(equation, put(operands, _hoisted(equation), remaining))

        return interpret(self.jaxpr, [*operands, t, y], apply)[0]


class Function(NamedTuple):
    """A pytree that can be called with `(t, y)`. `program` is the same object for every function of the same form."""

    program: Callable[..., Array]
    numbers: np.ndarray
    arrays: Leaves

    def __call__(self, t: Array, y: Array) -> Array:
        return self.program(self.numbers, self.arrays, t, y)


class _Trace(NamedTuple):
    program: _Program
    constants: Leaves
    literals: list[float]

    def given(self, operands: Leaves) -> Function:
        values, scalars = [*self.constants, *operands], self.program.scalars
        numbers = np.array([*pick(values, scalars), *self.literals], np.float64)
        return Function(self.program, numbers, pick(values, [not flag for flag in scalars]))


_programs: dict[Hashable, _Program] = {}
_traces: dict[Hashable, _Trace] = {}


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> Any:
    """The value that the cache has for `key`, or else this one. The least recently used entry makes room."""
    cache[key] = value = cache.pop(key, value)
    if len(cache) > _KEPT:
        cache.pop(next(iter(cache.copy())), None)
    return value


def _is_operand(x: Any) -> bool:
    """An integer counts as a float, so that 10 and 10.5 share a program. If it must be one, tracing fails."""
    return is_array(x) or type(x) in (float, complex) or (type(x) is int and abs(x) < 2**53)


def _trace(call: Callable[..., Array], operands: Leaves, y0: np.ndarray) -> _Trace:
    converted, constants = closure_convert(call, operands, np.float64(0), y0)
    scalars = tuple(map(_is_number, [*constants, *operands]))
    jaxpr = converted.jaxpr
    literals = [float(x.val) for eqn in jaxpr.eqns for x in pick(list(eqn.invars), _hoisted(eqn))]
    program = _remember(_programs, (_form(jaxpr, True), scalars), _Program(jaxpr, scalars))
    return _Trace(program, [np.array(x) if isinstance(x, np.ndarray) else x for x in constants], literals)


def _typed(x: Any) -> Any:
    """JAX would divide short integers in single precision."""
    if isinstance(x, np.ndarray | np.generic) and x.dtype.kind == "i":
        return x.astype(np.int64)
    return x if is_array(x) else np.asarray(float(x) if type(x) is int else x)


def _in_order(tree: PyTree) -> PyTree:
    """JAX would sort the keys of a plain dictionary."""

    def is_dict(x: Any) -> bool:
        return type(x) in (dict, defaultdict)

    return jax.tree.map(
        lambda x: OrderedDict(zip(x, _in_order(list(x.values())), strict=True)) if is_dict(x) else x,
        tree,
        is_leaf=is_dict,
    )


@cached_jit
def _evaluate(function: Function, t: Array, y: Array) -> Array:
    return function(t, y)


class Tracer:
    """Of one function with its `args`. A trace is checked against the function on NumPy values before it is used."""

    def __init__(self, caller: Caller, fn: Callable[..., Any], args: tuple[Any, ...], probe: Probe) -> None:
        self.caller, self.fn, self.args, self.probe = caller, fn, args, probe

    def _checked_trace(self, fill: Callable[[Leaves], Any], operands: Leaves) -> _Trace:
        caller, fn = self.caller, self.fn
        self.probe.require_no_state(lambda t, y: caller(fn, t, y, self.args), [fn, self.args])
        trace = _trace(lambda xs, t, y: caller(fn, t, y, fill(xs)), list(map(_typed, operands)), self.probe.y0)
        # The trace will serve other operands too, so no zero may hide a term.
        tried = [x + (x == 0) * (np.result_type(x) != np.bool_) for x in operands]
        function = trace.given(list(map(_typed, tried)))
        self.probe.require_same(lambda t, y: caller(fn, t, y, fill(tried)), functools.partial(_evaluate, function))
        return trace

    def _attempt(self, fill: Callable[[Leaves], Any], operands: Leaves, constants: Any, structure: Any) -> Function:
        typed, seen = list(map(_typed, operands)), snapshot([self.fn, constants])
        key = seen and (self.caller, seen, structure, *[(x.shape, x.dtype) for x in (*typed, self.probe.y0)])
        trace = _traces.get(key) or self._checked_trace(fill, operands)
        return (trace if key is None else _remember(_traces, key, trace)).given(typed)

    def function(self) -> Function:
        """With the numbers in `args` as operands, or failing that as constants. The last attempt may raise."""
        operands, rest = split_arrays(_in_order(self.args), _is_operand)
        if operands:
            with contextlib.suppress(Exception):
                return self._attempt(rest.fill, operands, list(rest.leaves), rest.structure)
        return self._attempt(lambda _: self.args, [], self.args, None)
