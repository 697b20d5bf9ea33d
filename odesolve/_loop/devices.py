"""Dividing a batch among the devices of a partitioned program.

Left to XLA, all devices would agree in every step on whether any member is still running. In a `shard_map` each runs
its own members to their end, with no collective in the loop.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax

from .._core.trees import nbytes
from .._core.types import Leaves
from .batch import Level, Out

# Operands that the members share are copied to every device. Larger ones may be sharded because they do not fit.
_LARGEST_SHARED = 2**28

Bind = Callable[[Leaves, tuple[Level, ...]], Leaves]


def is_partitioned(axis_context: Any) -> bool:
    """Whether XLA will divide the program among devices. It may then put collectives in a loop."""
    mesh = getattr(axis_context, "mesh", None)
    return axis_context.num_devices > 1 if mesh is None else set(mesh.axis_names) != axis_context.manual_axes


def divisible_level(levels: Sequence[Level], candidates: Sequence[Level], mesh: Any, operands: Leaves) -> Level | None:
    """The outermost of the `candidates` that can be divided, if the sharding is left to XLA."""
    if mesh.size < 2 or not mesh.are_all_axes_auto or any(level.coupled or level.spmd_name for level in levels):
        return None
    for level in reversed(candidates):
        shared = [x for x, mapped in zip(operands, level.mapped, strict=True) if not mapped]
        if level.size and level.size % mesh.size == 0 and nbytes(shared) <= _LARGEST_SHARED:
            return level
    return None


def on_devices(
    bind: Bind, operands: Leaves, levels: tuple[Level, ...], out_avals: Leaves, mesh: Any, axes: Sequence[Any]
) -> Leaves:
    """The outputs of `bind`, with each level divided over its entry of `axes`, a tuple of the mesh's."""
    count = len(out_avals)
    local = tuple(
        dataclasses.replace(
            level, size=level.size // math.prod(mesh.shape[x] for x in names), mesh_axes=(), on_device=True
        )
        for level, names in zip(levels, axes, strict=True)
    )

    def spec(has_axis: Callable[[Level], bool]) -> Any:
        return jax.P(*reversed([names or None for level, names in zip(levels, axes, strict=True) if has_axis(level)]))

    def device(*arrays: Any) -> Leaves:
        outputs = bind(list(arrays), local)
        summed = [
            [x for level, names in zip(levels, axes, strict=True) for x in names if level.outputs[i] is Out.SUMMED]
            for i in range(count)
        ]
        return [lax.psum(x, tuple(names)) if names else x for x, names in zip(outputs, summed, strict=True)]

    in_specs = tuple(spec(lambda level, i=i: level.mapped[i]) for i in range(len(operands)))  # type: ignore[misc]
    out_specs = [spec(lambda level, i=i: level.outputs[i] is Out.MAPPED) for i in range(count)]  # type: ignore[misc]
    mapped = jax.shard_map(device, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    if mesh.are_all_axes_auto:
        return mapped(*operands)
    outputs = mapped(
        *(jax.sharding.reshard(x, jax.NamedSharding(mesh, p)) for x, p in zip(operands, in_specs, strict=True))
    )
    return [
        jax.sharding.reshard(x, jax.NamedSharding(mesh, aval.sharding.spec))
        for x, aval in zip(outputs, out_avals, strict=True)
    ]


@contextlib.contextmanager
def as_traced(context: Any, mesh: Any) -> Iterator[Any]:
    """A lowering context that hides the `shard_map` of `on_devices` from a program that was traced outside it."""
    mesh = mesh or jax.sharding.AbstractMesh((), ())

    def retyped(avals: Leaves) -> Leaves:
        return [x.update(sharding=jax.NamedSharding(mesh, x.sharding.spec)) for x in avals]

    with jax.sharding.use_abstract_mesh(mesh):
        yield context.replace(avals_in=retyped(context.avals_in), avals_out=retyped(context.avals_out))
