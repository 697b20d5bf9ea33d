"""The frames, Series and indexes of pandas whose values are known.

Whatever has no model here is done by pandas itself, once for each value of any unknown integer in the arguments.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ..foreign import Foreign, Modelled, Viewer
from ..operands import is_unknown, own
from ..values import UNKNOWN, Array, Recording
from .series import OF_NUMBERS, UnknownSeries, at_label, first_of_consecutive, is_integer, of_numbers, with_known_masks

_BY_PLACE, _BY_LABEL = ("iat", "iloc"), ("at", "loc")


class _Table(Foreign):
    """It never changes, so what is read from it is kept for all the runs of a recording."""

    __slots__ = ("_kept",)

    def __init__(self, original: Any, view: Viewer) -> None:
        super().__init__(original, view)
        self._kept: dict[Hashable, Any] = {}

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def __getattr__(self, name: str) -> Any:
        if name not in self._kept:
            found = getattr(self._original, name)
            self._kept[name] = _Indexer(found, self, name) if name in _BY_PLACE + _BY_LABEL else self._view(found)
        return self._kept[name]

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not str and type(index) is not int:
            return self._selected(index)
        if (index,) not in self._kept:
            self._kept[index,] = self._view(self._original[index])
        return self._kept[index,]

    def _selected(self, index: Any) -> Any:
        return super().__getitem__(with_known_masks(index))

    def _element(self, index: Any, is_by_place: bool) -> Any:
        """The number at an unknown integer, read from an array. It is `None` if this is no such case."""
        return None


class _Indexer(Foreign):
    """`.iloc`, `.iat`, `.loc` or `.at`."""

    __slots__ = ("_is_by_place", "_table")

    def __init__(self, original: Any, table: _Table, name: str) -> None:
        super().__init__(original, table._view)
        self._table, self._is_by_place = table, name in _BY_PLACE

    def __getitem__(self, index: Any) -> Any:
        found = self._table._element(index, self._is_by_place)
        return super().__getitem__(with_known_masks(index)) if found is None else found


class _Index(_Table):
    __slots__ = ()

    @property
    def _numbers(self) -> Array | None:
        """`None` unless it holds NumPy's real numbers."""
        return self._once(Array, self._read)

    def _read(self) -> Array | None:
        if not (isinstance(dtype := self._original.dtype, np.dtype) and dtype.kind in "biuf"):
            return None
        (numbers := own(self._view.recording, np.asarray(self._original))).is_outside = True
        return numbers

    def _as_array(self, recording: Recording) -> Any:
        return super()._as_array(recording) if self._numbers is None else self._numbers

    def _in_function(self, recording: Recording, fn: Any, args: Any, options: Any) -> Any:
        if fn in OF_NUMBERS and self._numbers is not None and is_unknown([*args, options]):
            return of_numbers(recording, fn, args, options)
        return super()._in_function(recording, fn, args, options)


class _Series(_Index):
    __slots__ = ()
    _labels = property(lambda self: self._original.index)

    def _element(self, index: Any, is_by_place: bool) -> Any:
        if not is_integer(index) or (numbers := self._numbers) is None:
            return None
        if is_by_place:
            return numbers[index]
        first = self._once(range, lambda: first_of_consecutive(self._labels))
        return None if first is None else at_label(numbers, first, index)

    def _selected(self, index: Any) -> Any:
        found = self._element(index, is_by_place=False)
        return super()._selected(index) if found is None else found

    def _in_arithmetic(self) -> Array:
        """Its numbers. pandas promotes shorter types in a way of its own."""
        numbers, recording = self._numbers, self._view.recording
        if numbers is None or numbers.dtype not in (np.bool_, np.int64, np.float64):
            recording.refuse(f"computes with a `Series` of `{self._original.dtype}` and {UNKNOWN}")
        if self._once(np.isnan, lambda: self._original.hasnans):
            recording.refuse(f"computes with a `Series` that has NaN and {UNKNOWN}", "Drop or fill them first.")
        return numbers

    def _as_unknown(self, operands: Any) -> UnknownSeries | None:
        """For an operation with an unknown operand. An integer is enumerated instead, which leaves it to pandas."""
        unknown = [x for x in operands if is_unknown(x)]
        if all(is_integer(x) and x.enumerated() is not None for x in unknown):
            return None
        return UnknownSeries(self._in_arithmetic(), self._labels, self._view)

    def _operate(self, fn: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        series = self._as_unknown(operands)
        return super()._operate(fn, operands) if series is None else series._operate(fn, operands)

    def _in_ufunc(self, recording: Recording, fn: np.ufunc, method: str, inputs: Any, options: Any) -> Any:
        if (series := self._as_unknown(inputs)) is None:
            return super()._in_ufunc(recording, fn, method, inputs, options)
        return series._in_ufunc(recording, fn, method, inputs, options)


class _Frame(_Table):
    __slots__ = ()

    def _element(self, index: Any, is_by_place: bool) -> Any:
        if not (type(index) is tuple and len(index) == 2 and is_integer(index[0])):
            return None
        row, column = index
        if is_by_place and type(column) is int:
            series = self._once((column, None), lambda: self._view(self._original.iloc[:, column]))
        elif not is_by_place and type(column) in (int, str) and self._original.columns.nlevels == 1:
            series = self[column]
        else:
            return None
        return series._element(row, is_by_place) if type(series) is _Series else None


class _Rows(Foreign):
    """A frame's `itertuples`, `iterrows` or `to_dict`. Making the rows takes longer than a run that reads them."""

    __slots__ = ()

    def __call__(self, *args: Any, **options: Any) -> Any:
        fn, view, given = self._original, self._view, [*args, *options.values()]
        is_records = given == ["records"] if all(type(x) is str for x in given) else False
        if not all(type(x) in (bool, str, type(None)) for x in given) or (fn.__name__ == "to_dict") != is_records:
            return super().__call__(*args, **options)

        def made() -> list[Any]:
            rows = fn(*args, **options)
            return [{key: view(x) for key, x in row.items()} if is_records else view(row) for row in rows]

        rows = view(fn.__self__)._once((fn.__name__, args, tuple(options.items())), made)
        return list(map(dict, rows)) if is_records else iter(rows)


def _searchsorted(fn: Any, view: Viewer) -> Modelled:
    def model(recording: Recording, value: Any, side: Any = "left") -> Any:
        return of_numbers(recording, np.searchsorted, (view(fn.__self__), value, side), {})

    return Modelled(fn, view, model)


def _dot(fn: Any, view: Viewer) -> Modelled:
    return Modelled(fn, view, lambda recording, other: operator.matmul(view(fn.__self__), other))


FUNCTIONS: dict[str, Callable[..., Any]] = {}
OBJECTS: dict[str, Callable[..., Any]] = {
    **{f"pandas.DataFrame.{name}": _Rows for name in ("iterrows", "itertuples", "to_dict")},
    **{f"pandas.{name}.searchsorted": _searchsorted for name in ("Index", "RangeIndex", "Series")},
    "pandas.DataFrame": _Frame,
    "pandas.Index": _Index,
    "pandas.RangeIndex": _Index,
    "pandas.Series": _Series,
    "pandas.Series.dot": _dot,
}
