"""Recording NumPy's functions. Each runs on placeholders too, which gives NumPy's own shapes, dtypes and errors."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from . import constructors, indexing, masks, sparse, values
from .calls import filled, template
from .graph import DOUBLE, FLAG, LITERAL, NUMBER, TRACER, Node, kind
from .paths import Recording
from .program import typed
from .rules import (
    FUNCTIONS,
    INVERTING,
    LEADING_OPERANDS,
    OF_ARRAYS,
    OF_SEQUENCES,
    REDUCTIONS,
    keeps_doubles,
    ufunc_rule,
)


def revealed(x: Any) -> Any:
    """The object that `x` stands in for."""
    return x._original if issubclass(type(x), values.StandIn) else x


def is_unknown(x: Any) -> bool:
    if (cls := type(x)) in (list, tuple, dict):
        return any(map(is_unknown, x.values() if cls is dict else x))
    if issubclass(cls, values.Value):
        return not x.node.is_known
    return cls is masks.Masked or issubclass(cls, jax.core.Tracer)


def plain(x: Any) -> Any:
    """A known `x`, as a library's function would get it. That must not write to it."""
    if (cls := type(x)) in (list, tuple):
        return cls(map(plain, x))
    if cls is dict:
        return {key: plain(value) for key, value in x.items()}
    return x.__array__() if cls is values.Array else revealed(x)


def known(recording: Recording, value: Any) -> Node:
    """A zero that the code itself holds stays in sight, since it can show that two branches meet."""
    if (type(value) is float and value) or (type(value) is np.ndarray and value.dtype.kind in "fc"):
        return Node(NUMBER, (), value)
    if (
        not isinstance(value, np.ndarray | np.generic | int | float | complex)
        or np.result_type(value).kind not in "biufc"
    ):
        recording.refuse(f"computes with a `{type(value).__name__}`")
    is_zero = not isinstance(value, np.ndarray) and value == 0 and 0 in recording.literals
    return Node(NUMBER if np.result_type(value).kind in "fc" and not is_zero else LITERAL, (), value)


def own(recording: Recording, x: Any) -> Any:
    """NumPy's or JAX's array as one of ours. Anything else stays as it is."""
    if isinstance(x, jax.core.Tracer):
        node = recording.tracers.setdefault(id(x), Node(TRACER, (), x))
        if x.shape:
            return values.Array(recording, node, np.zeros(*kind(node)))
        return values.as_python(values.Scalar(recording, node)) if x.weak_type else values.Scalar(recording, node)
    if isinstance(x, values.StandIn) and hasattr(type(x._original), "__array__"):  # Such as a column of a table.
        x = np.asarray(x._original)
    if isinstance(x, jax.Array):
        x, recording.uses_jax = np.asarray(x)[()], True
    return values.Array(recording, known(recording, x)) if type(x) is np.ndarray and x.dtype.kind in "biufc" else x


def node_of(recording: Recording, x: Any) -> Node:
    if not isinstance(x, values.Value):
        x = constructors.array(recording, x) if type(x) in (list, tuple, range) else own(recording, x)
    return x.node if isinstance(x, values.Value) else known(recording, x)


def placeholder(node: Node) -> Any:
    return np.ones(*kind(node))[()] if node.op is TRACER else node.like


def recorded(recording: Recording, op: Any, args: Sequence[Node], like: Any, options: Hashable = None) -> Node:
    """An integer's placeholder is zero, which can index anything."""
    like = np.asarray(like)
    if not like.shape and like.dtype in (float, bool):
        return recording.add(op, tuple(args), DOUBLE if like.dtype == float else FLAG, options)
    return recording.add(op, tuple(args), (np.zeros_like(like) if like.dtype.kind in "iu" else like)[()], options)


def value_of(recording: Recording, node: Node) -> Any:
    if np.ndim(node.like):
        return values.Array(recording, node)
    return node.like if node.is_known else values.Scalar(recording, node)


def result(recording: Recording, op: Any, args: Sequence[Node], like: Any, options: Hashable = None) -> Any:
    """Of an operation that gives `like` on the placeholders of its `args`. That is its value, if they are known."""
    if all([x.is_known for x in args]):
        return own(recording, like) if np.ndim(like) else like
    return value_of(recording, recorded(recording, op, args, like, options))


def converted(x: "values.Value", dtype: np.dtype) -> Any:
    if dtype == x.dtype or (dtype.kind == "O" and not x.node.is_known):
        return x.copy("K")
    like = np.asarray(x.node.like if x.node.is_known else x.like)
    return result(x.recording, typed, [x.node], like.astype(dtype)[()], dtype)


def _number(recording: Recording, fn: np.ufunc, place: int, x: Any) -> Node:
    """Among floats an integer is one too, so that 10 and 10.5 share a program. An exponent in the code stays there."""
    is_exponent = place == 1 and fn in (np.power, np.float_power) and x in recording.literals
    return Node(LITERAL if is_exponent or (x == 0 and fn.types[-1].endswith("?")) else NUMBER, (), float(x))


def _operands(recording: Recording, fn: np.ufunc, inputs: Sequence[Any]) -> list[Node]:
    nodes = [Node(LITERAL, (), x) if type(x) is int else node_of(recording, x) for x in inputs]
    if all([x.is_known for x in nodes]) or not any([kind(x)[1].kind in "fc" for x in nodes]):
        return nodes
    pairs = enumerate(zip(inputs, nodes, strict=True))
    return [_number(recording, fn, i, x) if isinstance(x, int | float | np.integer) else node for i, (x, node) in pairs]


def _doubles(recording: Recording, fn: np.ufunc, inputs: Sequence[Any]) -> tuple[Node, ...] | None:
    """The operands in the commonest case, whose result is a double too: an unknown one, and perhaps a number."""
    if type(first := inputs[0]) is not values.Scalar or first.node.like is not DOUBLE or not keeps_doubles(fn):
        return None
    if len(inputs) == fn.nin == 1:
        return (first.node,)
    is_plain = len(inputs) == fn.nin == 2 and type(inputs[1]) in (float, int)
    return (first.node, _number(recording, fn, 1, inputs[1])) if is_plain else None


def _by_method(recording: Recording, ufunc: np.ufunc, method: str, inputs: Any, options: dict[str, Any]) -> Any:
    if method == "at" and ufunc in (np.add, np.subtract):
        return indexing.accumulate(inputs[0], inputs[1], inputs[2] if ufunc is np.add else np.negative(inputs[2]))
    if method == "reduce" and ufunc in REDUCTIONS:
        return function(recording, REDUCTIONS[ufunc], inputs, {"axis": 0} | options if len(inputs) == 1 else options)
    if method == "outer":
        a, b = (constructors.array(recording, x) for x in inputs)
        return ufunc(np.reshape(a, np.shape(a) + (1,) * np.ndim(b)), b, **options)
    return foreign(recording, getattr(ufunc, method), inputs, options)


def ufunc(recording: Recording, fn: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    if method == "__call__" and not options and (nodes := _doubles(recording, fn, inputs)):
        return values.Scalar(recording, recording.add(ufunc_rule(fn), nodes, DOUBLE))
    if masks.Masked in map(type, inputs):
        return masks.applied(fn, method, inputs, options)
    if method != "__call__":
        return _by_method(recording, fn, method, inputs, options)
    if options or len(inputs) > fn.nin:
        return _with_options(recording, fn, inputs, **options)
    if (rule := ufunc_rule(fn)) is None or fn.nout > 1:
        return foreign(recording, fn, inputs, options)
    if fn is np.matmul and (found := sparse.if_mostly_zero(recording, *inputs)) is not None:
        return found
    operands = _operands(recording, fn, inputs)
    return result(recording, rule, operands, fn(*map(placeholder, operands)))


def _with_options(
    recording: Recording, fn: np.ufunc, inputs: Sequence[Any], out: Any = None, where: Any = True, dtype: Any = None
) -> Any:
    out = inputs[fn.nin] if len(inputs) > fn.nin else out[0] if type(out) is tuple else out
    found = ufunc(recording, fn, "__call__", inputs[: fn.nin], {})
    found = found if where is True else function(recording, np.where, (where, found, 0 if out is None else out), {})
    return _into(recording, out, found if dtype is None else found.astype(revealed(dtype)))


def _into(recording: Recording, out: Any, found: Any) -> Any:
    if out is None:
        return found
    if type(out) is not values.Array:
        recording.refuse("updates an array that a library made")
    if not np.can_cast(found.dtype, out.dtype, "same_kind"):
        raise TypeError(f"Cannot cast {found.dtype} to {out.dtype}.")
    out[...] = found
    return out


def foreign(recording: Recording, fn: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """The call of a library's function that has no rule."""
    if is_unknown([*args, options]):
        name = getattr(fn, "__name__", type(fn).__name__)
        recording.refuse(f"calls `{name}` on a value that depends on `t` or `y`")
    found = fn(*plain(args), **plain(options))
    return type(found)(own(recording, x) for x in found) if type(found) in (list, tuple) else own(recording, found)


class Call(NamedTuple):
    """The options of a recorded function. `output` picks one of several."""

    rule: Callable[..., Any]
    arguments: Hashable
    output: int | None


def _called(call: Call, *operands: Any) -> Any:
    args, options = filled(call.arguments, operands)
    found = call.rule(*args, **options)
    return found if call.output is None else found[call.output]


class _View(NamedTuple):
    """How the result of a function lies in its first operand."""

    base: "values.Array"
    fn: Callable[..., Any]
    call: Call
    others: Sequence[Node]

    def _of(self, array: np.ndarray) -> np.ndarray:
        return _called(self.call._replace(rule=self.fn), array, *(x.like for x in self.others))

    def read(self, node: Node) -> Node:
        return result(self.base.recording, _called, [node, *self.others], self._of(placeholder(node)), self.call).node

    def write(self, node: Node) -> None:
        if kind(node)[1] != self.base.dtype:
            self.base.recording.refuse("writes to a part of a complex array")
        places = np.unravel_index(self._of(np.arange(self.base.size).reshape(self.base.shape)), self.base.shape)
        self.base[places] = value_of(self.base.recording, node)


def _as_arrays(recording: Recording, fn: Any, place: Any, x: Any) -> Any:
    """JAX takes no list in place of an array."""
    if type(x) not in (list, tuple, range):
        return revealed(own(recording, x))
    if fn in OF_SEQUENCES and place in range(OF_SEQUENCES[fn]):
        return [constructors.array(recording, part) for part in x]
    is_option = place != 0 and fn not in OF_ARRAYS and all(isinstance(i, int | np.integer) for i in jax.tree.leaves(x))
    return x if is_option or fn is np.block else constructors.array(recording, x)


def function(recording: Recording, fn: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    if args and type(args[0]) is masks.Masked:
        return masks.reduced(fn, *args, **options)
    if fn in constructors.BY_NUMPY:
        return constructors.BY_NUMPY[fn](recording, *args, **options)
    if "out" in options:
        out, options = options["out"], {name: x for name, x in options.items() if name != "out"}
        return _into(recording, out, function(recording, fn, args, options))
    if fn is np.dot and len(args) == 2 and (found := sparse.if_mostly_zero(recording, *args)) is not None:
        return found
    if fn not in FUNCTIONS or (fn is np.where and len(args) == 1):
        return foreign(recording, fn, args, options)
    return call(recording, fn, FUNCTIONS[fn], args, options)


def _parsed(recording: Recording, fn: Any, arguments: Any) -> tuple[Hashable, list[Node], list[Any]]:
    """The template of a call, its operands, and their placeholders."""
    nodes, placeholders, most = list[Node](), list[Any](), LEADING_OPERANDS.get(fn, np.inf)

    def operand(x: Any) -> Node | None:
        if not (
            isinstance(x, values.Value | np.ndarray)
            or (isinstance(x, float | complex | np.inexact) and len(nodes) < most)
        ):
            return None
        node = node_of(recording, x)
        placeholders.append(x.like if type(x) is values.Array and not node.is_known else placeholder(node))
        return node

    slots = template(arguments, operand, nodes)
    if fn in INVERTING and not nodes[0].is_known:
        placeholders[0] = np.ones_like(placeholders[0]) * np.eye(*placeholders[0].shape[-2:], dtype=np.bool_)
    return slots, nodes, placeholders


def call(recording: Recording, fn: Any, rule: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """`fn` gives the result on NumPy's arrays, and `rule` on JAX's."""
    args = [_as_arrays(recording, fn, i, x) for i, x in enumerate(args)]
    options = {name: _as_arrays(recording, fn, name, x) for name, x in options.items()}
    slots, nodes, placeholders = _parsed(recording, fn, (args, options))
    found, base = _called(Call(fn, slots, None), *placeholders), args[0] if args else None

    def output(like: Any, place: int | None) -> Any:
        if type(base) is values.Array and like is placeholders[0]:
            return base
        value = result(recording, _called, nodes, like, how := Call(rule, slots, place))
        if type(value) is type(base) is values.Array and np.may_share_memory(like, placeholders[0]):
            return values.Array(recording, value.node, like, _View(base, fn, how, nodes[1:]))
        return value

    return type(found)(map(output, found, range(len(found)))) if type(found) in (list, tuple) else output(found, None)


def of_jax(recording: Recording, fn: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """The call of one of JAX's own functions of arrays, which NumPy lacks."""
    if any(map(callable, (*args, *options.values()))):
        recording.refuse("hands a function to JAX")
    nodes: list[Node] = []
    arguments = template((args, options), lambda x: x.node if isinstance(x, values.Value) else None, nodes)
    how = Call(fn, arguments, None)
    aval = jax.eval_shape(lambda *x: _called(how, *x), *(jax.ShapeDtypeStruct(*_kind_in_jax(x)) for x in nodes))
    return value_of(recording, recorded(recording, _called, nodes, np.ones(aval.shape, aval.dtype), how))


def _kind_in_jax(node: Node) -> tuple[tuple[int, ...], np.dtype]:
    return kind(node)[0], jax.dtypes.canonicalize_dtype(kind(node)[1])
