"""The state of the plain objects in a pytree, as part of a cache key.

A trace holds whatever a method read from its object at the time. So the key holds every attribute that the reachable
code names. One that it does not name, such as the last solution, may change without a new compilation.
"""

import dis
import functools
import hashlib
import sys
import types
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

# Their functions are taken to depend on their arguments alone.
_LIBRARIES = frozenset("equinox jax jaxlib lineax numpy odesolve optimistix scipy".split()) | sys.stdlib_module_names  # noqa: SIM905
# Code that names one of these can read any attribute.
_REFLECTIVE = frozenset({"__dict__", "__getattribute__", "asdict", "astuple", "attrgetter", "getattr", "vars"})
# Python calls these without naming them.
_IMPLICIT = frozenset(
    f"__{name}__"
    for name in "add array bool call float getattr getitem iter jax_array len matmul mul neg rmul sub truediv".split()  # noqa: SIM905
)
_BY_VALUE = (bool, int, float, complex, str, bytes, type(None), np.generic)


def codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """It and those nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes(constant)


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[frozenset[str], tuple[str, ...]]:
    """All the names that it reads, and the globals among them."""
    reads = [x for part in codes(code) for x in dis.get_instructions(part) if x.opcode in dis.hasname]
    names = frozenset(x.argval for x in reads if not x.opname.startswith("STORE"))
    return names, tuple(sorted({x.argval for x in reads if x.opname == "LOAD_GLOBAL"}))


def _is_library(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def is_plain_object(leaf: Any) -> bool:
    """Whether it is an instance of a user's class, or a method or `partial` that holds one."""
    kind = type(leaf)
    if kind is types.MethodType:
        return isinstance(leaf.__self__, type) or is_plain_object(leaf.__self__)
    if kind is functools.partial:
        return any(map(is_plain_object, (leaf.func, *leaf.args, *leaf.keywords.values())))
    return kind is not types.FunctionType and not _is_library(kind.__module__)


def _node_classes(structure: Any) -> Iterator[type]:
    if (data := structure.node_data()) is not None:
        yield from (kind for kind in data[0].__mro__ if not _is_library(kind.__module__))
    for child in structure.children():
        yield from _node_classes(child)


def fingerprint(structure: Any, leaves: list[Any], watched: list[Any]) -> Hashable:
    """JAX arrays go by identity, and are added to `watched`."""
    walk = _Walk(watched)
    methods = [x for kind in _node_classes(structure) for x in vars(kind).values() if isinstance(x, types.FunctionType)]
    for leaf in (*leaves, *methods):
        walk.token(leaf)
    return walk.state()


class _Walk:
    def __init__(self, watched: list[Any]) -> None:
        self.watched, self.names = watched, set(_IMPLICIT)
        self.places: dict[int, int] = {}
        self.found: list[tuple[Any, set[str]]] = []  # Each object, and which of its parts have been read.

    def token(self, x: Any) -> Any:
        if isinstance(x, _BY_VALUE):
            return type(x), repr(x)
        if isinstance(x, np.ndarray) and not x.dtype.hasobject:
            return x.dtype, x.shape, hashlib.sha1(x.tobytes(), usedforsecurity=False).digest()
        if isinstance(x, jax.Array):
            self.watched.append(x)
            return id(x)
        if (place := self.places.setdefault(id(x), len(self.found))) == len(self.found):
            self.found.append((x, set()))
        return None, place

    def state(self) -> Hashable:
        """A name found late may be an attribute of an object met early, so go round until no name is new."""
        tokens: list[Hashable] = []
        known = -1
        while known < len(self.names):
            known = len(self.names)
            for place, (x, read) in enumerate(self.found):
                if not read:
                    read.add("")
                    tokens.append((self._identity(x), *map(self.token, self._contents(x))))
                for name, value in self._attributes(x, read):
                    read.add(name)
                    tokens.append((place, name, self.token(value)))
        return tuple(tokens)

    def _identity(self, x: Any) -> Any:
        if isinstance(x, types.FunctionType) and not _is_library(x.__module__):
            return x.__code__
        if isinstance(x, types.MethodType | functools.partial) or not (callable(x) and _is_library(type(x).__module__)):
            return type(x)
        if type(x).__weakrefoffset__:
            self.watched.append(x)
        return id(x)

    def _contents(self, x: Any) -> list[Any]:
        """What it holds besides attributes."""
        if isinstance(x, types.FunctionType):
            return [] if _is_library(x.__module__) else self._reach(x)
        if isinstance(x, Mapping):
            return [*x.keys(), *x.values()]
        if isinstance(x, list | tuple | set | frozenset | deque | np.ndarray):
            return list(x.flat if isinstance(x, np.ndarray) else x)
        if isinstance(x, functools.partial):
            return [x.func, x.args, x.keywords]
        if isinstance(x, types.MethodType):
            return [x.__func__, x.__self__]
        return [getattr(x, name) for name in ("fget", "__func__", "__wrapped__") if _wraps(x, name)]

    def _reach(self, fn: types.FunctionType) -> list[Any]:
        names, used = _names(fn.__code__)
        self.names |= names
        cells = [cell.cell_contents for cell in fn.__closure__ or () if cell != types.CellType()]
        return [fn.__defaults__, fn.__kwdefaults__, *cells, *map(fn.__globals__.get, used)]

    def _attributes(self, x: Any, read: set[str]) -> list[tuple[str, Any]]:
        """Those that are named and not yet `read`. A library's object shows all, as its code is not followed."""
        is_class, is_module = isinstance(x, type), isinstance(x, types.ModuleType)
        if isinstance(x, types.FunctionType) or (is_module and _is_library(x.__name__)):
            return []
        kind = x if is_class else type(x)
        own = {} if is_class else getattr(x, "__dict__", {})
        shows_all = kind.__module__.startswith(("scipy", "equinox", "odesolve")) or not self.names.isdisjoint(
            _REFLECTIVE
        )
        pairs = [(name, own[name]) for name in own if name in self.names or (shows_all and not is_module)]
        for parent in (parent for parent in kind.__mro__ if not _is_library(parent.__module__)):
            for name in sorted(self.names.intersection(vars(parent))):
                value = vars(parent)[name]
                is_slot = isinstance(value, types.MemberDescriptorType)
                pairs.append((f"{parent.__name__}.{name}", getattr(x, name, None) if is_slot else value))
        return [pair for pair in pairs if pair[0] not in read]


def _wraps(x: Any, name: str) -> bool:
    return _is_library(type(x).__module__) and not isinstance(x, type | types.ModuleType) and hasattr(x, name)
