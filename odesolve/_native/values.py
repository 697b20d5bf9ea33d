"""Scalars and SIMD vectors in registers, and their basic arithmetic. Known numbers are folded as it is written."""

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .code import UNLIKELY, Code

BOOL, I8, I32, I64, F32, F64 = map(np.dtype, ("bool", "int8", "int32", "int64", "float32", "float64"))
TYPES = {BOOL: "i1", F32: "float", F64: "double"}
TYPES |= {np.dtype(f"{sign}int{bits}"): f"i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


def type_of(dtype: np.dtype, width: int = 1) -> str:
    return TYPES[dtype] if width == 1 else f"<{width} x {TYPES[dtype]}>"


def _binary(name: str, is_reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        other = like(self, other)
        return _OPERATIONS[name](other, self) if is_reflected else _OPERATIONS[name](self, other)

    return method


class Value:
    """One of width 1 stands for all lanes. `known` is its number, if that is known."""

    __slots__ = ("code", "dtype", "known", "text", "width")

    def __init__(self, code: Code, text: str, dtype: np.dtype, width: int = 1, known: Any = None) -> None:
        self.code, self.text, self.dtype, self.width, self.known = code, text, dtype, width, known

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.width)

    @property
    def typed(self) -> str:
        return f"{type_of(self.dtype, self.width)} {self.text}"

    __add__, __radd__, __sub__, __rsub__ = _binary("add"), _binary("add", True), _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")

    def __neg__(self) -> "Value":
        if self.dtype.kind != "f":
            return 0 - self
        if self.known is not None:
            return self if isinstance(self, Zero) else like(self, -self.known)
        return put(self.code, f"fneg {self.typed}", self.dtype, self.width)

    def __invert__(self) -> "Value":
        return self ^ -1

    def __lshift__(self, count: Any) -> "Value":
        return instruction("shl", self, like(self, count))

    def __rshift__(self, count: Any) -> "Value":
        return instruction("ashr" if self.dtype.kind == "i" else "lshr", self, like(self, count))


class Zero(Value):
    """A derivative that is zero by its structure. Unlike the number, it stays zero when it multiplies NaN."""

    __slots__ = ()


class Rare(Value):
    """A flag that is seldom set."""

    __slots__ = ()


class Element(Value):
    """One element of a vector, which is taken out only if an instruction needs it alone."""

    __slots__ = ("place", "vector")

    def __init__(self, vector: Value, place: int) -> None:
        self.code, self.dtype, self.width, self.known = vector.code, vector.dtype, 1, None
        self.vector, self.place = vector, place

    @property
    def text(self) -> str:  # type: ignore[override]
        return self.code.shared(f"extractelement {self.vector.typed}, i32 {self.place}")


def constant(code: Code, dtype: np.dtype, number: Any) -> Value:
    if dtype.kind == "f":
        number = float(dtype.type(number))
        text = "0x" + struct.pack(">d", number).hex()
    elif dtype.kind == "b":
        number = bool(number)
        text = str(number).lower()
    else:
        half = 1 << (8 * dtype.itemsize - 1)
        signed = (int(number) + half) % (2 * half) - half
        number, text = signed if dtype.kind == "i" else signed % (2 * half), str(signed)
    if (value := code.constants.get((dtype, text))) is None:
        value = code.constants[dtype, text] = Value(code, text, dtype, 1, number)
    return value


def structural_zero(code: Code, dtype: np.dtype) -> Value:
    return code.constants.setdefault(dtype, Zero(code, "0.0", dtype, 1, 0.0))


def like(x: Value, number: Any) -> Value:
    return number if isinstance(number, Value) else constant(x.code, x.dtype, number)


def put(code: Code, text: str, dtype: np.dtype, width: int) -> Value:
    """The result of an instruction that has no effect."""
    if (value := code.known.get((text, dtype))) is None:
        value = code.known[text, dtype] = Value(code, code.define(text), dtype, width)
    return value


def shuffle(first: Value, second: Value | None, places: Sequence[int]) -> Value:
    other, order = second.typed if second else f"{first.type} poison", ", ".join(f"i32 {i}" for i in places)
    return put(
        first.code, f"shufflevector {first.typed}, {other}, <{len(places)} x i32> <{order}>", first.dtype, len(places)
    )


def vector_of(constants: Sequence[Value]) -> Value:
    first = constants[0]
    return Value(first.code, f"<{', '.join(x.typed for x in constants)}>", first.dtype, len(constants))


def inserted(vector: Value, x: Value, place: int) -> Value:
    return put(x.code, f"insertelement {vector.typed}, {x.typed}, i32 {place}", x.dtype, vector.width)


def widened(x: Value, width: int) -> Value:
    if x.width == width:
        return x
    assert x.width == 1
    if x.known is not None:
        return Value(x.code, f"splat ({x.typed})", x.dtype, width)
    if isinstance(x, Element):
        return shuffle(x.vector, None, [x.place] * width)
    if (vector := x.code.known.get((x, width))) is None:
        single = inserted(Value(x.code, "poison", x.dtype, width), x, 0)
        vector = x.code.known[x, width] = shuffle(single, None, [0] * width)
    return vector


def instruction(name: str, a: Value, b: Value, dtype: np.dtype | None = None) -> Value:
    if a.width != b.width:
        a, b = widened(a, max(a.width, b.width)), widened(b, max(a.width, b.width))
    return put(a.code, f"{name} {a.typed}, {b.text}", a.dtype if dtype is None else dtype, a.width)


def call(name: str, dtype: np.dtype, width: int, *arguments: Value) -> Value:
    """Of a function that has no effect."""
    code, result = arguments[0].code, type_of(dtype, width)
    code.declare(f"declare {result} @{name}({', '.join(x.type for x in arguments)}) memory(none) nounwind willreturn")
    return put(code, f"call {result} @{name}({', '.join(x.typed for x in arguments)})", dtype, width)


def suffix(dtype: np.dtype, width: int) -> str:
    """How a type appears in the name of an intrinsic."""
    return f"v{width}" * (width > 1) + (f"f{8 * dtype.itemsize}" if dtype.kind == "f" else TYPES[dtype])


def intrinsic(name: str, first: Value, *others: Any) -> Value:
    arguments = [first, *(like(first, x) for x in others)]
    width = max(x.width for x in arguments)
    return call(
        f"llvm.{name}.{suffix(first.dtype, width)}", first.dtype, width, *(widened(x, width) for x in arguments)
    )


def _add(a: Value, b: Value) -> Value:
    """As in XLA, adding 0 leaves a negative zero as it is."""
    if a.known is not None:
        if b.known is not None and not isinstance(a, Zero) and not isinstance(b, Zero):
            return like(a, a.known + b.known)
        a, b = (b, a) if b.known is None or isinstance(a, Zero) else (a, b)
    return a if b.known == 0 else instruction("fadd contract" if a.dtype.kind == "f" else "add", a, b)


def _subtract(a: Value, b: Value) -> Value:
    if b.known == 0:
        return a
    if a.known is not None and b.known is not None:
        return like(a, a.known - b.known)
    return -b if isinstance(a, Zero) else instruction("fsub contract" if a.dtype.kind == "f" else "sub", a, b)


def _multiply(a: Value, b: Value) -> Value:
    if a.known is not None and not isinstance(b, Zero):
        a, b = b, a
    if isinstance(b, Zero) or (b.known == 0 and b.dtype.kind != "f"):
        return b
    if isinstance(a, Zero) or b.known == 1:
        return a
    if a.known is not None and b.known is not None:
        return like(a, a.known * b.known)
    return instruction("fmul contract" if a.dtype.kind == "f" else "mul", a, b)


def _divide(a: Value, b: Value) -> Value:
    """Of floats."""
    return a if isinstance(a, Zero) or b.known == 1 else instruction("fdiv", a, b)


def _bitwise(name: str, fold: Callable[[Any, Any], Any]) -> Callable[[Value, Value], Value]:
    def apply(a: Value, b: Value) -> Value:
        if a.known is not None:
            a, b = b, a
        if a.known is not None:
            return like(a, fold(a.known, b.known))
        if b.known is not None and name != "xor" and (not b.known or b.dtype == BOOL):
            return a if bool(b.known) == (name == "and") else b
        return instruction(name, a, b)

    return apply


def compare(name: str, a: Value, b: Any) -> Value:
    b, kind = like(a, b), a.dtype.kind
    if a.known is not None and b.known is not None:
        return constant(a.code, BOOL, getattr(operator, name)(a.known, b.known))
    if kind == "f":
        return instruction(f"fcmp {'u' if name == 'ne' else 'o'}{name}", a, b, BOOL)
    return instruction(f"icmp {'' if name in ('eq', 'ne') else 's' if kind == 'i' else 'u'}{name}", a, b, BOOL)


def equal(a: Value, b: Any) -> Value:
    return compare("eq", a, b)


def select(flag: Value, on_true: Any, on_false: Any) -> Value:
    a = on_true if isinstance(on_true, Value) else like(on_false, on_true)
    b = like(a, on_false)
    if flag.known is not None or a is b:
        return a if flag.known else b
    width = max(flag.width, a.width, b.width)
    text = f"select {flag.typed}, {widened(a, width).typed}, {widened(b, width).typed}"
    return put(a.code, text + f", {UNLIKELY}" * isinstance(flag, Rare), a.dtype, width)


def cast(name: str, x: Value, dtype: np.dtype) -> Value:
    return put(x.code, f"{name} {x.typed} to {type_of(dtype, x.width)}", dtype, x.width)


def bitcast(x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else cast("bitcast", x, np.dtype(dtype))


def as_bits(flags: Value) -> Value:
    """A vector of flags as a 64-bit integer."""
    bits = flags.code.shared(f"bitcast {flags.typed} to i{flags.width}")
    return put(flags.code, f"zext i{flags.width} {bits} to i64", I64, 1)


def any_set(flags: Value) -> Value:
    return flags if flags.width == 1 else compare("ne", as_bits(flags), 0)


_OPERATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "add": _add,
    "sub": _subtract,
    "mul": _multiply,
    "divide": _divide,
    **{name: _bitwise(name, getattr(operator, f"__{name}__")) for name in ("and", "or", "xor")},
    **{name: lambda a, b, name=name: compare(name, a, b) for name in ("lt", "le", "gt", "ge")},
}
