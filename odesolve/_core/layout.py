"""A user's pytree state as a few arrays, so that the work per step does not grow with its leaves."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .avals import avals_of
from .types import Packed, PyTree

# Above this size, joining a leaf to others costs more in copies than it saves in operations.
_LARGEST_JOINED_LEAF = 1024


def _can_join(aval: Any) -> bool:
    is_key = jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
    return aval.size <= _LARGEST_JOINED_LEAF and not is_key and not any(aval.sharding.spec)


@dataclass(frozen=True)
class Layout:
    """Small leaves of one dtype share a vector. Any other leaf keeps its own shape and sharding."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tree: PyTree) -> "Layout":
        leaves, structure = jax.tree.flatten(tree)
        groups: dict[Any, list[int]] = defaultdict(list)
        for i, leaf in enumerate(leaves):
            groups[str(leaf.dtype) if _can_join(avals_of(leaf)) else i].append(i)
        return cls(structure, tuple(leaf.shape for leaf in leaves), tuple(map(tuple, groups.values())))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def pack(self, tree: PyTree) -> Packed:
        leaves = self.structure.flatten_up_to(tree)
        return [
            leaves[group[0]] if len(group) == 1 else jnp.concatenate([jnp.ravel(leaves[i]) for i in group])
            for group in self.groups
        ]

    def unpack(self, packed: Packed) -> PyTree:
        leaves: list[Any] = [None] * len(self.shapes)
        for group, array in zip(self.groups, packed, strict=True):
            sizes = [math.prod(self.shapes[i]) for i in group]
            pieces = [array] if len(group) == 1 else lax.split(array, sizes)
            for i, piece in zip(group, pieces, strict=True):
                leaves[i] = piece.reshape(self.shapes[i])
        return self.structure.unflatten(leaves)
