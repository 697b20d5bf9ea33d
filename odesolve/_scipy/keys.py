"""Keys for the caches of compiled programs, which go by value."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from .._core.trees import is_array
from .arguments import NAMED_SOLVERS

Value = TypeVar("Value")
_KEPT = 128
_NAMED = frozenset(map(id, NAMED_SOLVERS))


class Same:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def _of_leaf(x: Any) -> Hashable:
    if is_array(x):
        return x.dtype, x.shape, np.asarray(x).tobytes()
    return (type(x), x) if isinstance(x, Hashable) else Same(x)


def key_of(tree: Any) -> Hashable:
    if tree is None or id(tree) in _NAMED:
        return id(tree)
    leaves, structure = jax.tree.flatten(tree)
    return structure, *map(_of_leaf, leaves)


def remembered(cache: dict[Hashable, Value], key: Hashable, make: Callable[[], Value]) -> Value:
    """The least recently used entry makes room for a new one."""
    cache[key] = value = cache.pop(key, None) or make()
    if len(cache) > _KEPT:
        cache.pop(next(iter(cache.copy())), None)
    return value
