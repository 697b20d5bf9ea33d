"""What a recorded function computes with, in place of NumPy's scalars and arrays.

An array whose values are all known behaves as NumPy's own. It is ours only so that unknown ones can be put in it.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from . import indexing, operations
from .graph import DOUBLE, FLAG, NUMBER, Node, SideEffectError, kind
from .paths import Recording
from .rules import ufunc_rule

_METHODS = """
    all any argmax argmin argsort clip cumprod cumsum diagonal dot max mean min prod ravel repeat round squeeze std sum
    swapaxes take trace var
""".split()  # noqa: SIM905
_PYTHON_NUMBERS = frozenset({bool, complex, float, int})


def _operator(ufunc: np.ufunc, like: Any = None, is_reflected: bool = False) -> Callable[..., Any]:
    """Most of a small function is arithmetic on doubles, whose result is `like` this."""
    rule, keeps_zero = ufunc_rule(ufunc), like is FLAG

    def method(self: "Value", other: Any) -> Any:
        cls, recording = type(other), self.recording
        if self.is_python and (cls in _PYTHON_NUMBERS or (cls is Scalar and other.is_python)):
            return _in_python(ufunc, *((other, self) if is_reflected else (self, other)))
        if like is not None and (node := self.node).like is DOUBLE:
            if cls is Scalar:
                second = other.node if other.node.like is DOUBLE else None
            else:
                is_plain = (cls is float or cls is int or cls is np.float64) and (other or not keeps_zero)
                second = Node(NUMBER, (), float(other)) if is_plain else None
            if second is not None:
                return Scalar(recording, recording.add(rule, (second, node) if is_reflected else (node, second), like))
        if getattr(cls, "__array_ufunc__", True) is None:
            return NotImplemented
        return self.__array_ufunc__(ufunc, "__call__", *((other, self) if is_reflected else (self, other)))

    return method


def _unary(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda self: _in_python(ufunc, self) if self.is_python else self.__array_ufunc__(ufunc, "__call__", self)


def _in_python(ufunc: np.ufunc, *operands: Any) -> Any:
    """Python's own numbers differ from NumPy's: `True + True` is 2, and a division by zero raises."""
    recording = next(x.recording for x in operands if type(x) is Scalar)
    if ufunc not in (np.bitwise_and, np.bitwise_or, np.bitwise_xor):
        operands = tuple([x.astype(int) if type(x) is Scalar and x.node.like is FLAG else x for x in operands])
    if recording.catches and ufunc in (np.true_divide, np.floor_divide, np.remainder) and operands[1] == 0:
        raise ZeroDivisionError
    return as_python(operations.ufunc(recording, ufunc, "__call__", operands, {}))


def as_python(x: Any) -> Any:
    """A scalar as Python's own number."""
    if type(x) is Scalar:
        (x := Scalar(x.recording, x.node)).is_python = True
    return x.item() if isinstance(x, np.generic) else x


def _method(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **options: self.__array_function__(fn, (), (self, *args), options)


class Value:
    """`operations.py` and `indexing.py` record what is done with it."""

    __slots__ = ()
    __array_priority__ = 1e6
    is_python = False
    recording: Recording
    node: Node

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return operations.ufunc(self.recording, ufunc, method, inputs, options)

    def __array_function__(self, fn: Any, _: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return operations.function(self.recording, fn, args, options)

    @property
    def like(self) -> Any:
        return self.node.like if type(self.node.like) is np.ndarray else np.zeros(*kind(self.node))

    shape = property(lambda self: self.like.shape)
    dtype = property(lambda self: self.like.dtype)
    ndim = property(lambda self: self.like.ndim)
    size = property(lambda self: self.like.size)
    T = property(_method(np.transpose))
    real = property(_method(np.real))
    imag = property(_method(np.imag))
    at = property(lambda self: _Updates(self, None))
    conj = conjugate = _unary(np.conjugate)

    def known(self, use: str) -> Any:
        """Its NumPy value, for a `use` that needs one."""
        if not (node := self.node).is_known:
            self.recording.refuse(f"{use} a value that depends on `t` or `y`")
        return node.like

    def __bool__(self) -> bool:
        if self.node.is_known or self.size != 1:
            return bool(self.node.like)
        return self.recording.decide(self.item().node)

    def __hash__(self) -> int:
        return hash(self.known("looks up in a dictionary or a set"))

    def __float__(self) -> float:
        return float(self.known("needs as a Python number"))

    def __complex__(self) -> complex:
        return complex(self.known("needs as a Python number"))

    def __int__(self) -> int:
        return int(self.known("needs as a Python number"))

    def __index__(self) -> int:
        return operator.index(self.known("counts or indexes with"))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        known = np.array(self.known("hands to compiled code"), dtype, copy=copy).view()
        known.flags.writeable = bool(copy)
        return known

    def __round__(self, digits: int | None = None) -> Any:
        return as_python(np.rint(self).astype(int) if digits is None else np.round(self, digits))

    def __floor__(self) -> Any:
        return as_python(np.floor(self).astype(int))

    def __ceil__(self) -> Any:
        return as_python(np.ceil(self).astype(int))

    def __trunc__(self) -> Any:
        return as_python(self.astype(int))

    def __format__(self, _: str) -> str:
        """Only the message of an exception can hold it, which the solve raises anew."""
        return "?"

    def __getitem__(self, index: Any) -> Any:
        if self.is_python:
            raise TypeError("A number cannot be indexed.")
        return indexing.read(self, index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"NumPy's arrays have no attribute {name!r}.")
        return getattr(np.asarray(self) if self.node.is_known else self.known(f"uses `.{name}` of"), name)

    def astype(self, dtype: Any, **_: Any) -> Any:
        return operations.converted(self, np.dtype(operations.revealed(dtype)))

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: Any = "C") -> Any:
        return np.ravel(self, order).copy()

    def copy(self, order: str = "C") -> Any:
        return (
            Scalar(self.recording, self.node)
            if type(self) is Scalar
            else Array(self.recording, self.node, self.like.copy(order))
        )

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, _: Any) -> Any:
        return self.copy("K")

    def item(self) -> Any:
        return as_python(self if type(self) is Scalar else self.reshape(1)[0])

    def tolist(self) -> Any:
        return self.item() if not self.ndim else [self[i].tolist() for i in range(self.shape[0])]


class StandIn:
    """What a recorded function sees in place of an object from outside."""

    __slots__ = ()
    __array_ufunc__ = None
    _original: Any


class Scalar(Value):
    """It is never known."""

    __slots__ = ("is_python", "node", "recording")

    def __init__(self, recording: Recording, node: Node) -> None:
        self.recording, self.node, self.is_python = recording, node, False


class Array(Value):
    """`like` is laid out as NumPy's array would be, and so tells which operations give views.

    A view has no node of its own, but a `source`: its base, and how it is taken from that.
    """

    __slots__ = ("_node", "_seen", "elements", "is_outside", "like", "recording", "source", "was_written", "written")

    def __init__(self, recording: Recording, node: Node, like: Any = None, source: Any = None) -> None:
        self.recording, self._node, self.like = recording, node, node.like if like is None else like  # type: ignore[misc]
        self.source, self._seen, self.is_outside = source, source and source.base.node, False
        self.was_written = False
        self.elements: dict[int, Any] = {}  # Those that have been read or written singly, by their flat places.
        self.written: set[int] = set()  # Of those, the ones that the node does not have yet.

    @property
    def node(self) -> Node:  # type: ignore[override]
        if self.written:
            self._node, self.written = indexing.assembled(self, self._node), set()
        elif self.source is not None and (now := self.source.base.node) is not self._seen:
            self._node, self._seen, self.elements = self.source.read(now), now, {}
        return self._node

    def replace(self, node: Node) -> None:
        """Overwrite all of it."""
        self.before_writing()
        if self.source is None:
            self._node, self.elements, self.written = node, {}, set()
        else:
            self.source.write(node)

    def before_writing(self) -> None:
        self.was_written = True
        if self.is_outside:
            self.recording.refuse("changes an array outside itself", SideEffectError)

    __hash__ = None  # type: ignore[assignment]

    def __len__(self) -> int:
        return len(self.like)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self.like)))

    def __contains__(self, x: Any) -> bool:
        return bool((self == x).any())

    def __getitem__(self, index: Any) -> Any:
        place = indexing.flat_place(self.like.shape, index)
        if place is None:
            return indexing.read(self, index)
        node = self._node if self.source is None else self.node
        if (element := self.elements.get(place)) is None:
            element = self.elements[place] = indexing.element(self.recording, node, place)
        return element

    def __setitem__(self, index: Any, value: Any) -> None:
        self.before_writing()
        place = None if self.source is not None else indexing.flat_place(self.like.shape, index)
        if place is None or (element := indexing.as_element(value, self.like.dtype)) is None:
            return indexing.write(self, index, value)
        self.elements[place] = element
        return self.written.add(place)

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1) -> None:
        self[...] = np.sort(self, axis)


class _Updates:
    """JAX's `x.at[index].set(value)`."""

    def __init__(self, array: Any, index: Any) -> None:
        self._array, self._index, array.recording.uses_jax = array, index, True

    def __getitem__(self, index: Any) -> "_Updates":
        return _Updates(self._array, index)

    def set(self, value: Any) -> Any:
        (copy := self._array.copy())[self._index] = value
        return copy

    def add(self, value: Any) -> Any:
        if indexing.is_basic(self._index):
            return self.set(self._array[self._index] + value)
        np.add.at(copy := self._array.copy(), self._index, value)
        return copy


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    def method(self: Array, other: Any) -> Any:
        if self.recording.uses_jax:
            self.recording.refuse("updates in place what may be one of JAX's arrays")
        return self.__array_ufunc__(ufunc, "__call__", self, other, out=(self,))

    return method


def _add_operators() -> None:
    arithmetic = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide}
    others = {"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "matmul": np.matmul}
    others |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    for name, ufunc in (arithmetic | others).items():
        like = DOUBLE if name in arithmetic else None
        setattr(Value, f"__{name}__", _operator(ufunc, like))
        setattr(Value, f"__r{name}__", _operator(ufunc, like, True))
        setattr(Array, f"__i{name}__", _in_place(ufunc))
    comparisons = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
    for name, ufunc in (comparisons | {"eq": np.equal, "ne": np.not_equal}).items():
        setattr(Value, f"__{name}__", _operator(ufunc, FLAG))
    for name, ufunc in {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}.items():
        setattr(Value, f"__{name}__", _unary(ufunc))
    setattr(Value, "__divmod__", lambda self, other: (self // other, self % other))  # noqa: B010
    for name in _METHODS:
        setattr(Value, name, _method(getattr(np, name)))


_add_operators()
