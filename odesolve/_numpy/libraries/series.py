"""A pandas Series of unknown numbers, such as `frame.time - t`. Its labels are known, and never need aligning."""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from ..composites import nearest
from ..foreign import Viewer
from ..intervals import flags_of
from ..numbers import as_python
from ..operands import as_array
from ..values import UNKNOWN, Array, Recording, Scalar, StandIn
from ..wrappers import Wrapper

# pandas has rules of its own for the other ufuncs of two operands, such as for a division of integers by zero.
_LOGICAL = frozenset({np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert})
_OF_TWO = frozenset(
    {np.add, np.maximum, np.minimum, np.multiply, np.power, np.subtract, np.true_divide}
    | {np.equal, np.greater, np.greater_equal, np.less, np.less_equal, np.not_equal}
)
# These functions see only the numbers in a Series, and give a plain array.
OF_NUMBERS = frozenset({np.dot, np.searchsorted, np.where})
_REDUCTIONS = frozenset({"all", "any", "argmax", "argmin", "max", "mean", "min", "sum"})


def is_integer(x: Any) -> bool:
    """Whether it is an unknown one."""
    return type(x) is Scalar and x.dtype.kind == "i"


def first_of_consecutive(labels: Any) -> int | None:
    """The first of the labels, if they are integers that rise by one."""
    if not (isinstance(labels.dtype, np.dtype) and labels.dtype.kind == "i" and len(labels)):
        return None
    return int(labels[0]) if np.all(np.diff(labels) == 1) else None


def at_label(numbers: Array, first: int, label: Any) -> Any:
    """The labels are consecutive from the `first`."""
    place = label - first if first else label
    numbers.recording.require((place >= 0) & (place < len(numbers)), KeyError)
    return numbers[place]


class _Places:
    """`.iloc`, for one integer."""

    def __init__(self, series: "UnknownSeries") -> None:
        self._series = series

    def __getitem__(self, index: Any) -> Any:
        if not (is_integer(index) or type(index) in (int, np.int64)):
            self._series._refuse("indexes with other than one integer")
        return self._series._numbers[index]


def _place_of_extreme(recording: Recording, x: Array, name: str) -> Any:
    if name == "argmin" and (found := nearest(recording, x)) is not None:
        return found
    if x.dtype.kind == "f":
        recording.require(~np.all(np.isnan(x)), ValueError)
        x = np.where(np.isnan(x), np.inf if name == "argmin" else -np.inf, x)  # type: ignore[assignment]
    return getattr(x, name)()


def _reduced(recording: Recording, x: Array, name: str) -> Any:
    """pandas passes over a NaN."""
    if name.startswith("arg"):
        return _place_of_extreme(recording, x, name)
    if x.dtype.kind != "f":
        return getattr(x, name)()
    is_nan = np.isnan(x)
    if name == "mean":
        return np.where(is_nan, 0, x).sum() / (~is_nan).sum()
    found = getattr(np.where(is_nan, {"all": 1, "max": -np.inf, "min": np.inf}.get(name, 0), x), name)()
    return np.where(is_nan.all(), np.nan, found) if name in ("max", "min") else found


class UnknownSeries(Wrapper):
    __slots__ = ("_labels", "_numbers", "_recording", "_view")
    _is_unknown = True

    def __init__(self, numbers: Array, labels: Any, view: Viewer) -> None:
        self._numbers, self._labels, self._view, self._recording = numbers, labels, view, view.recording
        numbers.lend()

    def _refuse(self, use: str = "needs") -> NoReturn:
        self._recording.refuse(f"{use} a `Series` that holds {UNKNOWN}", "Work on its `.to_numpy()`.")

    def _unmodelled(self, *_: Any, **__: Any) -> NoReturn:
        self._refuse("indexes, changes or converts")

    __array__ = __contains__ = __format__ = __getitem__ = __repr__ = __setitem__ = _unmodelled
    _original = property(_refuse)

    def _like(self) -> Any:
        return sys.modules["pandas"].Series(self._numbers.like, self._labels)

    def _as_array(self, recording: Recording) -> Array:
        return self._numbers

    def _operand(self, x: Any) -> Any:
        """The numbers of something that lines up with this Series."""
        if issubclass(type(x), StandIn):
            labels = getattr(type(x), "_labels", None) and x._labels
            if labels is None or not (labels is self._labels or labels.equals(self._labels)):
                self._refuse("combines a frame, or something with other labels, with")
            x = x._numbers if type(x) is UnknownSeries else x._in_arithmetic()
        elif type(x) not in (bool, float, int):
            x = as_array(self._recording, x)
        if np.shape(x) not in ((), self._numbers.shape):
            raise ValueError("The lengths differ.")
        return x

    def _in_ufunc(self, recording: Recording, fn: np.ufunc, method: str, inputs: Any, options: Any) -> Any:
        if method != "__call__" or options or len(inputs) != fn.nin or fn.nout > 1:
            self._refuse(f"updates in place, or calls `{fn.__name__}` with options on")
        operands = list(map(self._operand, inputs))
        are_flags = [getattr(x, "dtype", type(x)) == np.dtype(bool) for x in operands]
        if fn is np.matmul:
            return np.dot(*operands)
        if not (all(are_flags) if fn in _LOGICAL else (fn.nin == 1 or fn in _OF_TWO) and not all(are_flags)):
            self._refuse(f"calls `{fn.__name__}` on")
        return UnknownSeries(recording.ufunc(fn, method, operands, {}), self._labels, self._view)

    def _in_function(self, recording: Recording, fn: Any, args: Any, options: Any) -> Any:
        if fn in OF_NUMBERS:
            return of_numbers(recording, fn, args, options)
        if not any(fn is getattr(np, name) for name in _REDUCTIONS) or len(args) != 1 or options:
            self._refuse(f"calls `{fn.__name__}` on")
        return _reduced(recording, self._numbers, fn.__name__)

    def _label_of(self, name: str) -> Any:
        """Other labels than consecutive integers are each a way through the function."""
        place = _reduced(self._recording, self._numbers, name)
        if (first := first_of_consecutive(self._labels)) is None:
            return self._view(self._labels)[place]
        label = place + first if first else place
        return as_python(label) if type(self._labels[0]) is int else label

    def _methods(self) -> dict[str, Callable[[], Any]]:
        return {
            **{name: lambda name=name: _reduced(self._recording, self._numbers, name) for name in _REDUCTIONS},
            "abs": lambda: operator.abs(self),
            "idxmax": lambda: self._label_of("argmax"),
            "idxmin": lambda: self._label_of("argmin"),
            "to_list": self._numbers.tolist,
            "to_numpy": lambda: self._numbers,
            "tolist": self._numbers.tolist,
        }

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "ndim", "shape", "size"):
            return getattr(self._numbers, name)
        if name in ("iat", "iloc", "index", "values"):
            return self._numbers if name == "values" else self._view(self._labels) if name == "index" else _Places(self)
        if name.startswith("_"):
            raise AttributeError(name)
        if (method := self._methods().get(name)) is None:
            self._refuse(f"uses `.{name}` of")
        return lambda *args, **options: self._refuse(f"gives options to `.{name}` of") if args or options else method()

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._numbers.tolist())

    def __bool__(self) -> bool:
        raise ValueError("A Series is neither true nor false.")


def with_known_masks(index: Any) -> Any:
    """An index of a frame or a Series, with the values that its masks have on this way through the function."""
    if type(index) is tuple:
        return tuple(map(with_known_masks, index))
    is_series = type(index) is UnknownSeries
    if (flags := flags_of(index._numbers if is_series else index)) is None:
        return index
    return sys.modules["pandas"].Series(flags, index._labels) if is_series else flags


def of_numbers(recording: Recording, fn: Any, args: Any, options: dict[str, Any]) -> Any:
    """The call of one of `OF_NUMBERS`."""

    def numbers(x: Any) -> Any:
        if not issubclass(type(x), StandIn):
            return x
        if getattr(type(x), "_numbers", None) is None or x._numbers is None:
            recording.refuse(f"calls `{fn.__name__}` on {UNKNOWN} and a `{type(x._original).__name__}`")
        return x._numbers

    return recording.function(fn, list(map(numbers, args)), {name: numbers(x) for name, x in options.items()})
