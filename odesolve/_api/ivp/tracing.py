"""A user's function as a program and its numbers, so that new numbers need no compiling."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from ..._core.closure import closure_convert
from ..._core.jaxprs import apply_equation, interpret, opened
from ..._core.jit import Skeleton, split_arrays
from ..._core.trees import is_array, pick, put
from ..._core.types import Leaves, PyTree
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


@contextlib.contextmanager
def checking_indices() -> Iterator[None]:
    """`y[3]` of three components raises in NumPy, where JAX by default gives `y[2]`."""
    before = jax.config.jax_check_static_indices  # type: ignore[attr-defined]
    jax.config.update("jax_check_static_indices", True)
    try:
        yield
    finally:
        jax.config.update("jax_check_static_indices", before)


def _trace(call: Callable[..., Array], operands: Leaves, y0: np.ndarray) -> _Trace:
    with checking_indices():
        converted, constants = closure_convert(call, operands, np.float64(0), y0)
    scalars = tuple(map(_is_number, [*constants, *operands]))
    jaxpr = converted.jaxpr
    literals = [float(x.val) for eqn in jaxpr.eqns for x in pick(list(eqn.invars), _hoisted(eqn))]
    program = _remember(_programs, (_form(jaxpr, True), scalars), _Program(jaxpr, scalars))
    return _Trace(program, [np.array(x) if isinstance(x, np.ndarray) else x for x in constants], literals)


def _attempt(caller: Caller, fn: Callable[..., Any], operands: Leaves, rest: Skeleton, y0: np.ndarray) -> Function:
    seen = snapshot([fn, list(rest.leaves)])
    key = seen and (caller, seen, rest.structure, *[(x.shape, x.dtype) for x in (*operands, y0)])
    trace = _traces.get(key) or _trace(functools.partial(_call, caller, fn, rest.fill), operands, y0)
    return (trace if key is None else _remember(_traces, key, trace)).given(operands)


def traced(caller: Caller, fn: Callable[..., Any], args: PyTree, y0: np.ndarray) -> Function:
    """Trace `fn` with its `args` as operands, or failing that as constants. It raises what the last attempt does."""
    operands, rest = split_arrays(args, _is_operand)
    if operands:
        with contextlib.suppress(Exception):
            operands = [x if is_array(x) else np.asarray(float(x) if type(x) is int else x) for x in operands]
            return _attempt(caller, fn, operands, rest, y0)
    return _attempt(caller, fn, *split_arrays(args, lambda _: False), y0)


def _call(
    caller: Caller, fn: Callable[..., Any], fill: Callable[..., Any], operands: Leaves, t: Array, y: Array
) -> Array:
    return caller(fn, t, y, fill(operands))
