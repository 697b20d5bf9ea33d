"""Batching. Each `vmap` is recorded as a `Level`, and applied when the loop is lowered.

The members then run in lockstep: all control flow is shared, and a member that is done is masked.
So a checkpoint is one contiguous write, and no `select` ever spans a whole buffer.
"""

import enum
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import unmapped_aval

from .._core.trees import planned
from .._core.types import Leaves, Mask, Scalar
from .._native.workers import count_lanes
from .gather import everyones
from .program import Program


class Out(enum.Enum):
    """How an output relates to the members of a level."""

    MAPPED = enum.auto()
    SHARED = enum.auto()
    SUMMED = enum.auto()


@dataclass(frozen=True)
class Level:
    """One `vmap`. Its axis leads in the operands that it maps, ahead of those of inner levels."""

    size: int
    name: Hashable
    coupled: bool  # Whether the program communicates over this axis.
    spmd_name: Any
    mapped: Mask
    outputs: tuple[Out, ...]
    mesh_axes: tuple[Hashable, ...] = ()  # Those of an explicit mesh over which it is sharded.
    mesh: Any = None
    on_device: bool = False  # Whether it is one device's share of a batch.

    def stacked(self, aval: Any) -> Any:
        if self.mesh_axes:
            aval = aval.update(sharding=jax.NamedSharding(self.mesh, aval.sharding.spec))
        return unmapped_aval(self.size, 0, aval, self.mesh_axes or None)


def steps_apart(program: Program, level: Level) -> bool:
    """Whether the level's members take their own steps. Otherwise it maps tangents or cotangents alone."""
    return any(level.mapped[: len(jax.tree.leaves(program.avals))])


@dataclass(frozen=True)
class Batch:
    """The levels, innermost first, as the code for one member sees them."""

    levels: tuple[Level, ...] = ()
    lanes: int = 1  # Of a native worker, if they step together.
    is_worker: bool = False  # Whether it is a part of a batch, which has other parts on other threads.
    is_member: Scalar = True  # A lane with no member of its own repeats another.

    def __bool__(self) -> bool:
        return bool(self.levels) or self.lanes > 1

    @property
    def size(self) -> int:
        """For planning: see `planned`."""
        return self.lanes * math.prod(planned(level.size) for level in self.levels)

    def any(self, flag: Scalar, *, coupled_only: bool = False) -> Scalar:
        """Whether `flag` is set for any member."""
        for level in self.levels:
            if level.coupled or not coupled_only:
                flag = jnp.any(everyones(flag, level))
        return count_lanes(flag) > 0 if self.lanes > 1 and not coupled_only else flag

    def least(self, value: Scalar) -> Scalar:
        for level in self.levels:
            value = jnp.min(everyones(value, level), initial=jnp.inf)
        return value

    def lift(self, fn: Callable[..., Sequence[Leaves]]) -> Callable[..., Sequence[Leaves]]:
        """Map a function from lists of operands to lists of outputs over every level."""
        for level in self.levels:
            fn = _lift(fn, level)
        return fn


def _lift(fn: Callable[..., Sequence[Leaves]], level: Level) -> Callable[..., Sequence[Leaves]]:
    in_axes = [0 if flag else None for flag in level.mapped]

    def collect(x: Any, how: Out) -> Any:
        if x is None or how is Out.MAPPED:
            return x
        if how is Out.SUMMED:
            return jnp.sum(x, axis=0)
        # Taking one member, rather than `out_axes=None`, also counts the output's cotangent once.
        return lax.index_in_dim(x, 0, keepdims=False) if planned(level.size) else jnp.zeros(x.shape[1:], x.dtype)

    def lifted(*groups: Leaves) -> list[Leaves]:
        mapped = jax.vmap(
            fn, (in_axes,) * len(groups), axis_name=level.name, axis_size=level.size, spmd_axis_name=level.spmd_name
        )
        results = mapped(*(list(group) for group in groups))
        return [[collect(x, how) for x, how in zip(group, level.outputs, strict=True)] for group in results]

    return lifted
