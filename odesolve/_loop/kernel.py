"""Compiling a small loop as one CPU kernel.

XLA:CPU dispatches a loop body operation by operation, which swamps a small system. An experimental attribute
makes it emit the whole loop as one native function, but is a compile error for operations that need the
runtime. So a loop gets it only if every operation in it is on a list and small. `ODESOLVE_CPU_KERNEL=0` turns it off.
"""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from .._core.avals import avals_of, zeros_of
from .._core.experimental import as_one_kernel
from .._core.jaxprs import apply_equation, interpret, walk
from .._core.trees import is_traced, pick, put
from .._core.types import Leaves

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type broadcast_in_dim cbrt ceil clamp
    complex concatenate conj convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag
    integer_pow iota is_finite le log log1p logistic lt max min mul ne neg nextafter not or pad pow real rem reshape
    rev round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh slice split sqrt
    square squeeze stack sub tan tanh tile transpose unstack xor lgamma digamma one_minus_square
"""
_FREE = """
    closed_call cond custom_jvp_call custom_vjp_call jit name pvary remat2 scan stop_gradient while
    odesolve_materialise optimization_barrier dynamic_slice dynamic_update_slice gather
"""
_REDUCTIONS = "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum"

MAX_ARRAY_SIZE = 4096
_MAX_REDUCED_LENGTH = 32


def _size(variables: Sequence[Any]) -> int:
    return max((v.aval.size for v in variables), default=0)


def _is_small(equation: JaxprEqn) -> bool:
    return _size(equation.outvars) <= MAX_ARRAY_SIZE


def _is_short_reduction(equation: JaxprEqn) -> bool:
    shape = equation.invars[0].aval.shape  # type: ignore[attr-defined]
    return _size(equation.invars) <= MAX_ARRAY_SIZE and all(
        shape[i] <= _MAX_REDUCED_LENGTH for i in equation.params["axes"]
    )


def _is_matrix_vector(equation: JaxprEqn) -> bool:
    contracted, batch = equation.params["dimension_numbers"]
    free = [
        math.prod(n for axis, n in enumerate(v.aval.shape) if axis not in (*contracted[i], *batch[i]))  # type: ignore[attr-defined]
        for i, v in enumerate(equation.invars)
    ]
    return _size([*equation.invars, *equation.outvars]) <= MAX_ARRAY_SIZE and (min(free) == 1 or not contracted[0])


_RULES: dict[str, Callable[[JaxprEqn], bool]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _is_small),
    **dict.fromkeys(_FREE.split(), lambda _: True),
    **dict.fromkeys(_REDUCTIONS.split(), _is_short_reduction),
    "dot_general": _is_matrix_vector,
}


def fits_one_kernel(loop: JaxprEqn) -> bool:
    rules = ((_RULES.get(equation.primitive.name), equation) for equation in walk([loop]))
    return all(rule is not None and not equation.effects and rule(equation) for rule, equation in rules)


def _touching(operands: Leaves) -> Any:
    """True, in a way that depends on every operand and that XLA cannot simplify.

    JAX 0.10's compiler aborts the process if a late pass leaves a parameter of the kernel unused.
    """
    firsts = [lax.slice(x, (0,) * x.ndim, (1,) * x.ndim).reshape(()) for x in operands]
    return sum((x != lax.full_like(x, 0)).astype(jnp.int32) for x in firsts) <= len(firsts)


def _in_one_kernel(loop: JaxprEqn, operands: Leaves) -> Sequence[Any]:
    cond, body = (jaxpr_as_fun(loop.params[key]) for key in ("cond_jaxpr", "body_jaxpr"))
    first, second = loop.params["cond_nconsts"], loop.params["cond_nconsts"] + loop.params["body_nconsts"]
    passed = [is_traced(x) and x.size > 0 for x in operands]

    def kernel(*arrays: Any) -> Leaves:
        values = [x if np.size(x) else zeros_of(avals_of(x)) for x in put(operands, passed, arrays)]
        touched = _touching(list(arrays))
        return lax.while_loop(
            lambda carry: cond(*values[:first], *carry)[0] & touched,
            lambda carry: body(*values[first:second], *carry),
            values[second:],
        )

    # A constant operand would be folded into the kernel, and its parameter left unused.
    return as_one_kernel(kernel)(*lax.optimization_barrier(pick(operands, passed)))


def _apply(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
    if equation.primitive.name == "while" and fits_one_kernel(equation):
        return _in_one_kernel(equation, operands)
    return apply_equation(equation, operands)


def with_kernels(fn: Callable[..., Leaves], *operands: Any) -> Leaves:
    """`fn(*operands)`, with each of its outermost loops in one kernel if it fits."""
    if os.environ.get("ODESOLVE_CPU_KERNEL", "1" if jax.__version_info__ < (0, 12) else "0") == "0":
        return fn(*operands)
    closed = jax.make_jaxpr(fn)(*operands)
    return interpret(closed.jaxpr, [*closed.consts, *operands], _apply)
