"""A filtered `jax.jit` whose cache never hashes or keeps a function that holds tracers."""

import functools
import threading
import types
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from .._core.avals import mesh_of
from .._core.materialise import materialise
from .._core.trees import is_array, is_traced
from .._core.types import Leaves, PyTree
from .fingerprint import fingerprint

_CACHE_SIZE = 512
with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()
_PLAIN = frozenset({bool, int, float, complex, str, type(None)})


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Skeleton:
    """What is left of a pytree without its arrays."""

    structure: Any
    leaves: tuple[Any, ...]

    def fill(self, arrays: Leaves) -> PyTree:
        new = iter(arrays)
        return self.structure.unflatten([next(new) if x is None else x for x in self.leaves])


def split_arrays(tree: PyTree, is_dynamic: Callable[[Any], bool] = is_array) -> tuple[Leaves, Skeleton]:
    leaves, structure = jax.tree.flatten(tree)
    static = tuple([None if is_dynamic(x) else x for x in leaves])
    return [x for x, kept in zip(leaves, static, strict=True) if kept is None], Skeleton(structure, static)


def _token(leaf: Any, watched: list[Any]) -> Any:
    """Stand in for a static leaf in a cache key. Objects that go by identity are added to `watched`."""
    kind = type(leaf)
    if kind is types.MethodType:
        return _token(leaf.__func__, watched), _token(leaf.__self__, watched)
    if kind.__hash__ is object.__hash__ and kind.__weakrefoffset__:
        watched.append(leaf)
        return id(leaf)
    return kind, leaf


def _key(skeleton: Skeleton, watched: list[Any]) -> Any:
    structure, leaves = skeleton.structure, skeleton.leaves
    state = fingerprint(structure, [x for x in leaves if type(x) not in _PLAIN], watched)
    return structure, state, *[(type(x), x) if type(x) in _PLAIN else _token(x, watched) for x in leaves]


class _Entry:
    """The compiled function for one skeleton, which it holds only while a call is in progress."""

    def __init__(self, fn: Callable[..., PyTree]) -> None:
        current = self.current = threading.local()

        def flat(*arrays: Any) -> tuple[Leaves, Skeleton]:
            return split_arrays(fn(*current.skeleton.fill(arrays)))

        flat.__name__ = flat.__qualname__ = fn.__name__.lstrip("_")
        self.compiled = jax.jit(flat)
        self.watchers: list[weakref.ref[Any]] = []

    def call(self, skeleton: Skeleton, arrays: Leaves) -> tuple[Leaves, Skeleton]:
        outer = getattr(self.current, "skeleton", None)
        self.current.skeleton = skeleton
        try:
            return self.compiled(*arrays)
        finally:
            self.current.skeleton = outer

    def closes_over_tracers(self, skeleton: Skeleton, arrays: Leaves) -> bool:
        return is_traced(*jax.make_jaxpr(lambda *xs: self.call(skeleton, list(xs)))(*arrays).consts)


def is_staged() -> bool:
    """Whether the caller is being traced into a program, as by `jax.jit`."""
    return get_opaque_trace_state() != _UNTRACED and is_traced(materialise(np.False_))  # type: ignore[arg-type]


def _missing_mesh(arrays: Leaves) -> Any:
    """An explicit mesh that the arrays are on but that is not set. Constants need it, to join a sharded batch."""
    mesh = mesh_of([x for x in arrays if is_traced(x)]) if jax.sharding.get_abstract_mesh().empty else None
    return mesh if mesh is not None and mesh.are_all_axes_explicit else None


def cached_jit(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Compile `fn` with its array arguments traced and all other leaves static.

    An entry goes when any function in its key does. A call that has an unhashable leaf, or closes over a tracer, is
    compiled but not kept. A plain object that has changed is compiled for again.
    """
    cache: dict[Hashable, _Entry] = {}

    def remember(entry: _Entry, skeleton: Skeleton) -> None:
        watched: list[Any] = []
        key = _key(skeleton, watched)  # Anew, since a method may have changed its object, as by counting its calls.
        if len(cache) >= _CACHE_SIZE:
            cache.pop(next(iter(cache.copy())), None)
        entry.watchers = [weakref.ref(x, lambda _: cache.pop(key, None)) for x in watched]
        cache[key] = entry

    @functools.wraps(fn)
    def call(*args: PyTree) -> PyTree:
        arrays, skeleton = split_arrays(args)
        if is_traced(*arrays) and (mesh := _missing_mesh(arrays)) is not None:
            with jax.sharding.use_abstract_mesh(mesh):
                return call(*args)
        try:
            entry = cache.get(_key(skeleton, []))
        except TypeError:
            entry = _Entry(fn)
        if entry is None:
            entry = _Entry(fn)
            if not entry.closes_over_tracers(skeleton, arrays):
                remember(entry, skeleton)
        outputs, out_skeleton = entry.call(skeleton, arrays)
        return out_skeleton.fill(outputs)

    return call
