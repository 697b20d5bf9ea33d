"""A field's jaxpr with its switches in the open: outside every call, branch and loop."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from .._core.kinds import is_traced
from .._core.types import Leaves
from .._tracing.closure import Converted, closure_convert
from .._tracing.jaxprs import CONTINUOUS, Environment, apply_equation, called, callee, opened, upstream, walk
from .._tracing.primitives import PLAIN_CALLS
from .loops import fissioned, unrolled
from .stairs import is_real, library_function, stairs_of

# A longer `scan` would take minutes to compile, so only the switches that can be computed before it are located.
_LONGEST_UNROLLED = 2048
_FIXED = "odesolve_fixed"  # The named scope of what is computed only for a `stop_gradient`.
# JAX's other functions, such as `interp` and the activations, use their comparisons to piece together a continuous one.
_JUMPING = frozenset(
    """
    _piecewise _where around digitize divmod fix floor_divide fmod heaviside isclose modf rint round trunc
    """.split()  # noqa: SIM905
)
_RANKING = frozenset({"argmax", "argmin", "argpartition", "argsort", "lexsort", "top_k"})


def is_marked_continuous(equation: JaxprEqn) -> bool:
    return CONTINUOUS in str(equation.source_info.name_stack)


def is_marked_fixed(equation: JaxprEqn) -> bool:
    return _FIXED in str(equation.source_info.name_stack)


def is_transparent(equation: JaxprEqn) -> bool:
    """A function with its own derivative rule is not: its author has said what a jump in it should give."""
    function, name = library_function(equation), equation.primitive.name
    if function == "_interp":  # It jumps to the values that it is given for beyond its ends.
        return not {"left", "right"}.isdisjoint(opened(callee(equation))[0].debug_info.arg_names or ())
    return function in _JUMPING if function else name in PLAIN_CALLS or name in ("cond", "scan", "while")


def _ranks(equation: JaxprEqn) -> bool:
    """Whether it gives the places of the largest or smallest elements."""
    name = library_function(equation) or equation.primitive.name
    return name in _RANKING or (name == "sort" and len(equation.outvars) > 1)


def jumps(equation: JaxprEqn) -> bool:
    """Whether it, or an operation within it, jumps as a real operand changes."""
    if is_marked_continuous(equation):
        return False
    if library_function(equation) == "copysign":
        return True
    if stairs_of(equation) or (_ranks(equation) and any(map(is_real, equation.invars))):
        return True
    if not is_transparent(equation):
        return False
    inner = {name: x for name, x in equation.params.items() if name != "cond_jaxpr"}
    return any(any_jumps(jaxpr.eqns) for jaxpr in jaxprs_in_params(inner))


def any_jumps(equations: Iterable[JaxprEqn]) -> bool:
    return any(map(jumps, equations))


@jax.jit
def odesolve_gate(is_taken: Array, x: Array) -> Array:
    """`x`, as an operand of a branch. If that is not taken, its NaN must not reach a derivative."""
    return lax.select(is_taken, x, lax.stop_gradient(x))


def is_gate(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"] == "odesolve_gate"


def flattened(function: Converted, constants: Leaves) -> tuple[Converted, Leaves]:
    def flat(*args: Any) -> Any:
        return function.with_rule(_apply, constants, *args)

    return _with_stopped_copies(*closure_convert(flat, *function.in_avals, hoist=False))


def _with_stopped_copies(function: Converted, constants: Leaves) -> tuple[Converted, Leaves]:
    """Each `stop_gradient` gets its own copy of the switches behind it, since another reader may want them to move."""
    jaxpr = function.jaxpr
    behind = upstream(jaxpr.eqns, [x.invars[0] for x in jaxpr.eqns if _is_users_stop(x)])
    if not any_jumps(behind):
        return function, constants

    def copied(*args: Any) -> Any:
        plain, copies = (Environment(jaxpr.invars, [*constants, *jax.tree.leaves(args)]) for _ in range(2))
        for equation in behind:
            with jax.named_scope(_FIXED):
                copies.run([equation], keeping_marks)
        for equation in jaxpr.eqns:
            source = copies if _is_users_stop(equation) else plain
            plain.write(equation.outvars, keeping_marks(equation, source.read(equation.invars)))
        return jax.tree.unflatten(jax.tree.structure(function.out_avals), plain.read(jaxpr.outvars))

    return closure_convert(copied, *function.in_avals, hoist=False)


def keeping_marks(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
    with jax.named_scope(CONTINUOUS) if is_marked_continuous(equation) else contextlib.nullcontext():
        return apply_equation(equation, operands)


def _is_users_stop(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "stop_gradient" and not is_marked_continuous(equation)


def _stops_gradient(equation: JaxprEqn) -> bool:
    """Whether it is a function of the user's that holds a `stop_gradient`."""
    is_users = equation.primitive.name in PLAIN_CALLS and not library_function(equation) and not is_gate(equation)
    return is_users and any(map(_is_users_stop, walk([equation])))


def _switches_among(equations: Sequence[JaxprEqn], can_leave: Callable[[JaxprEqn], bool]) -> list[JaxprEqn]:
    """They take each `stop_gradient` out of the loop with them, or else stay, since it may keep them from moving."""
    stops = [x for x in equations if any(map(_is_users_stop, walk([x])))]
    if not all(_is_users_stop(x) and can_leave(x) for x in stops):
        return []
    return [*stops, *(x for x in equations if stairs_of(x) and not is_marked_continuous(x) and can_leave(x))]


def _call(closed: Any, operands: Leaves) -> Leaves:
    return called(closed, operands, _apply)


def _apply(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
    name = equation.primitive.name
    if is_marked_continuous(equation):
        return keeping_marks(equation, operands)
    if library_function(equation) == "copysign":
        return _call(jax.make_jaxpr(_copysign)(*operands), operands)
    if (
        library_function(equation) == "_where"
        or _stops_gradient(equation)
        or (jumps(equation) and not stairs_of(equation))
    ):
        if name in PLAIN_CALLS:
            return _call(callee(equation), operands)
        if name == "cond" and not equation.effects:
            return _every_branch(equation.params["branches"], operands[0], operands[1:])
        if name == "scan" and 0 < equation.params["length"] <= _LONGEST_UNROLLED:
            return unrolled(equation, operands, _apply)
        if name in ("scan", "while"):
            return fissioned(equation, operands, _apply, _switches_among)
    return apply_equation(equation, operands)


def _copysign(size: Array, sign: Array) -> Array:
    with jax.named_scope(CONTINUOUS):
        at_zero = jnp.copysign(size, sign)
    return jnp.where(sign == 0, at_zero, jnp.where(sign < 0, -abs(at_zero), abs(at_zero)))


def _every_branch(branches: Sequence[Any], index: Array, operands: Leaves) -> Leaves:
    """As `vmap` does it."""

    def gated(x: Any, i: int) -> Any:
        return odesolve_gate(index == i, x) if is_traced(x) and jnp.issubdtype(x.dtype, jnp.inexact) else x

    results = [_call(branch, [gated(x, i) for x in operands]) for i, branch in enumerate(branches)]
    return [lax.select_n(index, *cases) for cases in zip(*results, strict=True)]
