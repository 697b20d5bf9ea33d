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
from typing import Any, NamedTuple

import numpy as np

from .._core.kinds import is_jax_array
from .._tracing.names import codes
from .builtins import PURE, import_module, replacement
from .composites import vectorized
from .foreign import RANDOM_CURE, Foreign, Ufunc
from .libraries import matrix
from .libraries.catalogue import stand_in
from .objects import Object
from .operands import name_of, own
from .purity import LIBRARIES, ON_JAX, home_of
from .values import Array, Recording, Scalar, StandIn, revealed

_NUMBERS = frozenset({bool, complex, float, int, np.float64})
_PLAIN = _NUMBERS | {Array, Scalar, bytes, frozenset, np.int64, range, slice, str, type(None), type(...)}
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
# These parts of the standard library only compute, and can do so with placeholders.
_PURE = frozenset(
    """
    _bisect _functools _operator abc bisect builtins collections copy enum fractions functools itertools numbers
    operator types typing
    """.split()  # noqa: SIM905
)
_READING = frozenset(
    """
    __contains__ __format__ __getitem__ __init__ __iter__ __len__ __repr__ __str__ copy count get index items keys
    values
    """.split()  # noqa: SIM905
)


class _Survey(NamedTuple):
    """Of a function's code."""

    numbers: frozenset[Any]
    catches: bool  # The handler of a `with` does not count.


@functools.lru_cache(1024)
def _survey(code: types.CodeType) -> _Survey:
    numbers = frozenset(x for inner in codes(code) for x in inner.co_consts if type(x) in (int, float))
    names = [x.opname for inner in codes(code) if inner.co_exceptiontable for x in dis.get_instructions(inner)]
    return _Survey(numbers, names.count("PUSH_EXC_INFO") > names.count("WITH_EXCEPT_START"))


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

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.original else default

    def __contains__(self, name: object) -> bool:
        return name in self.original


def _is_plain_row(x: Any) -> bool:
    """A named tuple of numbers and text, with no methods of the user's."""
    cls: Any = type(x)
    return (
        cls.__bases__ == (tuple,)
        and hasattr(cls, "_fields")
        and _has_no_methods(cls)
        and _PLAIN.issuperset(map(type, x))
    )


@functools.lru_cache(64)
def _has_no_methods(cls: type) -> bool:
    codes = [x for name, x in vars(cls).items() if type(x) in (types.FunctionType, property) and name[0] != "_"]
    return not codes and "__call__" not in vars(cls)


class View:
    """Call it for the stand-in of any object. It serves all the runs of one recording."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.objects: list[Object] = []
        self._made: dict[int, tuple[Any, Any]] = {}
        self._scopes: dict[int, _Globals] = {}
        self._watched: list[tuple[Callable[[], Any], list[Any]]] = []
        self._traced: list[Array] = []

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
        if (cls := type(x)) in _PLAIN or issubclass(cls, StandIn):
            return x
        if cls in (list, tuple):
            return cls(map(self.made, x))
        if cls is dict:
            return {key: self.made(value) for key, value in x.items()}
        if cls is np.matrix and x.dtype.kind in "biufc":
            return matrix.made(x, self.recording)
        if isinstance(x, Iterator):
            return map(self.made, x)
        return own(self.recording, x) if cls is np.ndarray and x.dtype.kind in "biufc" else self._stand_in(x)

    def for_library(self, x: Any) -> Any:
        """Arguments in which the user's callable objects stay stand-ins, so that the library runs only copies."""
        if (cls := type(x)) in (list, tuple):
            return cls(map(self.for_library, x))
        if cls is dict:
            return {key: self.for_library(value) for key, value in x.items()}
        if cls is Object and x._set:
            self.recording.refuse(f"hands to a library a `{type(x._original).__name__}` that it has changed")
        if cls is Object:
            x._read.update(getattr(x._original, "__dict__", ()))
        is_function = cls in (Foreign, Object) and callable(x._original) and not isinstance(x._original, type)
        return functools.partial(x) if is_function else x

    def end_run(self) -> None:
        """Refuse a function that has changed a copy, and forget what the next run will compute anew."""
        pairs: list[Any] = [(list(x.values()), x.seen.values()) for x in self._scopes.values()]
        pairs += [(read(), before) for read, before in self._watched]
        for now, before in pairs:
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                cure = "Remove that side effect: the result's `nfev` counts the calls."
                self.recording.refuse_effect("changes a variable outside itself, such as a counter or a log", cure)
        for x in self.objects:
            if x._written and (both := x._read & x._written):
                self.recording.refuse_effect(f"changes the attribute `{min(both)}`, which it also reads")
            x._set.clear()
        for array in self._traced:
            array.elements.clear()

    def close(self) -> None:
        """Without their cycles, the copies need no collector."""
        for scope in self._scopes.values():
            scope.clear()
            scope.seen = {}
        self._made, self._scopes, self._watched, self.objects = {}, {}, [], []

    def _watch(self, read: Callable[[], Any]) -> None:
        self._watched.append((read, list(read())))

    def _stand_in(self, x: Any) -> Any:
        cls = type(x)
        if cls is types.FunctionType:
            return self._by_home(x)
        if cls is types.ModuleType and x.__name__ in LIBRARIES:
            return Foreign(x, self)
        if cls is np.ufunc:
            return Ufunc(x, self)
        if cls is tuple:
            return tuple(map(self, x))
        if isinstance(x, np.generic | np.dtype | StandIn) and not isinstance(x, np.void):
            return x
        if (cls is np.ndarray and x.dtype.kind in "biufc") or is_jax_array(x):
            return self._array(x)
        if isinstance(x, enum.Enum) or _is_plain_row(x):
            return x
        if isinstance(x, Iterator):
            self.recording.refuse_effect("reads an iterator outside itself")
        if cls in (*_MAPPINGS, list, set, collections.deque):
            return self._container(x)
        return self._callable(x) if callable(x) else self._by_home(x)

    def _array(self, x: Any) -> Any:
        if type(array := own(self.recording, x)) is Array:
            array.is_outside = self.recording.reads_outside = True
            self._traced += [] if array.node.is_known else [array]
        return array

    def _container(self, x: Any) -> Any:
        self._made[id(x)], self.recording.reads_outside = (x, own := copy.copy(x)), True
        for key, value in x.items() if type(x) in _MAPPINGS else () if type(x) is set else enumerate(x):
            if type(value) not in _PLAIN:
                own[key] = self(value)
        if type(x) is collections.defaultdict:
            own.default_factory = self(x.default_factory)
        self._watch(own.values if type(x) in _MAPPINGS else lambda: own)
        return own

    def _callable(self, x: Any) -> Any:
        cls = type(x)
        if (replaced := replacement(x, self)) is not None:
            return replaced
        if cls is functools.partial:
            return functools.partial(self(x.func), *self(x.args), **{k: self(v) for k, v in x.keywords.items()})
        if cls is types.MethodType and type(self(x.__self__)) is Object:
            return types.MethodType(self(x.__func__), self(x.__self__))
        if x is np.vectorize:
            return functools.partial(vectorized, self.recording)
        if cls is np.vectorize and not (x.excluded or x.signature):
            return vectorized(self.recording, self(x.pyfunc), x.otypes)
        if cls.__name__ in ("_lru_cache_wrapper", "CPUDispatcher"):  # The second is numba's.
            return self(x.__wrapped__)
        return self._by_home(x)

    def _by_home(self, x: Any) -> Any:
        is_function = type(x) is types.FunctionType
        # A decorator gives a function the module of another, and `lambdify` gives it none.
        home = (x.__globals__.get("__name__", "") if is_function else home_of(x)).partition(".")[0]
        self.recording.reaches_jax |= home in ON_JAX or _has_base_on_jax(type(x))
        if isinstance(x, type) and (issubclass(x, BaseException) or home in _PURE):
            return x
        if home in LIBRARIES:
            self.recording.reads_outside |= not (callable(x) or isinstance(x, types.ModuleType))
            return stand_in(x, self)
        if is_function and home not in sys.stdlib_module_names:
            return self._function(x)
        if isinstance(x, types.BuiltinMethodType | types.MethodWrapperType | types.FunctionType):
            return self._compiled(x, home)
        if home in _PURE - {"builtins"} and isinstance(x, types.ModuleType):
            return x
        self.recording.reads_outside = True
        self.objects.append(Object(x, self))
        return self.objects[-1]

    def _compiled(self, fn: Any, home: str) -> Any:
        """A function that cannot be copied."""
        owner, name = getattr(fn, "__self__", None), fn.__name__
        if not isinstance(owner, types.ModuleType | None) and name in _READING:
            return lambda *args: self._result(fn(*map(revealed, args)))
        if isinstance(owner, types.ModuleType | None) and home in _PURE and (home != "builtins" or name in PURE):
            return fn
        cure = RANDOM_CURE if "random" in home else "Remove that call." if home == "builtins" else ""
        name = name_of(owner) if name == "__call__" else fn.__qualname__
        return lambda *_, **__: self.recording.refuse_effect(f"calls `{name}`", cure)

    def _result(self, x: Any) -> Any:
        return iter(list(map(self, x))) if isinstance(x, Iterator | ItemsView | KeysView | ValuesView) else self(x)

    def _function(self, fn: types.FunctionType) -> types.FunctionType:
        if (scope := self._scopes.get(id(fn.__globals__))) is None:
            scope = self._scopes[id(fn.__globals__)] = _Globals(fn.__globals__, self)
        survey = _survey(fn.__code__)
        self.recording.literals |= survey.numbers
        self.recording.catches |= survey.catches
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


def _has_base_on_jax(cls: type) -> bool:
    return any(base.__module__.partition(".")[0] in ON_JAX for base in cls.__mro__)
