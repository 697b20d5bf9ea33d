"""The primitives of a worker: a program that several threads run at once, each in all its lanes.

A worker claims members of a batch from a shared counter, and puts their results into the kernel's outputs. The result
of each primitive must be used, or it is dropped.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching

from . import arrays, flow
from .code import Code
from .elementwise import convert
from .graph import Node
from .memory import Index, lane_numbers
from .tiles import tile_of
from .translate import part_dtypes
from .values import I32, I64, Element, Value, any_set, as_bits, constant, intrinsic, select, widened

NOBODY = np.iinfo(np.int32).max


class Rows(NamedTuple):
    """What is special about a worker's outputs, which otherwise have a whole row for each member."""

    pooled: Sequence[bool] = ()  # Flags those that are the same in all lanes, and have one row for them.
    used: Mapping[int, int] = {}  # For one of which only the first entries are written, the one that counts them.


def claim(wanted: Array) -> Array:
    """The number of a member that no one else has, or `NOBODY` if none is `wanted`. It may be beyond the last."""
    return _claim_p.bind(wanted)


def put(wanted: Array, member: Array, results: Sequence[Array], rows: Rows) -> Array:
    """Write a row of each of the kernel's outputs. Return `wanted`."""
    return _put_p.bind(wanted, member, *results, pooled=tuple(rows.pooled), used=tuple(rows.used.items()))


def sum_lanes(x: Array) -> Array:
    """Over all of them, which must all take part."""
    return _sum_p.bind(x)


def count_lanes(flag: Array) -> Array:
    """Of those that take part, and in which `flag` is set."""
    return _count_p.bind(jnp.asarray(flag))


def _scalar_primitive(name: str, dtype: Any) -> Primitive:
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda first, *_, **__: first.update(dtype=np.dtype(dtype), weak_type=False))
    return primitive


_claim_p, _put_p = _scalar_primitive("odesolve_claim", I32), _scalar_primitive("odesolve_put", bool)
_count_p = _scalar_primitive("odesolve_count_lanes", I32)
_sum_p = Primitive("odesolve_sum_lanes")
_sum_p.def_abstract_eval(lambda aval: aval)
batching.defvectorized(_sum_p)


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


def _write_first(code: Code, output: arrays.Stored, place: Index, row: arrays.Array, count: Value) -> None:
    source, size = arrays.addressable(code, row), row.shape[0]

    def turn(i: Value) -> list[Value]:
        first = Index(np.zeros((), int), tile_of([i], ()))
        entry = arrays.Formula(
            row.shape[1:], output.storage.dtype, True, lambda x: arrays.at(code, source, [first, *x])
        )
        arrays.write(code, output, entry, lambda rest: [place, first, *rest])
        return [i + 1]

    flow.loop(
        code, [constant(code, I64, 0)], lambda i: flow.any_lane((i[0] < count) & (i[0] < size)), lambda i: turn(*i)
    )


def emit_put(
    code: Code,
    outputs: Sequence[arrays.Stored],
    node: Node,
    wanted: np.ndarray,
    member: np.ndarray,
    *rows: arrays.Array,
) -> list[arrays.Array]:
    # The result that each belongs to, as a complex number has two.
    owners = [i for i, aval in enumerate(node.params["avals"][2:]) for _ in part_dtypes(aval)]
    pooled, used = set(itertools.compress(itertools.count(), node.params["pooled"])), dict(node.params["used"])
    number = widened(convert(member.item(), I64), code.lanes)
    flags, place = _flags(code, wanted), Index(np.zeros((), int), tile_of([number], ()))
    for owner, output in zip(owners, outputs, strict=True):
        flags = flags & (number >= 0) & (number < output.shape[0] * (code.lanes if owner in pooled else 1))

    def write() -> list[Value]:
        for owner, output, row, x in zip(owners, outputs, rows, node.inputs[2:], strict=True):
            if owner in pooled:
                assert not x.is_varying
                group = Index(np.zeros((), int), tile_of([Element(number, 0) >> (code.lanes - 1).bit_length()], ()))
                arrays.write(code, output, row, lambda rest, group=group: [group, *rest])  # type: ignore[misc]
                continue
            with code.masked(flags):
                if owner in used:
                    count = arrays.whole(code, rows[owners.index(used[owner])]).item()
                    _write_first(code, output, place, row, convert(count, I64))
                else:
                    arrays.write(code, output, row, lambda rest: [place, *rest])
        return []

    flow.branch(any_set(flags), write, list)
    return [wanted]
