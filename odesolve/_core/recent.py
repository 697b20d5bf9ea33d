"""A dictionary that keeps what was used last."""

from collections.abc import Callable, Hashable
from typing import TypeVar

Value = TypeVar("Value")
_KEPT = 128


def remembered(cache: dict[Hashable, Value], key: Hashable, make: Callable[[], Value]) -> Value:
    """The least recently used entry makes room for a new one."""
    cache[key] = value = cache.pop(key, None) or make()
    if len(cache) > _KEPT:
        cache.pop(next(iter(cache.copy())), None)
    return value
