"""Recording a call of one of NumPy's functions that has a `Signature`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .graph import CALL, Call, Node, kind
from .operands import as_array, foreign, is_unknown, node_of, own, placeholder, plain, result, value_of
from .signatures import REFUSED_DTYPES, Parameter, Signature
from .templates import filled, template
from .ufuncs import into
from .values import UNKNOWN, Array, Recording, Scalar, Value

_PLAIN_OPTIONS = bool, int, float, str, type(None), np.generic, np.dtype, type, slice


class _UnmodelledError(Exception):
    """It names an argument that the rule does not take."""


class _Option(NamedTuple):
    """A known argument, which `template` leaves whole."""

    value: Any


def _hashable(x: Any) -> Any:
    x = x.tolist() if type(x) is np.ndarray else x
    if type(x) in (list, tuple, range):
        return tuple(map(_hashable, x))
    if not isinstance(x, _PLAIN_OPTIONS) or type(x) is slice:
        raise _UnmodelledError(type(x).__name__)
    return x.item() if isinstance(x, np.generic) else x


def _operand(recording: Recording, x: Any) -> Any:
    if type(x) in (Array, Scalar, int, float, bool, complex, type(None)):
        return x
    return as_array(recording, x) if type(x) in (list, tuple, range) else own(recording, x)


def _is_pythons(x: Any) -> bool:
    """Such a number adapts to the width of the other operands."""
    return (x.python if type(x) is Scalar else type(x)) in (float, complex)


def _argument(recording: Recording, parameter: Parameter, x: Any) -> Any:
    name, role, words = parameter
    if role == "array":
        return _operand(recording, x)
    if role == "arrays":
        return [part if _is_pythons(part) else as_array(recording, part) for part in x]
    if role == "option" and is_unknown(x):
        x = x.known(f"gives as `{name}`") if type(x) is Scalar else recording.refuse(f"gives as `{name}` {UNKNOWN}")
    if role == "absent" or (words and not (type(x) is str and x in words)):
        raise _UnmodelledError(name)
    return x if role == "out" else _Option(_hashable(plain(x)))


def _bound(recording: Recording, signature: Signature, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """The arguments that go by position, and the others."""
    parameters, count = signature.parameters, signature.positional
    if parameters[count - 1].role == "any":
        extra = len(args) - count + 1
        parameters = (*parameters[: count - 1], *[Parameter("", "array")] * extra, *parameters[count:])
        count = len(args)
    if len(args) > len(parameters):
        raise _UnmodelledError(f"{len(args)} arguments")
    leading = [_argument(recording, *pair) for pair in zip(parameters, args, strict=False)]
    others = {x.name: value for x, value in zip(parameters[count:], leading[count:], strict=False)}
    del leading[count:]
    names = {x.name: x for x in parameters[len(args) :]} if options else {}
    for name, x in options.items():
        if name not in names:
            raise _UnmodelledError(name)
        others[name] = _argument(recording, names[name], x)
    if not all(x.name in others for x in parameters[len(leading) : count]):
        raise _UnmodelledError("too few arguments")
    return leading + [others.pop(x.name) for x in parameters[len(leading) : count]], others


def applied(fn: Callable[..., Any], call: Call, operands: Any) -> Any:
    """The `call`, made with `fn` on these `operands`."""
    args, options = filled(call.arguments, operands)
    args = [x.value if type(x) is _Option else x for x in args]
    found = fn(*args, **{name: x.value if type(x) is _Option else x for name, x in options.items()})
    return found if call.output is None else found[call.output]


class _View(NamedTuple):
    """How the result of a function lies in one of its operands, at this `place` among them."""

    base: Array
    fn: Callable[..., Any]
    call: Call
    operands: Sequence[Node]
    place: int

    def _with(self, operands: Sequence[Any], base: Any) -> list[Any]:
        return [*operands[: self.place], base, *operands[self.place + 1 :]]

    def _of(self, array: np.ndarray) -> np.ndarray:
        return applied(self.fn, self.call, self._with(list(map(placeholder, self.operands)), array))

    def read(self, node: Node) -> Node:
        like = self._of(placeholder(node))
        return result(self.base.recording, CALL, self._with(self.operands, node), like, self.call).node

    def write(self, node: Node) -> None:
        if kind(node)[1] != self.base.dtype:
            self.base.recording.refuse("writes to a part of a complex array")
        places = np.unravel_index(self._of(np.arange(self.base.size).reshape(self.base.shape)), self.base.shape)
        self.base[places] = value_of(self.base.recording, node)


def _placeholder(name: str, x: Any, node: Node, is_first: bool) -> Any:
    """NumPy would refuse that of a matrix as singular."""
    if type(x) is Scalar and x.python:
        return x.python(node.like)
    if node.is_known or type(x) is not Array:
        return placeholder(node)
    if not (is_first and name.startswith("linalg.")):
        return x.like
    return np.ones_like(x.like) * (np.eye(*x.shape[-2:], dtype=np.bool_) if x.ndim > 1 else True)


def _recorded(recording: Recording, fn: Callable[..., Any], name: str, arguments: Any) -> Any:
    values, nodes, likes = list[Any](), list[Node](), list[Any]()

    def operand(x: Any) -> Node | None:
        if type(x) in (_Option, bool, int, str, type(None)):
            return None
        node = node_of(recording, x)
        likes.append(_placeholder(name, x, node, not values))
        values.append(x)
        return node

    slots = template(arguments, operand, nodes)
    for dtype in [kind(x)[1] for x in nodes] if name in REFUSED_DTYPES and is_unknown(values) else ():
        if dtype.char in REFUSED_DTYPES[name]:
            recording.refuse(f"calls `{name}` on `{dtype}`")

    def output(like: Any, place: int | None) -> Any:
        call, arrays = Call(name, slots, place), [i for i, x in enumerate(values) if type(x) is Array]
        if same := [values[i] for i in arrays if like is likes[i]]:
            return same[0]
        value = result(recording, CALL, nodes, like, call)
        for i in arrays if type(value) is Array and like.base is not None else ():
            if np.may_share_memory(like, likes[i]):
                return Array(recording, value.node, like, _View(values[i], fn, call, nodes, i))
        return value

    found = applied(fn, Call(name, slots, None), likes)
    return type(found)(map(output, found, range(len(found)))) if type(found) in (list, tuple) else output(found, None)


def call(recording: Recording, fn: Any, signature: Signature, args: Sequence[Any], options: dict[str, Any]) -> Any:
    try:
        leading, others = _bound(recording, signature, args, options)
    except _UnmodelledError as error:
        if is_unknown([*args, options]):
            recording.refuse(f"calls `{signature.name}` with `{error}`, on {UNKNOWN}")
        return foreign(recording, fn, args, options)
    if recording.catches and signature.name.startswith("linalg.") and fn is not np.linalg.norm and is_unknown(leading):
        recording.refuse(f"could catch an error of `{signature.name}`")
    out = others.pop("out", None)
    found = _recorded(recording, fn, signature.name, (leading, others))
    return into(recording, out, found if isinstance(found, Value) or out is None else np.asarray(found))
