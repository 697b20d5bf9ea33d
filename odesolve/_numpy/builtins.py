"""Python's own functions, as a recorded function sees them."""

import builtins
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from .graph import FIRST_EXTREME
from .numbers import extreme, to_python, type_of
from .operands import is_unknown, plain, result
from .values import Array, Scalar, StandIn, Value, revealed
from .wrappers import Wrapper

# These functions only compute, and reach a stand-in by its own methods. So do the types in `builtins`.
PURE = frozenset(
    """
    __build_class__ abs all any bin chr delattr divmod format getattr globals hex iter len locals next oct ord pow repr
    round setattr sorted
    """.split()  # noqa: SIM905
)


class NumberType(StandIn):
    """`float` and the like, which serve as conversions, as dtypes and in `isinstance`."""

    __slots__ = ("_original",)

    def __init__(self, original: type) -> None:
        self._original = original

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self._original)

    def __call__(self, *args: Any) -> Any:
        cls = self._original
        if not is_unknown(args):
            found = cls(*plain(args))
            return args[0].astype(cls) if type(found) is np.ndarray and type(args[0]) is Array else found
        x = args[0] + 1j * args[1] if len(args) == 2 and cls is complex else args[0]
        if not isinstance(x, Value) or len(args) > 1 + (cls is complex):
            raise TypeError(f"`{cls.__name__}` takes one number.")
        return x.astype(cls) if issubclass(cls, np.generic) else to_python(x.recording, x, cls)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __eq__(self, other: object) -> bool:
        return revealed(other) == self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __or__(self, other: Any) -> Any:
        return self._original | revealed(other)

    __ror__ = __or__


def _as_in_scipy(x: Any) -> Any:
    """An object of the type that a call from SciPy would have."""
    if type(x) is Scalar:
        return x.python() if x.python else x.like[()]
    if issubclass(type(x), Wrapper):
        return x._like()
    return x.like if type(x) is Array else revealed(x)


def _hasattr(x: Any, name: str) -> bool:
    """A stand-in has every special method."""
    return hasattr(_as_in_scipy(x) if name.startswith("__") or isinstance(x, Value) else x, name)


def _is_real_number(x: Any) -> bool:
    return isinstance(x, Scalar | int | float | np.number) and type_of(x) in (int, float)


def _extreme(builtin: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        first, name = args[0], builtin.__name__
        if len(args) == 1 and type(first) is Array and first.ndim == 1 and first.dtype == float and not options:
            like = builtin(first.node.like if first.node.is_known else first.like)
            return result(first.recording, FIRST_EXTREME, [first.node], like, name)
        items = list(first) if len(args) == 1 else args
        unknown = [x for x in items if type(x) is Scalar]
        if options or not unknown or unknown[0].recording.keeps_types or not all(map(_is_real_number, items)):
            return builtin(items, **options)
        return extreme(name, items)

    return call


def _sum(items: Any, start: Any = 0) -> Any:
    is_long = type(items) is Array and items.dtype.kind in "fc" and len(items) > 0
    return start + items.sum(0) if is_long else sum(items, start)


class _Super:
    def __init__(self, view: Any, cls: type, instance: Any) -> None:
        self._find = lambda name: view(getattr(super(cls, revealed(instance)), name))

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "_find")(name)


def _super(view: Any, *args: Any) -> Any:
    if not args:
        frame = sys._getframe(1)
        args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    return _Super(view, revealed(args[0]), args[1]) if isinstance(args[1], StandIn) else super(*args)


def import_module(view: Any, *args: Any) -> types.ModuleType:
    name, scope, _, *rest = args
    return view(builtins.__import__(name, getattr(scope, "original", scope), None, *rest))


REPLACED: dict[Any, Any] = {
    **{x: NumberType(x) for x in (complex, float, int, np.complex128, np.float32, np.float64, np.int32, np.int64)},
    callable: lambda x: callable(_as_in_scipy(x)),
    hasattr: _hasattr,
    isinstance: lambda x, kinds: isinstance(_as_in_scipy(x), plain(kinds)),
    issubclass: lambda cls, kinds: issubclass(revealed(cls), plain(kinds)),
    max: _extreme(max),
    min: _extreme(min),
    sum: _sum,
    vars: lambda x: x.__dict__,
}


def _type(view: Any, x: Any) -> Any:
    return view(type(_as_in_scipy(x)))


# These take the view first.
WITH_VIEW: dict[Any, Callable[..., Any]] = {super: _super, type: _type}


def replacement(x: Any, view: Any) -> Any:
    """`None` if it has none."""
    if type(x) not in (type, types.BuiltinFunctionType):
        return None
    return functools.partial(WITH_VIEW[x], view) if x in WITH_VIEW else REPLACED.get(x)
