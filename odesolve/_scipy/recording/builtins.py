"""Python's own functions, as a recorded function sees them."""

import builtins
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from . import operations
from .values import Array, Scalar, StandIn, Value, as_python

# These do more than compute, or would see through the stand-ins.
REFUSED = frozenset("breakpoint eval exec exit input open print quit".split())  # noqa: SIM905


class NumberType(StandIn):
    """`float` and the like, which serve as conversions, as dtypes and in `isinstance`."""

    __slots__ = ("_original",)

    def __init__(self, original: type) -> None:
        self._original = original

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self._original)

    def __call__(self, *args: Any) -> Any:
        if not any(isinstance(x, Value) and not x.node.is_known for x in args):
            return self._original(*map(operations.plain, args))
        x = args[0] + 1j * args[1] if len(args) == 2 else args[0]
        return x.astype(self._original) if issubclass(self._original, np.generic) else x.astype(self._original).item()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __eq__(self, other: object) -> bool:
        return operations.revealed(other) == self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __or__(self, other: Any) -> Any:
        return self._original | operations.revealed(other)

    __ror__ = __or__


def _as_in_scipy(x: Any) -> Any:
    """An object of the type that a call from SciPy would have."""
    if type(x) is Scalar:
        return x.like.item() if x.is_python else x.like[()]
    return x.like if type(x) is Array else operations.revealed(x)


def _isinstance(x: Any, kinds: Any) -> bool:
    return isinstance(_as_in_scipy(x), operations.plain(kinds))


def _extreme(builtin: Callable[..., Any], ufunc: np.ufunc) -> Callable[..., Any]:
    """It has no jump, so it needs no branch."""

    def extreme(*args: Any, **options: Any) -> Any:
        if len(args) == 1 and type(args[0]) is Array and args[0].ndim == 1 and not options:
            return ufunc.reduce(args[0])
        items = list(args[0]) if len(args) == 1 else args
        is_plain = not options and all(isinstance(x, Scalar | int | float | np.number) for x in items)
        if not (is_plain and operations.is_unknown(items)):
            return builtin(items, **options)
        found = functools.reduce(ufunc, items)
        return as_python(found) if all(getattr(x, "is_python", not isinstance(x, np.number)) for x in items) else found

    return extreme


def _sum(items: Any, start: Any = 0) -> Any:
    return start + items.sum(0) if type(items) is Array and items.dtype != bool and len(items) else sum(items, start)


class _Super:
    def __init__(self, view: Any, cls: type, instance: Any) -> None:
        self._find = lambda name: view(getattr(super(cls, operations.revealed(instance)), name))

    def __getattr__(self, name: str) -> Any:
        return self._find(name)


def _super(view: Any, *args: Any) -> Any:
    if not args:
        frame = sys._getframe(1)
        args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    return _Super(view, operations.revealed(args[0]), args[1]) if isinstance(args[1], StandIn) else super(*args)


def _type(view: Any, x: Any) -> Any:
    return view(type(_as_in_scipy(x)))


def import_module(view: Any, *args: Any) -> types.ModuleType:
    name, scope, _, *rest = args
    return view(builtins.__import__(name, getattr(scope, "original", scope), None, *rest))


REPLACED: dict[Any, Any] = {
    **{x: NumberType(x) for x in (complex, float, int, np.complex128, np.float32, np.float64, np.int32, np.int64)},
    isinstance: _isinstance,
    max: _extreme(max, np.maximum),
    min: _extreme(min, np.minimum),
    sum: _sum,
}
# These take the `View` first.
WITH_VIEW: dict[Any, Callable[..., Any]] = {super: _super, type: _type}
