"""The state of the plain objects in a pytree, as part of a cache key.

A trace holds whatever a method read from its object at the time. So the key holds every attribute that the user's
reachable code names. One that it does not name, such as the last solution, may change without a new compilation. A
library's code is not followed: the state of its objects is what `pickle` would save.
"""

import dis
import enum
import functools
import hashlib
import sys
import sysconfig
import types
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

# Their objects are never a user's model. Any other package's may be, even if it is installed.
_FRAMEWORKS = frozenset({"equinox", "jax", "jaxlib", "lineax", "numpy", "odesolve", "optimistix"})
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
# Code that names one of these can read any attribute.
_REFLECTIVE = frozenset({"__dict__", "__getattribute__", "asdict", "astuple", "attrgetter", "getattr", "vars"})
# Python calls special methods without naming them, but a field has no use for these.
_IRRELEVANT = frozenset({"__init__", "__new__", "__post_init__", "__check_init__", "__repr__", "__str__"})
# A base class from any other library may read attributes that the user's code does not name.
_PLAIN_BASES = frozenset({"abc", "builtins", "typing"})
_BY_VALUE = (bool, int, float, complex, str, bytes, type(None), np.generic, enum.Enum)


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


def _package(x: Any) -> str:
    """That of a class, function or module."""
    return str(x.__name__ if isinstance(x, types.ModuleType) else x.__module__).partition(".")[0]


@functools.cache
def _is_installed(package: str) -> bool:
    path = getattr(sys.modules.get(package), "__file__", None)
    return package in _FRAMEWORKS or (path.startswith(_INSTALLED) if path else package in sys.stdlib_module_names)


def _is_model(x: Any) -> bool:
    package = _package(type(x))
    return package not in _FRAMEWORKS and not (package in sys.stdlib_module_names and _is_installed(package))


def _models(leaf: Any) -> list[Any]:
    """The plain objects that it is, is bound to, or closes over."""
    kind = type(leaf)
    if kind is types.FunctionType:
        return [x for x in _closed_over(leaf) if _is_model(x) and not isinstance(x, eqx.Module)]
    if kind is types.MethodType:
        return [leaf.__self__]
    if kind is functools.partial:
        return [x for part in (leaf.func, *leaf.args, *leaf.keywords.values()) for x in _models(part)]
    return [leaf] if _is_model(leaf) else []


def _closed_over(fn: types.FunctionType) -> Iterator[Any]:
    for cell in fn.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # It is not yet bound.
            continue


def _node_classes(structure: Any) -> Iterator[type]:
    if (data := structure.node_data()) is not None:
        yield from data[0].__mro__
    for child in structure.children():
        yield from _node_classes(child)


def fingerprint(structure: Any, leaves: list[Any], watched: list[Any]) -> Hashable:
    """`None` if it has no plain object. What goes by identity, as JAX's arrays do, is added to `watched`."""
    if not (models := [x for leaf in leaves for x in _models(leaf)]):
        return None
    walk = _Walk({_package(type(x)) for x in models} - _FRAMEWORKS, watched)
    members = [x for kind in _node_classes(structure) if walk.is_users(kind) for x in vars(kind).items()]
    for x in (*leaves, *(x for name, x in members if isinstance(x, types.FunctionType) and name not in _IRRELEVANT)):
        walk.token(x)
    return walk.state()


class _Walk:
    """`packages` count as the user's, beside whatever is not installed."""

    def __init__(self, packages: set[str], watched: list[Any]) -> None:
        self.packages, self.watched = packages - {"builtins"}, watched
        self.names: set[str] = set()
        self.places: dict[int, int] = {}
        self.found: list[tuple[Any, set[str]]] = []  # Each object, and which of its parts have been read.

    def is_users(self, x: Any) -> bool:
        return (package := _package(x)) in self.packages or not _is_installed(package)

    def token(self, x: Any) -> Any:
        if isinstance(x, _BY_VALUE):
            return type(x), repr(x)
        if isinstance(x, np.ndarray) and not x.dtype.hasobject:
            return x.dtype, x.shape, hashlib.sha1(x.tobytes(), usedforsecurity=False).digest()
        if isinstance(x, jax.Array):
            return self._identity(x)
        if (place := self.places.setdefault(id(x), len(self.found))) == len(self.found):
            self.found.append((x, set()))
        return None, place

    def state(self) -> Hashable:
        """A name found late may be an attribute of an object met early, so go round until no name is new."""
        tokens: list[Any] = []
        known = -1
        while known < len(self.names):
            known = len(self.names)
            for place, (x, read) in enumerate(self.found):
                if not read:
                    read.add("")
                    label, contents = self._opened(x)
                    tokens.append((label, *map(self.token, contents)))
                for name, value in [pair for pair in self._attributes(x) if pair[0] not in read]:
                    read.add(name)
                    tokens.append((place, name, self.token(value)))
        return tuple(tokens)

    def _identity(self, x: Any) -> int:
        if type(x).__weakrefoffset__:
            self.watched.append(x)
        return id(x)

    def _opened(self, x: Any) -> tuple[Any, list[Any]]:
        """What it is, and what it holds besides the user's attributes."""
        if isinstance(x, types.FunctionType) and self.is_users(x):
            names, used = _names(x.__code__)
            self.names |= names
            return x.__code__, [x.__defaults__, x.__kwdefaults__, *_closed_over(x), *map(x.__globals__.get, used)]
        if isinstance(x, type | types.ModuleType):
            return self._identity(x), []
        if isinstance(x, Mapping):
            return type(x), [*x.keys(), *x.values()]
        if isinstance(x, list | tuple | set | frozenset):
            return type(x), list(x)
        if self.is_users(type(x)):
            return type(x), []
        if isinstance(x, types.MethodType):
            return type(x), [x.__func__, x.__self__]
        wrapped = [getattr(x, name) for name in ("fget", "func", "__wrapped__") if name in dir(x)]
        if isinstance(x, types.FunctionType) or (callable(x) and _package(type(x)) in ("jax", "jaxlib")):
            return self._identity(x), [*wrapped, getattr(x, "args", None), getattr(x, "keywords", None)]
        return self._pickled(x, wrapped)

    def _pickled(self, x: Any, wrapped: list[Any]) -> tuple[Any, list[Any]]:
        try:
            parts = x.__reduce_ex__(4)
        except Exception:  # A lock or a file raises `TypeError`, and a library what it likes.
            return self._identity(x), wrapped
        if isinstance(parts, str):
            return parts, wrapped
        return type(x), [*wrapped, *(list(part) if isinstance(part, Iterator) else part for part in parts[1:5])]

    def _attributes(self, x: Any) -> Iterator[tuple[str, Any]]:
        """Those of the user's object, class or module that the code names."""
        is_instance = not isinstance(x, type | types.ModuleType)
        if not self.is_users(type(x) if is_instance else x):
            return
        shows_all = is_instance and not self.names.isdisjoint(_REFLECTIVE)
        parents = (x if isinstance(x, type) else type(x)).__mro__
        shows_all |= is_instance and not all(self.is_users(kind) or _package(kind) in _PLAIN_BASES for kind in parents)
        if not isinstance(x, type):
            yield from (pair for pair in getattr(x, "__dict__", {}).items() if shows_all or pair[0] in self.names)
        for parent in filter(self.is_users, parents):
            for name, value in vars(parent).items():
                is_special = name.startswith("__") and isinstance(value, types.FunctionType)
                if isinstance(value, types.MemberDescriptorType) and is_instance and (shows_all or name in self.names):
                    yield name, getattr(x, name, None)
                elif name in self.names or (is_special and is_instance and name not in _IRRELEVANT):
                    yield f"{parent.__name__}.{name}", value
