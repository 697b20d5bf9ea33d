"""`x[mask]`, where the mask depends on the state. It has no fixed length, so all of `x` is carried along."""

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from .graph import GATE
from .intervals import flags_of
from .linear import form
from .operands import result
from .values import Array, Recording, StandIn, Value
from .wrappers import Wrapper

_REDUCTIONS = {np.sum: 0, np.prod: 1, np.any: False, np.all: True}


class Masked(Wrapper):
    """It can be computed with element by element, reduced, and written back under the same mask."""

    _is_unknown = True

    def __init__(self, whole: Any, mask: Array) -> None:
        self._whole, self._mask, self._recording = whole, mask.copy(), mask.recording

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        self._recording.refuse("needs the length of an array that a mask selects", "Use `np.where`.")

    __array__ = __bool__ = _as_array = _refuse
    _original = property(_refuse)

    def _selected(self) -> Any:
        """A copy, for a mask whose values each way through the function knows."""
        flags = flags_of(self._mask)
        return self._refuse() if flags is None else self._whole[flags]

    def __len__(self) -> int:
        return len(self._selected())

    def __getitem__(self, index: Any) -> Any:
        """A slice is refused, as it would be a view."""
        return self._selected()[index] if type(index) in (int, np.int64) else self._refuse()

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def _like(self) -> np.ndarray:
        return self._mask.like

    def _aligned(self, x: Any) -> Any:
        """All of `x`, which must be a scalar or be under the same mask."""
        if type(x) is Masked:
            return x._whole if form(x._mask.node) == form(self._mask.node) else self._refuse()
        return x if not isinstance(x, StandIn) and np.ndim(x) == 0 else self._refuse()

    def _in_ufunc(self, recording: Recording, fn: np.ufunc, method: str, inputs: Any, options: Any) -> Any:
        (out,) = options.get("out", (None,))
        if method != "__call__" or fn.signature or options.keys() - {"out"} or len(inputs) != fn.nin:
            self._refuse()
        found = recording.ufunc(fn, method, list(map(self._aligned, inputs)), {})
        if out is None:
            return Masked(found, self._mask)
        if type(out) is not Masked or found.dtype != out._whole.dtype:
            self._refuse()
        out._whole = found
        return out

    def _in_function(self, recording: Recording, fn: Any, args: Any, options: Any) -> Any:
        if fn is np.where and len(args) == 3:
            return Masked(np.where(*map(self._aligned, args)), self._mask)
        if len(args) > 1 or options or fn not in (*_REDUCTIONS, np.max, np.min, np.mean):
            self._refuse()
        if fn is np.mean:
            return np.sum(self) / self._mask.sum()
        if fn in _REDUCTIONS:
            return fn(np.where(self._mask, self._whole, _REDUCTIONS[fn]))
        recording.require(self._mask.any(), ValueError)
        return fn(np.where(self._mask, self._whole, -np.inf if fn is np.max else np.inf)).astype(self._whole.dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "size":
            return len(self)
        if name not in ("all", "any", "max", "mean", "min", "prod", "sum"):
            self._refuse()
        return lambda *args, **options: self._in_function(self._recording, getattr(np, name), (self, *args), options)


def is_mask(array: Value, index: Any) -> bool:
    is_flags = type(index) is Array and index.dtype == bool and index.shape == array.shape
    return is_flags and not index.node.is_known


def selected(array: Value, mask: Array) -> Masked:
    """NaN in what is left out must reach no derivative."""
    if array.node.is_known:
        return Masked(array.copy(), mask)
    return Masked(result(array.recording, GATE, [mask.node, array.node], array.like.copy()), mask)


def write(array: Array, mask: Array, value: Any) -> None:
    array[...] = np.where(mask, Masked(None, mask)._aligned(value), array)
