"""A filtered `jax.jit` whose cache never hashes or keeps a function that holds tracers."""

import functools
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from .._core.avals import mesh_of
from .._core.forking import history, require_xla
from .._core.garbage import without_collections
from .._core.kinds import is_array, is_traced
from .._core.materialise import materialise
from .._core.types import Leaves, PyTree
from .fingerprint import PLAIN, fingerprint, has_state, identity, is_framework

_CACHE_SIZE = 512
with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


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


class _Form:
    """Where the skeletons that differ only in their objects' state hold the user's code and data."""

    def __init__(self, skeleton: Skeleton) -> None:
        nodes = list(_nodes(skeleton.structure))
        self.classes = [kind for kind in dict.fromkeys(kind for kind, _ in nodes) if not is_framework(kind.__module__)]
        self.statics = [static for _, static in nodes if has_state(static)]
        self.places = [i for i, leaf in enumerate(skeleton.leaves) if has_state(leaf)]


# A form lasts as long as a key that holds it.
_forms: weakref.WeakValueDictionary[Any, _Form] = weakref.WeakValueDictionary()


def _nodes(structure: Any) -> Iterator[tuple[type, Any]]:
    if (data := structure.node_data()) is not None:
        yield data
    for child in structure.children():
        yield from _nodes(child)


def _token(leaf: Any, watched: list[Any]) -> Any:
    """Which object a leaf is, whatever its state."""
    kind = type(leaf)
    if kind is types.MethodType:
        return _token(leaf.__func__, watched), _token(leaf.__self__, watched)
    return identity(leaf, watched) if kind.__hash__ in (object.__hash__, None) else (kind, leaf)


def key_of(skeleton: Skeleton, watched: list[Any]) -> Hashable:
    """Equal for two skeletons that give the same trace, for as long as all that is added to `watched` lives."""
    tokens = [(type(x), x) if type(x) in PLAIN else _token(x, watched) for x in skeleton.leaves]
    form = _forms.get(key := (skeleton.structure, *tokens)) or _forms.setdefault(key, _Form(skeleton))
    roots = [skeleton.leaves[i] for i in form.places] + form.statics
    return form, fingerprint(roots, watched, form.classes) if roots or form.classes else None


def _shapes(arrays: Leaves) -> Hashable:
    return tuple(x.shape for x in arrays)


class _Entry:
    """The compiled function for one skeleton, which it holds only while a call is in progress."""

    def __init__(self, fn: Callable[..., PyTree]) -> None:
        current = self.current = threading.local()

        def flat(*arrays: Any) -> tuple[Leaves, Skeleton]:
            return split_arrays(fn(*current.skeleton.fill(arrays)))

        flat.__name__ = flat.__qualname__ = fn.__name__.lstrip("_")
        self.compiled = jax.jit(flat)
        self.watchers: list[weakref.ref[Any]] = []
        self._shapes_in_xla = set[Hashable]()  # Those for which a loop was left to XLA.

    def call(self, skeleton: Skeleton, arrays: Leaves) -> tuple[Leaves, Skeleton]:
        if history.is_cut_off and _shapes(arrays) in self._shapes_in_xla and is_eager():
            require_xla()
        outer, loops = getattr(self.current, "skeleton", None), history.loops
        self.current.skeleton = skeleton
        try:
            return self.compiled(*arrays)
        finally:
            self.current.skeleton = outer
            if history.loops != loops:
                self._shapes_in_xla.add(_shapes(arrays))

    @without_collections()
    def closes_over_tracers(self, skeleton: Skeleton, arrays: Leaves) -> bool:
        return is_traced(*jax.make_jaxpr(lambda *xs: self.call(skeleton, list(xs)))(*arrays).consts)


def is_eager() -> bool:
    """Whether the caller is under no transform at all."""
    if (state := get_opaque_trace_state()) == _UNTRACED:
        return True
    with jax.core.eval_context():
        return state == get_opaque_trace_state()


def is_staged() -> bool:
    """Whether the caller is being traced into a program, as by `jax.jit`."""
    return get_opaque_trace_state() != _UNTRACED and is_traced(materialise(np.False_))  # type: ignore[arg-type]


def _missing_mesh(arrays: Leaves) -> Any:
    """An explicit mesh that the arrays are on but that is not set. Constants need it, to join a sharded batch."""
    mesh = mesh_of([x for x in arrays if is_traced(x)]) if jax.sharding.get_abstract_mesh().empty else None
    return mesh if mesh is not None and mesh.are_all_axes_explicit else None


def cached_jit(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Compile `fn` with its array arguments traced and all other leaves static.

    An entry goes when any function in its key does. A call that closes over a tracer, or has no key, is compiled but
    not kept. A function is compiled for again once anything that it reads has changed.
    """
    cache: dict[Hashable, _Entry] = {}

    def remember(entry: _Entry, skeleton: Skeleton) -> None:
        watched: list[Any] = []
        key = key_of(skeleton, watched)  # Anew, since tracing may have changed something, as by filling a cache.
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
            entry = cache.get(key_of(skeleton, []))
        except Exception:  # A library's object may raise anything when it is hashed, compared or read.
            entry = _Entry(fn)
        if entry is None:
            entry = _Entry(fn)
            if not entry.closes_over_tracers(skeleton, arrays):
                remember(entry, skeleton)
        outputs, out_skeleton = entry.call(skeleton, arrays)
        return out_skeleton.fill(outputs)

    return call
