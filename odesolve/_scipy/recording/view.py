"""The world outside a recorded function, as it sees it.

It runs as a copy, and so do the Python functions that it calls. Their globals, closures and arguments are copies or
stand-ins too. So `np.zeros` and `math.exp` can be recorded, and no placeholder can leak into the user's objects.
"""

import builtins
import collections
import contextlib
import copy
import dis
import enum
import functools
import operator
import sys
import types
from collections.abc import Callable, ItemsView, Iterator, KeysView, Sequence, ValuesView
from typing import Any

import jax
import numpy as np

from ..._tracing.names import codes
from . import operations
from .builtins import REFUSED, REPLACED, WITH_VIEW, import_module
from .graph import SideEffectError
from .libraries import LIBRARIES, Foreign, home_of
from .paths import Recording
from .values import Array, Scalar, StandIn

_NUMBERS = frozenset({bool, complex, float, int, np.float64})
_PLAIN = _NUMBERS | {Array, Scalar, bytes, frozenset, range, slice, str, type(None), type(...)}
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
# These parts of the standard library only compute, and can do so with placeholders.
_PURE = frozenset(
    """
    _bisect _functools _operator abc bisect builtins collections copy enum fractions functools itertools numbers
    operator types typing
    """.split()  # noqa: SIM905
)
_READING = frozenset("__contains__ __getitem__ __iter__ __len__ copy count get index items keys values".split())  # noqa: SIM905
_FORWARDED = (
    "abs add bool call contains getitem iter len matmul mul neg pow radd rmatmul rmul rsub rtruediv sub truediv"
)


@functools.lru_cache(1024)
def _survey(code: types.CodeType) -> tuple[frozenset[Any], bool]:
    """The numbers that it holds, and whether it has a handler. That of a `with` does not count."""
    numbers = frozenset(x for inner in codes(code) for x in inner.co_consts if type(x) in (int, float))
    names = [x.opname for inner in codes(code) if inner.co_exceptiontable for x in dis.get_instructions(inner)]
    return numbers, names.count("PUSH_EXC_INFO") > names.count("WITH_EXCEPT_START")


class _Globals(dict[str, Any]):
    """Each is looked up when it is first read."""

    def __init__(self, original: dict[str, Any], view: "View") -> None:
        self.original, self._view = original, view
        self.seen = {"__builtins__": {"__import__": functools.partial(import_module, view)}}
        self.update(self.seen)

    def __missing__(self, name: str) -> Any:
        source = self.original if name in self.original else vars(builtins)
        value = self[name] = self.seen[name] = self._view.outer(source[name])
        return value


class _Object(StandIn):
    """An instance or a class of the user's, which can be read but not changed."""

    __slots__ = ("_original", "_view")

    def __init__(self, original: Any, view: "View") -> None:
        object.__setattr__(self, "_original", original)
        object.__setattr__(self, "_view", view)

    __class__ = property(lambda self: type(self._original))

    def __getattr__(self, name: str) -> Any:
        original, view = self._original, self._view
        if type(found := getattr(type(original), name, None)) is property and not isinstance(original, type):
            return view(found.fget)(self)
        return view(getattr(original, name))

    def __setattr__(self, name: str, *_: Any) -> None:
        self._view.recording.refuse(f"changes a `{type(self._original).__name__}` outside itself", SideEffectError)

    __delattr__ = __delitem__ = __setitem__ = __setattr__

    def __eq__(self, other: object) -> bool:
        return self._original == operations.revealed(other)

    def __hash__(self) -> int:
        return hash(self._original)

    def _special(self, name: str, *args: Any, **options: Any) -> Any:
        if isinstance(self._original, type) and name == "__call__":
            return self._original(*args, **options)
        if not hasattr(type(self._original), name):
            return bool(self._original) if name == "__bool__" else NotImplemented
        return self.__getattr__(name)(*args, **options)


for _name in (f"__{x}__" for x in _FORWARDED.split()):
    setattr(_Object, _name, functools.partialmethod(_Object._special, _name))


class View:
    """Call it for the stand-in of any object. It serves one run."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._made: dict[int, tuple[Any, Any]] = {}
        self._scopes: dict[int, _Globals] = {}
        self._watched: list[tuple[Callable[[], Any], list[Any]]] = []

    def __call__(self, x: Any) -> Any:
        if type(x) in _PLAIN:
            return x
        if (pair := self._made.get(id(x))) is None:
            pair = self._made[id(x)] = x, self._stand_in(x)
        return pair[1]

    def outer(self, x: Any) -> Any:
        """Of a global or a variable of a closure, which another function could change."""
        self.recording.reads_outside |= type(x) in _NUMBERS
        return self(x)

    def made(self, x: Any) -> Any:
        """Of what a library's function has just returned."""
        return x if type(x) in (list, tuple, dict) else self(x)

    def close(self) -> None:
        """Refuse a function that has changed a copy. Without their cycles, the copies need no collector."""
        pairs: list[Any] = [(list(x.values()), x.seen.values()) for x in self._scopes.values()]
        pairs += [(read(), before) for read, before in self._watched]
        for scope in self._scopes.values():
            scope.clear()
            scope.seen = {}
        self._made, self._scopes, self._watched = {}, {}, []
        for now, before in pairs:
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                self.recording.refuse("changes a variable outside itself, such as a counter or a log", SideEffectError)

    def _watch(self, read: Callable[[], Any]) -> None:
        self._watched.append((read, list(read())))

    def _stand_in(self, x: Any) -> Any:
        cls = type(x)
        if cls is types.FunctionType:
            return self._by_home(x)
        if cls is types.ModuleType and x.__name__ in LIBRARIES:
            return Foreign(x, self)
        if cls is np.ufunc:
            return Foreign(x, self)
        if cls is tuple:
            return tuple(map(self, x))
        if isinstance(x, np.generic | np.dtype | enum.Enum | StandIn) and not isinstance(x, np.void):
            return x
        if isinstance(x, jax.Array) or (cls is np.ndarray and x.dtype.kind in "biufc"):
            if type(array := operations.own(self.recording, x)) is Array:
                array.is_outside = self.recording.reads_outside = True
            return array
        if isinstance(x, Iterator):
            self.recording.refuse("reads an iterator outside itself", SideEffectError)
        if cls in (*_MAPPINGS, list, set, collections.deque):
            return self._container(x)
        return self._callable(x) if callable(x) else self._by_home(x)

    def _container(self, x: Any) -> Any:
        self._made[id(x)], self.recording.reads_outside = (x, own := copy.copy(x)), True
        for key, value in x.items() if type(x) in _MAPPINGS else () if type(x) is set else enumerate(x):
            if type(value) not in _PLAIN:
                own[key] = self(value)
        self._watch(own.values if type(x) in _MAPPINGS else lambda: own)
        return own

    def _callable(self, x: Any) -> Any:
        cls = type(x)
        if cls in (type, types.BuiltinFunctionType) and x in REPLACED:
            return REPLACED[x]
        if cls is type and x in WITH_VIEW:
            return functools.partial(WITH_VIEW[x], self)
        if cls is functools.partial:
            return functools.partial(self(x.func), *self(x.args), **{k: self(v) for k, v in x.keywords.items()})
        if cls is types.MethodType and type(self(x.__self__)) is _Object:
            return types.MethodType(self(x.__func__), self(x.__self__))
        if cls is np.vectorize:
            return self(np.vectorize)(self(x.pyfunc), x.otypes)
        if cls.__name__ in ("_lru_cache_wrapper", "CPUDispatcher"):  # The second is numba's.
            return self(x.__wrapped__)
        return self._by_home(x)

    def _by_home(self, x: Any) -> Any:
        is_function = type(x) is types.FunctionType
        # A decorator gives a function the module of another, and `lambdify` gives it none.
        home = (x.__globals__.get("__name__", "") if is_function else home_of(x)).partition(".")[0]
        if isinstance(x, type) and (issubclass(x, BaseException) or home in _PURE):
            return x
        if home in LIBRARIES:
            self.recording.reads_outside |= not (callable(x) or isinstance(x, types.ModuleType))
            return Foreign(x, self)
        if is_function and home not in sys.stdlib_module_names:
            return self._function(x)
        if isinstance(x, types.BuiltinMethodType | types.MethodWrapperType | types.FunctionType):
            return self._compiled(x, home)
        if home in _PURE and isinstance(x, types.ModuleType):
            return x
        self.recording.reads_outside = True
        return _Object(x, self)

    def _compiled(self, fn: Any, home: str) -> Any:
        """A function that cannot be copied."""
        owner = getattr(fn, "__self__", None)
        if not isinstance(owner, types.ModuleType | None) and fn.__name__ in _READING:
            return lambda *args: self._result(fn(*map(operations.revealed, args)))
        if isinstance(owner, types.ModuleType | None) and home in _PURE and fn.__name__ not in REFUSED:
            return fn
        return lambda *_, **__: self.recording.refuse(f"calls `{fn.__qualname__}`", SideEffectError)

    def _result(self, x: Any) -> Any:
        return iter(self(list(x))) if isinstance(x, Iterator | ItemsView | KeysView | ValuesView) else self(x)

    def _function(self, fn: types.FunctionType) -> types.FunctionType:
        if (scope := self._scopes.get(id(fn.__globals__))) is None:
            scope = self._scopes[id(fn.__globals__)] = _Globals(fn.__globals__, self)
        literals, catches = _survey(fn.__code__)
        self.recording.literals |= literals
        self.recording.catches |= catches
        cells = fn.__closure__ and tuple(types.CellType() for _ in fn.__closure__)
        own = types.FunctionType(fn.__code__, scope, fn.__name__, None, cells)
        self._made[id(fn)] = fn, own
        own.__defaults__, own.__kwdefaults__ = self(fn.__defaults__), self(fn.__kwdefaults__)
        vars(own).update((name, self(x)) for name, x in vars(fn).items())
        self._watch(vars(own).values)
        self._fill(cells or (), fn)
        return own

    def _fill(self, cells: Sequence[types.CellType], fn: types.FunctionType) -> None:
        filled = []
        for cell, old, name in zip(cells, fn.__closure__ or (), fn.__code__.co_freevars, strict=True):
            with contextlib.suppress(ValueError):  # It is empty.
                cell.cell_contents = old.cell_contents if name == "__class__" else self.outer(old.cell_contents)
                filled.append(cell)
        self._watch(lambda: [cell.cell_contents for cell in filled])
