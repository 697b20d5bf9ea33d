"""`np.matrix`: an array that always has two axes, and whose `*` and `**` are those of linear algebra.

Each operation is made on the plain array. NumPy's own, on placeholders, tells the shape and the type of its result.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..foreign import Foreign, Viewer
from ..operands import as_array, is_unknown, own
from ..values import Array, Recording, StandIn, Value
from ..wrappers import Wrapper

# These give the same numbers in the same order for a matrix as for a plain array.
_FUNCTIONS = frozenset(
    {np.concatenate, np.dot, np.hstack, np.linalg.norm, np.ravel, np.reshape, np.shape, np.squeeze, np.sum, np.vstack}
    | {np.clip, np.copy, np.diag, np.max, np.mean, np.min, np.ndim, np.size, np.trace, np.transpose, np.zeros_like}
)
_METHODS = frozenset(
    "astype conj conjugate copy dot flatten item max mean min ravel reshape squeeze sum tolist transpose".split()  # noqa: SIM905
)


def _arrays(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_arrays, x))
    return x._array if type(x) is Matrix else x


def _placeholders(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_placeholders, x))
    if type(x) is Matrix:
        return x._array.like.view(np.matrix)
    return x.like[()] if isinstance(x, Value) else x


def _shaped(found: Any, like: Any) -> Any:
    if not isinstance(like, np.ndarray):
        return found
    found = found if found.shape == like.shape else found.reshape(like.shape)
    return Matrix(found) if type(like) is np.matrix else found


def _as_matrix(recording: Recording, x: Any) -> "Matrix":
    return Matrix(recording.function(np.atleast_2d, [as_array(recording, x)], {}))


class Matrix(Wrapper):
    __slots__ = ("_array", "_recording")

    def __init__(self, array: Array) -> None:
        self._array, self._recording = array, array.recording
        if array.ndim != 2:
            raise ValueError("A matrix has two axes.")

    _is_unknown = property(lambda self: is_unknown(self._array))

    @property
    def _original(self) -> np.ndarray:
        return np.asarray(self._array).view(np.matrix)

    def _like(self) -> np.ndarray:
        return _placeholders(self)

    def _as_array(self, recording: Recording) -> Array:
        return self._array

    def _applied(self, plain: Callable[..., Any], fn: Callable[..., Any], args: Any, options: Any) -> Any:
        """`plain` is for our arrays, and `fn` for NumPy's."""
        if any(isinstance(x, StandIn) for x in _arrays([*args, *options.values()]) if not callable(x)):
            return self._recording.foreign(fn, args, options)
        like = fn(*_placeholders(list(args)), **{name: _placeholders(x) for name, x in options.items()})
        return _shaped(plain(*_arrays(list(args)), **{name: _arrays(x) for name, x in options.items()}), like)

    def _in_ufunc(self, recording: Recording, fn: np.ufunc, method: str, inputs: Any, options: Any) -> Any:
        (out,) = options.get("out", (None,))
        if method != "__call__" or options.keys() - {"out"} or len(inputs) != fn.nin:
            return super()._in_ufunc(recording, fn, method, inputs, options)
        found = self._applied(lambda *x: recording.ufunc(fn, method, x, {}), fn, inputs, {})
        if out is not None:
            recording.ufunc(np.positive, "__call__", [_arrays(found)], {"out": (_arrays(out),)})
        return found if out is None else out

    def _in_function(self, recording: Recording, fn: Any, args: Any, options: Any) -> Any:
        if fn in (np.linalg.inv, np.linalg.solve, np.linalg.det, np.linalg.matrix_power) and not options:
            found, shaping = recording.function(fn, _arrays(list(args)), {}), args[fn is np.linalg.solve]
            return Matrix(found) if type(shaping) is Matrix and found.ndim else found
        if fn not in _FUNCTIONS or "out" in options or (fn is np.clip and len(args) > 3):
            return super()._in_function(recording, fn, args, options)
        return self._applied(lambda *x, **y: recording.function(fn, x, y), fn, args, options)

    def _operate(self, fn: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        recording = self._recording
        if fn is operator.pow:
            return self._in_function(recording, np.linalg.matrix_power, operands, {})
        if fn is not operator.mul:
            return super()._operate(fn, operands)
        a, b = operands
        is_array = type(b) in (list, tuple) or (type(b) is Array and a is self)
        return self._in_function(recording, np.dot, (a, _as_matrix(recording, b) if is_array else b), {})

    def __imul__(self, other: Any) -> "Matrix":
        self[...] = self * other
        return self

    def __ipow__(self, other: Any) -> "Matrix":
        self[...] = self**other
        return self

    def __getitem__(self, index: Any) -> Any:
        return self._applied(operator.getitem, operator.getitem, (self, index), {})

    def __setitem__(self, index: Any, value: Any) -> None:
        shape = np.shape(_placeholders(self)[_placeholders(index)])
        value = self._recording.function(np.broadcast_to, (as_array(self._recording, value), shape), {})
        self._array[index] = value.reshape(np.shape(self._array.like[_placeholders(index)]))

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._array)

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "ndim", "shape", "size"):
            return getattr(self._array, name)
        if name in _PROPERTIES:
            return _PROPERTIES[name](self._array)
        if name.startswith("_") or not hasattr(np.matrix, name):
            raise AttributeError(name)
        if name not in _METHODS:
            self._recording.refuse(f"uses `.{name}` of an `np.matrix`", "Use a plain array.")
        plain = getattr(Array, name)
        return lambda *args, **options: self._applied(plain, getattr(np.matrix, name), (self, *args), options)


def _inverse(x: Any) -> Matrix:
    return Matrix(x.recording.function(np.linalg.inv if x.shape[0] == x.shape[1] else np.linalg.pinv, [x], {}))


_PROPERTIES: dict[str, Callable[[Any], Any]] = {
    "A": lambda x: x,
    "A1": np.ravel,
    "H": lambda x: Matrix(x.T.conj()),
    "I": _inverse,
    "T": lambda x: Matrix(x.T),
    "imag": lambda x: Matrix(x.imag),
    "real": lambda x: Matrix(x.real),
}


def _of_outside(x: np.ndarray, view: Viewer) -> Any:
    if type(array := own(view.recording, np.asarray(x))) is not Array:
        return Foreign(x, view)
    array.is_outside = view.recording.reads_outside = True
    return Matrix(array)


def made(x: np.ndarray, recording: Recording) -> Matrix:
    """Of one that a library has just returned."""
    return Matrix(own(recording, np.array(x)))


def _matrix(recording: Recording, data: Any, dtype: Any = None, copy: bool = True) -> Matrix:
    array = as_array(recording, data, dtype)
    return _as_matrix(recording, array.copy() if copy else array)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "numpy.asmatrix": lambda recording, data, dtype=None: _matrix(recording, data, dtype, False),
    "numpy.matrix": _matrix,
}
OBJECTS: dict[str, Callable[..., Any]] = {"numpy.matrix": _of_outside}
