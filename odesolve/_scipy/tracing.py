"""Tracing a function with JAX itself, if it uses too much of JAX to be recorded.

Its jaxpr is split into its form, which is the key of its compiled program, and its numbers, which are operands.
"""

import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from .._core.trees import cast, is_array, is_traced, pick, put
from .._core.types import Leaves, PyTree
from .._tracing.closure import closure_convert
from .._tracing.fingerprint import Same, fingerprint
from .._tracing.jaxprs import apply_equation, interpret, opened
from .._tracing.jit import split_arrays
from .arguments import Arguments
from .keys import remembered
from .recording import Caller, Function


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


@dataclass(eq=False)
class _Program:
    """Its operands are constants, the traced `args`, `t` and `y`. Those that are `scalars` join the numbers."""

    jaxpr: Jaxpr
    scalars: tuple[bool, ...]
    has_switches = is_checked = is_on_host = is_recorded = False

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
    program = remembered(_programs, (_form(jaxpr, True), scalars), lambda: _Program(jaxpr, scalars))
    numbers = np.array([*pick(values, scalars), *literals], np.float64)
    return Function(program, numbers, pick(values, [not flag for flag in scalars]))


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


def _has_state(caller: Caller, fn: Callable[..., Any], args: tuple[Any, ...], given: Arguments) -> bool:
    """Whether a second call changes what `fn` can reach, where a trace would leave tracers.

    An index past the end raises, as JAX would clip it.
    """
    states: list[Hashable] = []
    watched: list[Any] = []
    for distance in (0, 1e-9):
        try:
            with np.errstate(all="ignore"):
                caller(fn, given.t0 + distance * np.clip(given.t1 - given.t0, -1, 1), given.y0 * (1 + distance), args)
        except IndexError:
            raise
        except Exception:  # It may need JAX's arrays.
            pass
        states.append(fingerprint([fn, *args], watched, sees_all=True))
    return states[0] != states[1]


def traced_by_jax(
    caller: Caller, fn: Callable[..., Any], args: tuple[Any, ...], given: Arguments, is_eager: bool
) -> Function | None:
    """With the numbers in `args` as operands, or failing that as constants."""
    if is_eager and _has_state(caller, fn, args, given):
        return None
    operands, rest = split_arrays(_in_order(args), _is_operand)
    if operands and is_eager:
        with contextlib.suppress(Exception):
            return _traced(lambda xs, t, y: caller(fn, t, y, rest.fill(xs)), list(map(_typed, operands)), given)
    with contextlib.suppress(Exception):
        return _traced(lambda _, t, y: caller(fn, t, y, args), [], given)
    return None
