"""The primitives of a worker: a program that several threads run at once, each in all its lanes.

A worker claims members of a batch from a shared counter, and puts their results into the kernel's outputs. The result
of each primitive must be used, or it is dropped.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive

from . import arrays, flow
from .code import Code
from .elementwise import convert
from .graph import Node
from .memory import Index, lane_numbers
from .tiles import tile_of
from .values import I32, I64, Value, any_set, as_bits, constant, intrinsic, select, widened

NOBODY = np.iinfo(np.int32).max


def claim(wanted: Array) -> Array:
    """The number of a member that no one else has, or `NOBODY` if none is `wanted`. It may be beyond the last."""
    return _claim_p.bind(wanted)


def put(wanted: Array, member: Array, results: Sequence[Array]) -> Array:
    """Write a row of each of the kernel's outputs. Return `wanted`."""
    return _put_p.bind(wanted, member, *results)


def count_lanes(flag: Array) -> Array:
    """Of those that take part, and in which `flag` is set."""
    return _count_p.bind(jnp.asarray(flag))


def _scalar_primitive(name: str, dtype: Any) -> Primitive:
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda first, *_: first.update(dtype=np.dtype(dtype), weak_type=False))
    return primitive


_claim_p, _put_p = _scalar_primitive("odesolve_claim", I32), _scalar_primitive("odesolve_put", bool)
_count_p = _scalar_primitive("odesolve_count_lanes", I32)


def _flags(code: Code, flag: np.ndarray) -> Value:
    return flow.taking_part(widened(flag.item(), code.lanes))


def _bits(flags: Value) -> Value:
    return convert(flags, I64) if flags.width == 1 else as_bits(flags)


def emit_count(code: Code, _: Node, flag: np.ndarray) -> list[arrays.Array]:
    return [tile_of([convert(intrinsic("ctpop", _bits(_flags(code, flag))), I32)], ())]


def emit_claim(code: Code, _: Node, wanted: np.ndarray) -> list[arrays.Array]:
    flags = _flags(code, wanted)
    count = intrinsic("ctpop", _bits(flags))
    first = Value(code, code.define(f"atomicrmw add ptr %counter, {count.typed} monotonic"), I64)
    if code.lanes > 1:
        first = first + intrinsic("ctpop", _bits(flags) & ((constant(code, I64, 1) << lane_numbers(code)) - 1))
    return [tile_of([select(flags & (first < NOBODY), convert(first, I32), NOBODY)], ())]


def emit_put(
    code: Code, outputs: Sequence[arrays.Stored], _: Node, wanted: np.ndarray, member: np.ndarray, *rows: arrays.Array
) -> list[arrays.Array]:
    number = widened(convert(member.item(), I64), code.lanes)
    flags, place = _flags(code, wanted), Index(np.zeros((), int), tile_of([number], ()))
    for output in outputs:
        flags = flags & (number >= 0) & (number < output.shape[0])

    def write() -> list[Value]:
        with code.masked(flags):
            for output, row in zip(outputs, rows, strict=True):
                arrays.write(code, output, row, lambda rest: [place, *rest])
        return []

    flow.branch(any_set(flags), write, list)
    return [wanted]
