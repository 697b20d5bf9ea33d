"""Compiling a small loop as one CPU kernel.

XLA:CPU dispatches a loop body operation by operation, which swamps a small system. JAX 0.12.0 and 0.12.1 fuse such
loops by themselves, and later versions fewer of them. An experimental attribute asks for it, but is a compile error for
operations that need the runtime. So a loop gets it only if every operation in it is on a list, and small.
`ODESOLVE_CPU_KERNEL=0` or `=1` overrides the choice by version.
"""

import functools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from .._core.avals import avals_of, zeros_of
from .._core.display import report_p
from .._core.experimental import as_one_kernel, never_inlined
from .._core.kinds import is_traced
from .._core.trees import nbytes, pick, planned, put
from .._core.types import Leaves
from .._tracing.jaxprs import apply_equation, callee, interpret, opened, walk
from .._tracing.primitives import CALLS, ELEMENTWISE

_COMPUTING = ELEMENTWISE | frozenset(
    """
    argmax argmin bitcast_convert_type broadcast_in_dim concatenate empty2 iota odesolve_inverse odesolve_power
    odesolve_seeds pad reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reshape rev slice split squeeze
    stack tile transpose unstack
    """.split()  # noqa: SIM905
)
# These cost nothing themselves, or touch one row of a buffer of any size.
_FREE = frozenset(
    """
    closed_call cond custom_jvp_call custom_linear_solve custom_vjp_call dynamic_slice dynamic_update_slice gather jit
    name odesolve_materialise odesolve_rarely odesolve_unset optimization_barrier pvary remat2 scan stop_gradient while
    """.split()  # noqa: SIM905
)
# From 4,096 elements XLA hands reductions to a library, which a kernel cannot call.
_MAX_SIZE = 4000
# A kernel's loops are vectorised poorly, so it gains only while most operations are tiny.
_MAX_TYPICAL_SIZE = 128
# XLA's limit is 256 KiB, for a fusion of several operations.
_LARGE_BYTES = 2**15
_BY_ROW = frozenset({"cond", "dynamic_slice", "dynamic_update_slice", "gather", "slice", "while"})
_DECLINES_KERNELS = jax.__version_info__ >= (0, 12, 2)
_FUSES_BY_ITSELF = jax.__version_info__ >= (0, 12) and not _DECLINES_KERNELS


def _size(equation: JaxprEqn) -> int:
    read = () if equation.primitive.name == "slice" else equation.invars
    return max(planned(variable.aval.size) for variable in (*read, *equation.outvars))  # type: ignore[union-attr]


def _is_matrix_vector(equation: JaxprEqn) -> bool:
    contracted, batch = equation.params["dimension_numbers"]
    shapes = [variable.aval.shape for variable in equation.invars]  # type: ignore[attr-defined]
    free = [math.prod(np.delete(shape, [*contracted[i], *batch[i]]).tolist()) for i, shape in enumerate(shapes)]
    return min(free) == 1 or not contracted[0]


def operation_sizes(equations: Iterable[JaxprEqn]) -> list[tuple[str, int]]:
    """The name and the largest array of each operation that computes something."""
    return [(x.primitive.name, _size(x)) for x in equations if x.primitive.name not in _FREE and x.outvars]


def fits_one_kernel(loop: JaxprEqn) -> bool:
    sizes = [0]
    for equation in walk([loop]):
        name = equation.primitive.name
        if name in _COMPUTING or (name == "dot_general" and _is_matrix_vector(equation)):
            sizes.append(_size(equation))
        elif name not in _FREE:
            return False
    return not loop.effects and max(sizes) <= _MAX_SIZE and bool(np.quantile(sizes, 0.75) <= _MAX_TYPICAL_SIZE)


def _touching(operands: Leaves) -> Any:
    """True, in a way that depends on every operand and that XLA cannot simplify.

    JAX 0.10's compiler aborts the process if a late pass leaves a parameter of the kernel unused.
    """
    firsts = [lax.slice(x, (0,) * x.ndim, (1,) * x.ndim).reshape(()) for x in operands]
    return sum((x != lax.full_like(x, 0)).astype(jnp.int32) for x in firsts) <= len(firsts)


def _parts(
    loop: JaxprEqn, operands: Leaves, function_of: Callable[[Any], Callable[..., Leaves]]
) -> tuple[Callable[[Leaves], Any], Callable[[Leaves], Leaves], Leaves]:
    """The condition, the body and the first carry, as `lax.while_loop` takes them."""
    first, second = loop.params["cond_nconsts"], loop.params["cond_nconsts"] + loop.params["body_nconsts"]
    cond = functools.partial(function_of(loop.params["cond_jaxpr"]), *operands[:first])
    body = functools.partial(function_of(loop.params["body_jaxpr"]), *operands[first:second])
    if not opened(loop.params["cond_jaxpr"])[0].outvars[0].aval.shape:  # type: ignore[attr-defined]
        return lambda carry: cond(*carry)[0], lambda carry: body(*carry), operands[second:]

    def masked(carry: Leaves) -> Leaves:
        """`vmap` leaves a condition for each member, whose axes lead every part of the carry."""
        (going,) = cond(*carry)
        masks = [lax.broadcast_in_dim(going, np.shape(x), range(going.ndim)) for x in carry]
        return list(map(lax.select, masks, body(*carry), carry))

    return lambda carry: cond(*carry)[0].any(), masked, operands[second:]


def _is_large(*atoms: Any) -> bool:
    return nbytes([x.aval for x in atoms]) >= _LARGE_BYTES


def _in_a_call(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
    passed = list(map(is_traced, operands))

    def call(*arrays: Any) -> Sequence[Any]:
        inputs = put(operands, passed, arrays)
        if equation.primitive.name == "while":
            return lax.while_loop(*_parts(equation, inputs, _rows_apart))
        if equation.primitive.name == "cond":
            return lax.switch(inputs[0], list(map(_rows_apart, equation.params["branches"])), *inputs[1:])
        return apply_equation(equation, inputs)

    return never_inlined(call)(*pick(operands, passed))


def _rows_apart(closed: Any) -> Callable[..., Leaves]:
    """A jaxpr as a function, in which each operation on a row of a large buffer has a call of its own.

    From JAX 0.12.2, XLA declines a kernel if two such operations of one body could run side by side, and the loop takes
    up to 40 times as long. It does not look for them among calls. But it fuses nothing into a call either, so a row of
    a computed array, such as a transpose, is read in the open.
    """
    if not _DECLINES_KERNELS:
        return jaxpr_as_fun(closed)
    jaxpr, constants = opened(closed)
    computed = {id(x) for e in jaxpr.eqns if e.primitive.name not in _BY_ROW | CALLS for x in e.outvars if _is_large(x)}

    def apply(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
        name, atoms = equation.primitive.name, (*equation.invars, *equation.outvars)
        if name in _BY_ROW | CALLS and _is_large(*atoms) and computed.isdisjoint(map(id, atoms)):
            return _rows_apart(callee(equation))(*operands) if name in CALLS else _in_a_call(equation, operands)
        return apply_equation(equation, operands)

    return lambda *operands: interpret(jaxpr, [*constants, *operands], apply)


def _in_one_kernel(loop: JaxprEqn, operands: Leaves) -> Sequence[Any]:
    passed = [is_traced(x) and planned(x.size) > 0 for x in operands]

    def kernel(*arrays: Any) -> Leaves:
        inputs = [x if planned(np.size(x)) else zeros_of(avals_of(x)) for x in put(operands, passed, arrays)]
        cond, body, init = _parts(loop, inputs, _rows_apart)
        touched = _touching(list(arrays))
        return lax.while_loop(lambda carry: cond(carry) & touched, body, init)

    # A constant operand would be folded into the kernel, and its parameter left unused.
    return as_one_kernel(kernel)(*lax.optimization_barrier(pick(operands, passed)))


def with_kernels(fn: Callable[..., Leaves], *operands: Any) -> Leaves:
    """`fn(*operands)`, with each of its outermost loops in one kernel if it fits."""
    if os.environ.get("ODESOLVE_CPU_KERNEL", str(int(not _FUSES_BY_ITSELF))) == "0":
        return fn(*operands)

    def apply(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
        if equation.primitive.name == "while" and fits_one_kernel(equation):
            return _in_one_kernel(equation, operands)
        if equation.primitive.name == "while" and any(
            x.primitive is report_p for x in equation.params["body_jaxpr"].eqns
        ):
            cond, body, init = _parts(equation, operands, jaxpr_as_fun)
            return lax.while_loop(cond, lambda carry: with_kernels(lambda *x: body(list(x)), *carry), init)
        return apply_equation(equation, operands)

    closed = jax.make_jaxpr(fn)(*operands)
    return interpret(closed.jaxpr, [*closed.consts, *operands], apply)
