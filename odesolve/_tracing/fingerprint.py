"""Whether a function is still the same: what it can read, as part of a cache key.

A trace holds whatever the function read at the time. So the key holds every global, variable of a closure, default and
attribute that the user's reachable code names. What it does not name, such as the last solution, or only writes to,
such as a counter, may change without a new compilation. A library's code is not followed: the state of its objects is
what `pickle` would save.
"""

import enum
import functools
import marshal
import sys
import sysconfig
import types
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from .names import SPECIAL, names_in

# Their objects are never a user's model. Any other package's may be, even if it is installed.
_FRAMEWORKS = frozenset({"equinox", "jax", "jaxlib", "lineax", "numpy", "odesolve", "optimistix"})
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
# Code that names one of these can read any attribute.
_REFLECTIVE = frozenset({"__dict__", "__getattribute__", "asdict", "astuple", "attrgetter", "getattr", "vars"})
# A base class from any other library may read attributes that the user's code does not name.
_PLAIN_BASES = frozenset({"abc", "builtins", "collections.abc", eqx.Module.__module__, "typing"})
_METHODS = (types.FunctionType, property)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
# Where a library's wrapper, such as `jax.custom_vjp` or `property`, keeps what it was given.
_WRAPPED = ("__wrapped__", "fget", "func", "args", "keywords", "jvp", "fwd", "bwd")
PLAIN = frozenset({bool, bytes, complex, float, int, str, type(None)})
# A NumPy array of so many bytes is compared with a kept copy, which is quicker than hashing it.
_LARGE = 1024
_copies: dict[int, tuple[bytes, Any]] = {}

# What an object is, and what it holds besides the attributes that code names.
Opened = tuple[Any, Sequence[Any]]


class _Scope(NamedTuple):
    """The attributes of an object, a class or a module. Each is visited once code names it."""

    entries: Mapping[str, Any]
    is_own: bool  # If so, code that can read any attribute sees them all.
    visited: set[str]


class Same:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def identity(x: Any, watched: list[Any]) -> Hashable:
    """If it is an `id`, then `x` is added to `watched`, and a key that holds it is good only while `x` lives."""
    if not type(x).__weakrefoffset__:
        return Same(x)
    watched.append(x)
    return id(x)


@functools.cache
def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


@functools.cache
def _is_installed(module: str | None) -> bool:
    package = _package(module)
    path = getattr(sys.modules.get(package), "__file__", None)
    return package in _FRAMEWORKS or (path.startswith(_INSTALLED) if path else package in sys.stdlib_module_names)


@functools.cache
def is_framework(module: str | None) -> bool:
    """The standard library counts as one."""
    package = _package(module)
    return package in _FRAMEWORKS or (package in sys.stdlib_module_names and _is_installed(package))


def _home(x: Any) -> str | None:
    """A decorator gives a function the `__module__` of another, so its globals tell."""
    if type(x) is types.MethodType:
        return type(x.__self__).__module__
    if type(x) is functools.partial:
        return _home(x.func)
    return x.__globals__.get("__name__") if type(x) is types.FunctionType else type(x).__module__


def _contents(x: np.ndarray) -> bytes:
    """For a large array that has not changed, the same object as before. Python keeps its hash."""
    if x.nbytes < _LARGE:
        return x.tobytes()
    flat: Any = np.asarray(x).ravel("K").view(np.uint8)
    kept, _ = _copies.get(key := id(x), (b"", None))
    if len(kept) != len(flat) or not kept.startswith(flat):
        kept = flat.tobytes()
        _copies[key] = kept, weakref.ref(x, lambda _, copies=_copies: copies.pop(key, None))  # type: ignore[misc]
    return kept


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It is not yet bound.
        return None


def _attributes(x: Any) -> Mapping[str, Any]:
    slotted = [kind for kind in type(x).__mro__ if "__slots__" in vars(kind)]
    slots = [name for kind in slotted for name, y in vars(kind).items() if type(y) is types.MemberDescriptorType]
    own = getattr(x, "__dict__", {})
    return own | {name: getattr(x, name, None) for name in slots} if slots else own


def fingerprint(roots: list[Any], watched: list[Any], classes: Iterable[type] = (), sees_all: bool = False) -> Hashable:
    """What the `roots`, and instances of the `classes`, can read. If it `sees_all`, also what they can write."""
    walk = _Walk(roots, watched, sees_all)
    for kind in classes:
        walk.pending += walk.methods(kind)
    return walk.tokens()


def has_state(x: Any) -> bool:
    """Whether it is worth a fingerprint: it reaches the user's code or objects, or it is a library's mutable holder."""
    walk = _Walk([x], [], False)
    walk.tokens()
    return walk.has_met_user or isinstance(x, functools.partial | types.SimpleNamespace | set)


class _Walk:
    """It visits each object once. The packages of its roots count as the user's, beside whatever is not installed."""

    def __init__(self, roots: list[Any], watched: list[Any], sees_all: bool) -> None:
        self.roots, self.watched, self.sees_all = roots, watched, sees_all
        self.pending = list(roots)
        self.names: set[str] = set()  # The attributes that the user's code reads.
        self.scopes: dict[int, _Scope] = {}
        self.has_met_user = False

    def tokens(self) -> Hashable:
        """A name found late may be an attribute of an object met early, so go round until nothing is new."""
        tokens: list[Hashable] = []
        seen: dict[int, tuple[int, Any]] = {}  # It keeps each object alive, so that no `id` is used again.
        while True:
            for x in self.pending:
                if type(x) in PLAIN:
                    tokens.append(marshal.dumps(x, 2))  # Unlike `==`, it tells 0.0 from -0.0, and matches NaN.
                elif id(x) in seen:
                    tokens.append(seen[id(x)][0])
                else:
                    seen[id(x)] = len(seen), x
                    label, parts = _OPENERS.get(type(x), _Walk._other)(self, x)
                    tokens.append((label, len(parts)))
                    self.pending += parts
            self.pending = self._newly_named(tokens) if self.scopes else []
            if not self.pending:
                return tuple(tokens)

    def _newly_named(self, tokens: list[Hashable]) -> list[Any]:
        values: list[Any] = []
        shows_all = self.sees_all or not self.names.isdisjoint(_REFLECTIVE)
        for place, (scope, is_own, visited) in enumerate(self.scopes.values()):
            names = {x for x in scope if x[:2] != "__"} if shows_all and is_own else scope.keys() & self.names
            if new := sorted(names - visited):
                visited.update(new)
                tokens.append((place, *new))
                values += map(scope.get, new)
        return values

    def _add_scope(self, owner: Any, scope: Mapping[str, Any], is_own: bool) -> None:
        self.scopes.setdefault(id(owner), _Scope(scope, is_own, set()))

    def _is_users(self, module: str | None) -> bool:
        if is_framework(module):
            return False
        return not _is_installed(module) or any(_package(_home(x)) == _package(module) for x in self.roots)

    def _bases(self, kind: type) -> tuple[list[type], bool]:
        """The user's classes among it and its bases, and whether a library's base may read what they do not name."""
        bases = [x for x in kind.__mro__ if x.__module__ not in _PLAIN_BASES]
        own = [x for x in bases if self._is_users(x.__module__)]
        return own, len(own) < len(bases)

    def methods(self, kind: type) -> list[Any]:
        """The user's that can be called without being named: by Python, or by a library's base class."""
        found: list[Any] = []
        own, has_library_base = self._bases(kind)
        for base in own:
            self._add_scope(base, members := vars(base), not _is_installed(base.__module__))
            found += map(members.get, sorted(SPECIAL.intersection(members)))
            if has_library_base:
                found += [x for name, x in members.items() if name[:2] != "__" and type(x) in _METHODS]
        return found

    def _function(self, x: types.FunctionType) -> Opened:
        scope = x.__globals__
        if not self._is_users(scope.get("__name__")):
            return identity(x, self.watched), (vars(x).get("__wrapped__"),)
        names = names_in(x.__code__, self.sees_all)
        self.has_met_user = True
        self.names |= names.attributes
        if vars(x):
            self._add_scope(x, vars(x), True)
        parts = [x.__defaults__, x.__kwdefaults__, *map(scope.get, names.globals), *map(sys.modules.get, names.imports)]
        if x.__closure__:
            parts += [_cell_contents(x.__closure__[i]) for i in names.cells]
        return x.__code__, parts

    def _module(self, x: types.ModuleType) -> Opened:
        if not is_framework(x.__name__):
            self._add_scope(x, vars(x), not _is_installed(x.__name__))
        return x, ()

    def _sequence(self, x: Any) -> Opened:
        """A long table of numbers is read in one go."""
        if len(x) > 8 and PLAIN.issuperset(map(type, x)):
            return (type(x), marshal.dumps(tuple(x), 2)), ()
        return type(x), tuple(x)

    def _dict(self, x: Any) -> Opened:
        return type(x), (tuple(x), tuple(x.values()))

    def _array(self, x: np.ndarray) -> Opened:
        """One that cannot be written to need not be read, however large it is."""
        if x.dtype.hasobject:
            return x.shape, x.ravel().tolist()
        owner, form = x.base if isinstance(x.base, np.ndarray) else x, (x.dtype, x.shape, x.strides)
        if x.nbytes >= _LARGE and not (x.flags.writeable or owner.flags.writeable):
            return (form, identity(owner, self.watched), x.ctypes.data), ()
        return (form, _contents(x)), (x.mask,) if hasattr(x, "mask") else ()

    def _other(self, x: Any) -> Opened:
        kind = type(x)
        if isinstance(x, jax.Array):
            return identity(x, self.watched), ()
        if isinstance(x, type):
            constructors = [vars(base).get(name) for base in self._bases(x)[0] for name in _CONSTRUCTORS]
            return x, self.methods(x) + constructors
        if isinstance(x, np.ndarray):
            return self._array(x)
        if isinstance(x, np.generic):
            return (x.dtype, x.tobytes()), ()
        if isinstance(x, enum.Enum | float | int | str):
            return (kind, repr(x)), ()
        if isinstance(x, types.ModuleType):
            return self._module(x)
        if self._is_users(kind.__module__):
            return self._instance(x)
        if eqx.Module in kind.__mro__:
            return kind, tuple(vars(x).values())
        return self._of_library(x)

    def _instance(self, x: Any) -> Opened:
        self.has_met_user = True
        self._add_scope(x, attributes := _attributes(x), True)
        parts = self.methods(type(x))
        if self._bases(type(x))[1]:
            parts.append(attributes)
        if isinstance(x, dict | list | set | tuple):
            parts.append(dict(x) if isinstance(x, dict) else tuple(x))
        return type(x), parts

    def _of_library(self, x: Any) -> Opened:
        kind, attributes = type(x), getattr(x, "__dict__", ())
        wrapped = [getattr(x, name, None) for name in _WRAPPED if name in attributes or hasattr(kind, name)]
        if issubclass(kind, Iterator) or (callable(x) and _package(kind.__module__) in ("jax", "jaxlib")):
            return identity(x, self.watched), wrapped
        try:
            parts = x.__reduce_ex__(4)
        except Exception:  # A lock or a file raises `TypeError`, and a library what it likes.
            return identity(x, self.watched), wrapped
        if isinstance(parts, str):
            return parts, wrapped
        items = [list(part or ()) for part in parts[3:5]]
        return kind, [*wrapped, *parts[1:3], *items]


# The commonest types, which need no further tests.
_OPENERS: dict[type, Any] = {
    **dict.fromkeys((frozenset, list, set, tuple), _Walk._sequence),
    **dict.fromkeys((dict, types.MappingProxyType), _Walk._dict),
    **dict.fromkeys((np.ufunc, types.MemberDescriptorType), lambda _, x: (x, ())),
    functools.partial: lambda _, x: (functools.partial, (x.func, x.args, x.keywords)),
    np.ndarray: _Walk._array,
    types.FunctionType: _Walk._function,
    types.MethodType: lambda _, x: (types.MethodType, (x.__func__, x.__self__)),
    types.ModuleType: _Walk._module,
}
