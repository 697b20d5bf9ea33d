"""What a recorded function computes with, in place of NumPy's scalars and arrays, and of Python's numbers.

An array whose values are all known behaves as NumPy's own. It is ours only so that unknown ones can be put in it.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from .graph import DOUBLE, FLAG, LITERAL, NUMBER, ROUNDINGS, Node, kind
from .paths import MOST_EDGES, Paths
from .ranges import Range, range_of
from .refusals import SideEffectError

_METHODS = """
    all any argmax argmin argsort clip cumprod cumsum diagonal dot max mean min prod ravel repeat round squeeze std sum
    swapaxes take trace var
""".split()  # noqa: SIM905
PYTHON_NUMBERS = frozenset({bool, complex, float, int})
UNKNOWN = "a value that depends on `t` or `y`"


class Recording(Paths):
    """Values ask it to record their operations. `record.py` gives it the functions that do.

    Attributes:
        catches: Whether the function's code has a `try`, so that an error of `math` or of an index must be a branch.
        literals: The numbers that are written in its code.
        reads_outside: Whether it reads anything that another function could change.
        reaches_jax: Whether it has met anything that is meant for JAX. It `uses_jax` if that took part in arithmetic.
        keeps_types: Whether it matters for now if `max(0, x)` is an integer or a float.
    """

    ufunc: Callable[..., Any]
    function: Callable[..., Any]
    foreign: Callable[..., Any]
    in_python: Callable[..., Any]
    to_python: Callable[..., Any]
    converted: Callable[..., Any]
    read: Callable[..., Any]
    write: Callable[..., Any]
    element: Callable[..., Any]
    as_element: Callable[..., Any]
    assembled: Callable[..., Node]

    def __init__(self, span: Range) -> None:
        super().__init__(span)
        self.uses_jax = self.reaches_jax = self.reads_outside = self.catches = self.keeps_types = False
        self.literals: set[Any] = set()
        self.tracers: dict[int, Node] = {}

    def require(self, condition: Any, error: type[Exception]) -> None:
        """The function raises the `error` unless the `condition` holds."""
        if isinstance(condition, Value) and not self.catches:
            self.guard(condition.node)
        elif not condition:
            raise error

    def refuse_effect(self, reason: str, cure: str = "Remove that side effect.") -> NoReturn:
        self.refuse(reason, cure, SideEffectError)


class StandIn:
    """What a recorded function sees in place of an object from outside, or of an array that is not plain.

    Its own names begin with an underscore, as it passes on all others.
    """

    __slots__ = ()
    __array_ufunc__: Any = None
    _original: Any
    _is_unknown = False

    def _as_array(self, recording: Recording) -> Any:
        """What `np.asarray` makes of it."""
        return recording.foreign(np.asarray, [self], {})

    def _in_ufunc(self, recording: Recording, fn: np.ufunc, method: str, inputs: Any, options: Any) -> Any:
        return recording.foreign(fn if method == "__call__" else getattr(fn, method), inputs, options)

    def _in_function(self, recording: Recording, fn: Any, args: Any, options: Any) -> Any:
        return recording.foreign(fn, args, options)


def revealed(x: Any) -> Any:
    """The object that `x` stands in for."""
    return x._original if issubclass(type(x), StandIn) else x


def _number(x: Any, keeps_zero: bool) -> Node:
    """A zero that is compared with stays in sight, since it can show that two branches meet."""
    return Node(LITERAL if keeps_zero and not x else NUMBER, (), float(x))


def _operator(ufunc: np.ufunc, like: Any = None, is_reflected: bool = False) -> Callable[..., Any]:
    """Most of a function is arithmetic on doubles, whose result is `like` this."""
    op, keeps_zero = ufunc.__name__, like is FLAG

    def method(self: "Value", other: Any) -> Any:
        cls, recording = type(other), self.recording
        is_python = self.python and (cls in PYTHON_NUMBERS or (cls is Scalar and other.python))
        if like is not None and (node := self.node).like is DOUBLE and not (is_python and recording.catches):
            if cls is Scalar:
                second = other.node if other.node.like is DOUBLE else None
            else:
                is_plain = cls is float or cls is int or cls is np.float64
                second = _number(other, keeps_zero) if is_plain else None
            if second is not None:
                node = recording.add(op, (second, node) if is_reflected else (node, second), like)
                return Scalar(recording, node, (bool if keeps_zero else float) if is_python else None)
        operands = (other, self) if is_reflected else (self, other)
        if is_python:
            return recording.in_python(ufunc, *operands)
        if getattr(cls, "__array_ufunc__", True) is None or (self.python and cls in (list, tuple, str)):
            return NotImplemented
        return recording.ufunc(ufunc, "__call__", operands, {})

    return method


def _unary(ufunc: np.ufunc) -> Callable[..., Any]:
    def method(self: "Value") -> Any:
        return self.recording.in_python(ufunc, self) if self.python else self.__array_ufunc__(ufunc, "__call__", self)

    return method


def _method(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **options: self.recording.function(fn, (self, *args), options)


class Value:
    """`python` is the type of a number that is Python's own, and `None` for one of NumPy's."""

    __slots__ = ()
    __array_priority__ = 1e6
    python: type | None = None
    recording: Recording
    node: Node

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return self.recording.ufunc(ufunc, method, inputs, options)

    def __array_function__(self, fn: Any, _: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return self.recording.function(fn, args, options)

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

    def known(self, use: str, cure: str = "") -> Any:
        """Its NumPy value, for a `use` that needs one."""
        if not (node := self.node).is_known:
            self.recording.refuse(f"{use} {UNKNOWN}", cure)
        return node.like

    def __bool__(self) -> bool:
        if self.node.is_known or self.size != 1:
            return bool(self.node.like)
        return self.recording.decide(self.reshape(1)[0].node)

    def __float__(self) -> float:
        return float(self.known("needs as a Python number"))

    def __complex__(self) -> complex:
        return complex(self.known("needs as a Python number"))

    def __int__(self) -> int:
        return int(self.known("needs as a Python number"))

    def __index__(self) -> int:
        return operator.index(self.known("counts or indexes with", "Index an array, or bound the integer."))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.known("hands to compiled code"), dtype)

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return self.recording.to_python(self, int, np.rint)
        return self.recording.to_python(np.round(self, digits), self.python) if self.python else np.round(self, digits)

    def __floor__(self) -> Any:
        return self.recording.to_python(self, int, np.floor)

    def __ceil__(self) -> Any:
        return self.recording.to_python(self, int, np.ceil)

    def __trunc__(self) -> Any:
        return self.recording.to_python(self, int)

    def _as_text(self, convert: Callable[[Any], str]) -> str:
        if self.node.is_known:
            return convert(self.node.like)
        self.recording.refuse_unless_raising(f"makes text of {UNKNOWN}")
        return "?"

    def __format__(self, spec: str) -> str:
        return self._as_text(lambda x: format(x, spec))

    def __str__(self) -> str:
        return self._as_text(str)

    def __repr__(self) -> str:
        return self._as_text(repr)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not any(hasattr(cls, name) for cls in (np.ndarray, self.python or self.dtype.type)):
            raise AttributeError(f"NumPy's arrays have no attribute {name!r}.")
        self.known(f"uses `.{name}` of")
        if not callable(getattr(np.ndarray, name)):
            return self.recording.foreign(getattr, (self, name), {})
        return lambda *args, **options: self.recording.foreign(getattr(np.ndarray, name), (self, *args), options)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        dtype = np.dtype(revealed(dtype))
        return self if dtype == self.dtype and not copy else self.recording.converted(self, dtype)

    def conjugate(self) -> Any:
        return self if self.dtype.kind != "c" else _unary(np.conjugate)(self)

    conj = conjugate

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: Any = "C") -> Any:
        return np.ravel(self, order).copy()

    def copy(self, order: str = "C") -> Any:
        return Scalar(self.recording, self.node)

    def __copy__(self) -> Any:
        return self if self.python else self.copy("K")

    def __deepcopy__(self, _: Any) -> Any:
        return self.__copy__()

    def item(self) -> Any:
        return self.recording.to_python(self if type(self) is Scalar else self.reshape(1)[0])

    def tolist(self) -> Any:
        return self.item() if not self.ndim else [self[i].tolist() for i in range(self.shape[0])]  # type: ignore[index]


class Scalar(Value):
    """It is never known. But where Python needs an integer that has few values, each is a way of its own."""

    __slots__ = ("node", "python", "recording")

    def __init__(self, recording: Recording, node: Node, python: type | None = None) -> None:
        self.recording, self.node, self.python = recording, node, python

    def __bool__(self) -> bool:
        return self.recording.decide(self.node)

    def __getitem__(self, index: Any) -> Any:
        if self.python or type(index) is int:
            raise TypeError("A number cannot be indexed.")
        return self.recording.read(self, index)

    def __lshift__(self, other: Any) -> Any:
        return self.recording.foreign(operator.lshift, (self, other), {})

    def __rshift__(self, other: Any) -> Any:
        return self.recording.foreign(operator.rshift, (self, other), {})

    def __rlshift__(self, other: Any) -> Any:
        return self.recording.foreign(operator.lshift, (other, self), {})

    def __rrshift__(self, other: Any) -> Any:
        return self.recording.foreign(operator.rshift, (other, self), {})

    def enumerated(self) -> Any:
        """Its value on this way through the function, or `None` if it has too many."""
        dtype, (low, high) = self.dtype, range_of(self.node, self.recording.span)
        is_whole = dtype.kind in "biu" or self.node.op in ROUNDINGS
        if not (is_whole and high - low < MOST_EDGES):
            return None
        return (self.python or dtype.type)(self.recording.bisected(self.node, math.ceil(low), math.floor(high)))

    def known(self, use: str, cure: str = "") -> Any:
        return super().known(use, cure) if (value := self.enumerated()) is None else value

    def __hash__(self) -> int:
        return hash(self.known("looks up in a dictionary or a set", "Index an array, or bound the integer."))

    def _as_text(self, convert: Callable[[Any], str]) -> str:
        return super()._as_text(convert) if (value := self.enumerated()) is None else convert(value)


def flat_place(shape: tuple[int, ...], index: Any) -> int | None:
    """Of the one element that `index` names, if it does and is inside."""
    if type(index) is int and len(shape) == 1:
        return index % shape[0] if -shape[0] <= index < shape[0] else None
    place, parts = 0, index if type(index) is tuple else (index,)
    for i, size in zip(parts, shape, strict=False):
        if not (type(i) is int or isinstance(i, np.integer)) or not -size <= i < size:
            return None
        place = place * size + int(i) % size
    return place if len(parts) == len(shape) > 0 else None


class Array(Value):
    """`like` is laid out as NumPy's array would be, and so tells which operations give views.

    A view has no node of its own, but a `source`: its base, and how it is taken from that.

    Attributes:
        is_outside: Whether it outlives the call, so that a write to it is a side effect.
        is_lent: Whether it shares its memory with something that would not see a write.
    """

    __slots__ = (
        "_node", "_seen", "elements", "is_lent", "is_outside", "like", "recording", "source", "was_written", "written"
    )  # fmt: skip

    def __init__(self, recording: Recording, node: Node, like: Any = None, source: Any = None) -> None:
        self.recording, self._node, self.like = recording, node, node.like if like is None else like  # type: ignore[misc]
        self.source, self._seen = source, source and source.base.node
        self.was_written = self.is_outside = self.is_lent = False
        self.elements: dict[int, Any] = {}  # Those that have been read or written singly, by their flat places.
        self.written: set[int] = set()  # Of those, the ones that the node does not have yet.

    @property
    def node(self) -> Node:  # type: ignore[override]
        if self.written:
            self._node, self.written = self.recording.assembled(self, self._node), set()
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
            self.recording.refuse_effect("changes an array outside itself", "Make the array inside the function.")
        if self.is_lent:
            self.recording.refuse("writes to an array whose memory another object shares", "Work on a copy.")

    def lend(self) -> None:
        self.is_lent = True
        if self.source is not None:
            self.source.base.lend()

    def buffer(self) -> np.ndarray:
        """Its known values, which cannot be written to."""
        (values := np.asarray(self.known("hands to compiled code")).view()).flags.writeable = False
        return values

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        if not copy:
            self.lend()
        return np.array(self.buffer(), dtype, copy=copy)

    __hash__ = None  # type: ignore[assignment]

    def __len__(self) -> int:
        return len(self.like)

    def __iter__(self) -> Iterator[Any]:
        if self.is_outside and self.like.ndim == 1 and self._node.is_known:
            return iter(self._node.like)
        return map(self.__getitem__, range(len(self.like)))

    def __contains__(self, x: Any) -> bool:
        return bool((self == x).any())

    def __getitem__(self, index: Any) -> Any:
        place = flat_place(self.like.shape, index)
        if place is None:
            return self.recording.read(self, index)
        node = self._node if self.source is None else self.node
        if (element := self.elements.get(place)) is None:
            element = self.elements[place] = self.recording.element(node, place)
        return element

    def __setitem__(self, index: Any, value: Any) -> None:
        self.before_writing()
        place = None if self.source is not None else flat_place(self.like.shape, index)
        if place is None or (element := self.recording.as_element(value, self.like.dtype)) is None:
            return self.recording.write(self, index, value)
        self.elements[place] = element
        return self.written.add(place)

    def copy(self, order: str = "C") -> Any:
        node = self.node
        if node.is_known:
            return Array(self.recording, Node(node.op, (), np.array(node.like, order=order)))  # type: ignore[call-overload]
        return Array(self.recording, node, self.like.copy(order))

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
        if type(self._index) in (int, slice):
            return self.set(self._array[self._index] + value)
        np.add.at(copy := self._array.copy(), self._index, value)
        return copy


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    def method(self: Array, other: Any) -> Any:
        if self.recording.uses_jax:
            self.recording.refuse("updates in place what may be one of JAX's arrays", "Write `x = x + ...`.")
        return self.__array_ufunc__(ufunc, "__call__", self, other, out=(self,))

    return method


ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide}
OPERATORS = ARITHMETIC | {"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "matmul": np.matmul}
OPERATORS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
COMPARISONS |= {"eq": np.equal, "ne": np.not_equal}
UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}


def _add_operators() -> None:
    for name, ufunc in OPERATORS.items():
        like = DOUBLE if name in ARITHMETIC else None
        setattr(Value, f"__{name}__", _operator(ufunc, like))
        setattr(Value, f"__r{name}__", _operator(ufunc, like, True))
        setattr(Array, f"__i{name}__", _in_place(ufunc))
    for name, ufunc in COMPARISONS.items():
        setattr(Value, f"__{name}__", _operator(ufunc, FLAG))
    for name, ufunc in UNARY.items():
        setattr(Value, f"__{name}__", _unary(ufunc))
    setattr(Value, "__divmod__", lambda self, other: (self // other, self % other))  # noqa: B010
    for name in _METHODS:
        setattr(Value, name, _method(getattr(np, name)))


_add_operators()
