"""Tracing a function with JAX itself, if it uses too much of JAX to be recorded.

Its jaxpr is split into its form, which is the key of its compiled program, and its numbers, which are operands.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.dtypes import float0
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from ..._core.kinds import is_array, is_traced
from ..._core.recent import remembered
from ..._core.trees import cast, pick, put
from ..._core.types import Leaves
from ..._numpy.form import Function
from ..._numpy.refusals import SideEffectError, place_of
from ..._tracing.closure import closure_convert
from ..._tracing.fingerprint import Same, fingerprint
from ..._tracing.jaxprs import apply_equation, interpret, opened, walk
from ..._tracing.jit import split_arrays
from ..._tracing.names import names_in
from ..._tracing.primitives import CUSTOM_DERIVATIVES
from ..arguments import Arguments
from ..functions import Source
from .keys import in_order


def _is_number(x: Any) -> bool:
    return not is_traced(x) and np.ndim(x) == 0 and np.result_type(x) == np.float64


def _is_double(aval: Any) -> bool:
    return aval.shape == () and aval.dtype == np.float64


def _hoisted(equation: JaxprEqn) -> list[bool]:
    """Flags the operands that are literal numbers, except zeros and an exponent, from which much can be told."""
    operands: Any = equation.invars
    flags = [isinstance(x, Literal) and _is_double(x.aval) and x.val != 0 for x in operands]
    return [flags[0], False] if equation.primitive.name == "pow" else flags


def _form(jaxpr: Jaxpr, hoists: bool) -> Hashable:
    """Equal for jaxprs that compute the same from their operands and any hoisted numbers."""
    places = {x: i for i, x in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def atom(x: Any, is_hoisted: bool = False) -> Hashable:
        return None if is_hoisted else _parameter(np.asarray(x.val)) if isinstance(x, Literal) else places[x]

    form: list[Hashable] = [x.aval for x in places]
    for equation in jaxpr.eqns:
        flags = _hoisted(equation) if hoists else [False] * len(equation.invars)
        # A custom derivative is a fresh thunk in every trace. `_derivatives` tells those apart.
        is_custom = equation.primitive.name in CUSTOM_DERIVATIVES
        parameters = [equation.params["call_jaxpr"]] if is_custom else list(equation.params.items())
        form.append((equation.primitive, *map(atom, equation.invars, flags), _parameter(parameters)))
        places |= {x: len(places) + i for i, x in enumerate(equation.outvars)}
    return *form, *map(atom, jaxpr.outvars)


def _derivatives(jaxpr: Jaxpr) -> Hashable:
    """The form of each custom derivative in it, which may hold numbers that the function itself does not."""

    def pulled_back(equation: JaxprEqn, *operands: Any) -> Any:
        outputs, pullback = jax.vjp(lambda *x: apply_equation(equation, list(x)), *operands)
        return pullback([x if jnp.issubdtype(x.dtype, jnp.inexact) else np.zeros(x.shape, float0) for x in outputs])

    def form(equation: JaxprEqn) -> Hashable:
        try:
            closed = jax.make_jaxpr(functools.partial(pulled_back, equation))(*(x.aval for x in equation.invars))
        except Exception:  # A rule may refuse some of the operands, or reverse mode.
            return Same(equation)
        return _parameter(closed)

    return tuple(form(x) for x in walk(jaxpr.eqns) if x.primitive.name in CUSTOM_DERIVATIVES)


def _parameter(x: Any) -> Hashable:
    if hasattr(x, "eqns"):
        jaxpr, constants = opened(x)
        return _form(jaxpr, False), _parameter(constants)
    if type(x) in (tuple, list):
        return tuple(map(_parameter, x))
    if is_array(x) and not is_traced(x) and x.dtype.kind in "biufc":
        return x.dtype, x.shape, np.asarray(x).tobytes()
    return x if isinstance(x, Hashable) and not is_array(x) else Same(x)


@dataclass(eq=False)
class _Program:
    """Its operands are constants, the traced `args`, `t` and `y`. Those that are `scalars` join the numbers."""

    jaxpr: Jaxpr
    scalars: tuple[bool, ...]
    has_ways = is_checked = is_on_host = is_recorded = False

    @property
    def size(self) -> int:
        return self.jaxpr.outvars[0].aval.size  # type: ignore[attr-defined]

    def bound(self, numbers: Array, arrays: Leaves) -> Callable[[Array, Array], Array]:
        scalars = jnp.unstack(numbers) if len(numbers) else ()

        def evaluate(*point: Array) -> Array:
            remaining, others = iter(scalars), iter(arrays)
            operands = [next(remaining if flag else others) for flag in self.scalars]

            def apply(equation: JaxprEqn, operands: Leaves) -> Any:
                return apply_equation(equation, put(operands, _hoisted(equation), remaining))

            typed = (cast(x, var.aval.dtype) for x, var in zip(point, self.jaxpr.invars[-2:], strict=True))  # type: ignore[attr-defined]
            return interpret(self.jaxpr, [*operands, *typed], apply)[0]

        return evaluate


_programs: dict[Hashable, _Program] = {}


def _is_operand(x: Any) -> bool:
    """An integer counts as a float, so that 10 and 10.5 share a program. If it must be one, tracing fails."""
    return is_array(x) or type(x) in (float, complex) or (type(x) is int and abs(x) < 2**53)


def _traced(call: Callable[..., Array], operands: Leaves, given: Arguments) -> Function:
    converted, constants = closure_convert(call, operands, given.t0, given.y0)
    jaxpr, values = converted.jaxpr, [*constants, *operands]
    scalars = tuple(map(_is_number, values))
    literals = [float(x.val) for eqn in jaxpr.eqns for x in pick(list(eqn.invars), _hoisted(eqn))]
    program = remembered(
        _programs, (_form(jaxpr, True), _derivatives(jaxpr), scalars), lambda: _Program(jaxpr, scalars)
    )
    numbers = np.array([*pick(values, scalars), *literals], np.float64)
    return Function(program, numbers, pick(values, [not flag for flag in scalars]))


def _typed(x: Any) -> Any:
    """JAX would divide short integers in single precision."""
    if isinstance(x, np.ndarray | np.generic) and x.dtype.kind == "i":
        return x.astype(np.int64)
    return x if is_array(x) else np.asarray(float(x) if type(x) is int else x)


def typical(x: Any, random: np.random.Generator) -> Any:
    """A value for something that may be traced."""
    if not is_traced(x):
        return x
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jnp.broadcast_to(jax.random.key(0), x.shape)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return np.ones(x.shape, x.dtype)[()]
    return random.uniform(0.5, 1.5, x.shape).astype(complex if x.dtype.kind == "c" else float)[()]


def closes_over_tracers(fn: Any, args: tuple[Any, ...]) -> bool:
    """Whether it can reach a tracer that is not a leaf of its `args`."""
    watched: list[Any] = []
    fingerprint([fn, *(x for x in jax.tree.leaves(args) if not is_array(x))], watched)
    return is_traced(*watched)


def _changes_state(source: Source, args: tuple[Any, ...], given: Arguments) -> bool:
    """Whether a second call changes what the function can reach, where a trace would leave tracers.

    An index past the end raises, as JAX would clip it.
    """
    random, states, watched = np.random.default_rng(0), list[Hashable](), list[Any]()
    context = contextlib.nullcontext() if closes_over_tracers(source.fn, args) else jax.core.eval_context()
    with context, np.errstate(all="ignore"):
        (t0, t1, y0), args = jax.tree.map(lambda x: typical(x, random), (given[:3], in_order(args)))
        for distance in (0, 1e-9):
            try:
                source.call(t0 + distance * np.clip(t1 - t0, -1, 1), y0 * (1 + distance), args)
            except IndexError:
                raise
            except Exception:  # It may need JAX's arrays.
                pass
            states.append(fingerprint([source.fn, *args], watched, sees_all=True))
    return states[0] != states[1]


def _is_same(a: Function, b: Function) -> bool:
    """Two traces differ if the function reads a clock or draws a random number."""
    pairs = zip([a.numbers, *a.arrays], [b.numbers, *b.arrays], strict=False)
    are_equal = (x is y or is_traced(x, y) or np.array_equal(x, y, equal_nan=True) for x, y in pairs)
    return _form(a.program.jaxpr, True) == _form(b.program.jaxpr, True) and all(are_equal)


def _attempt(call: Callable[..., Array], operands: Leaves, given: Arguments) -> Function | None:
    try:
        first, second = (_traced(call, operands, given) for _ in range(2))
    except Exception:  # Whatever the user's code raises on tracers.
        return None
    if not _is_same(first, second):
        raise SideEffectError("gives another result each time", "Draw any random numbers before the solve.")
    return first


def traced_by_jax(source: Source, args: tuple[Any, ...], given: Arguments, is_eager: bool) -> Function | None:
    """With the numbers in `args` as operands, or failing that as constants."""
    _, caller, fn, _ = source
    prints = hasattr(fn, "__code__") and "print" in names_in(fn.__code__, False).globals
    if prints or _changes_state(source, args, given):
        raise SideEffectError("prints, or changes something outside itself", "Remove that side effect.", place_of(fn))
    operands, rest = split_arrays(in_order(args), _is_operand)
    found = None
    if operands and is_eager:
        found = _attempt(lambda xs, t, y: caller(fn, t, y, rest.fill(xs)), list(map(_typed, operands)), given)
    return found or _attempt(lambda _, t, y: caller(fn, t, y, args), [], given)
