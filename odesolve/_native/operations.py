"""JAX's primitives on arrays, as nodes of a graph."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from .elementwise import ELEMENTWISE
from .graph import Builder, Var

Parts = Sequence[Var]
_REDUCTIONS = {f"reduce_{x}": x for x in ("and", "max", "min", "or", "xor")} | {
    "reduce_sum": "add",
    "reduce_prod": "mul",
}
_SCATTERS = {"scatter": ""} | {f"scatter-{x}": x for x in ("add", "max", "min", "mul", "sub")}
_KEPT_PARAMS = ("new_dtype", "rounding_method", "rounds", "word", "y")
# These treat the two parts of a complex number or a key alike and apart.
PARTWISE = frozenset(
    """
    add add_any broadcast_in_dim concatenate dynamic_slice dynamic_update_slice empty2 gather neg odesolve_unset pad
    odesolve_windows reduce_sum reshape rev scatter scatter-add scatter-sub select_n slice split squeeze stack sub tile
    transpose unstack
    """.split()  # noqa: SIM905
)


class Operation:
    """One equation. Its methods are named for primitives, and take one part of each operand."""

    def __init__(self, builder: Builder, equation: JaxprEqn, part_dtypes: Callable[[Any], list[np.dtype]]) -> None:
        self.builder, self.name, self.params = builder, equation.primitive.name, equation.params
        self.avals: list[Any] = [x.aval for x in equation.outvars]
        self.shape, self.dtypes, self.part = self.avals[0].shape, part_dtypes(self.avals[0]), 0

    def results(self, operands: Sequence[Parts]) -> list[Parts] | None:
        """`None` if it is a case that is not supported."""
        if self.name in _PAIRING:
            return [_PAIRING[self.name](self, *operands)]
        if self.name not in PARTWISE and max(map(len, (self.dtypes, *operands))) > 1:
            return None
        found = []
        for part in range(len(self.dtypes)):
            self.part = part
            if (result := OPERATIONS[self.name](self, *(x[part % len(x)] for x in operands))) is None:
                return None
            found.append([result] if isinstance(result, Var) else result)
        return list(zip(*found, strict=True))

    def node(self, name: str, *inputs: Var, **params: Any) -> Var:
        return self.builder.add(name, inputs, self.shape, self.dtypes[0], **params)

    def converted(self, x: Var) -> Var:
        dtype = self.dtypes[0]
        return x if x.dtype == dtype else self.builder.add("convert_element_type", [x], x.shape, dtype, new_dtype=dtype)

    def full(self, x: Var) -> Var:
        return self.builder.broadcast(x, self.shape, range(len(x.shape)))

    def elementwise(self, *operands: Var) -> Var:
        operands = tuple(map(self.converted, operands)) if self.name == "mul" else operands
        params = {name: self.params[name] for name in _KEPT_PARAMS if name in self.params}
        if self.name == "convert_element_type":
            return self.converted(operands[0])
        return self.node(self.name, *(self.full(x) if x.shape else x for x in operands), **params)

    def odesolve_power(self, x: Var, y: Var) -> Var:
        """The power of a norm need not wait for its square root."""
        if (square := x.argument_of("sqrt")) is not None:
            x, y = square, self.node("mul", y, self.builder.constant(np.array(0.5, y.dtype)))
        return self.node(self.name, x, y)

    def log1p(self, x: Var) -> Var:
        """Softplus and `logaddexp` take it only between 0 and 1."""
        gap = x.argument_of("exp", "neg", "abs") if x.dtype == np.float32 else None
        return self.elementwise(x) if gap is None else self.node("odesolve_softplus_rest", gap)

    def broadcast_in_dim(self, x: Var) -> Var:
        return self.builder.broadcast(x, self.shape, self.params["broadcast_dimensions"])

    def empty2(self) -> Var:
        return self.builder.broadcast(self.builder.constant(np.zeros((), self.dtypes[0])), self.shape)

    def iota(self) -> Var:
        return self.node("iota", axis=self.params["dimension"])

    def _transposed(self, x: Var, order: Sequence[int] | None) -> Var:
        if order is None or list(order) == sorted(order):
            return x
        return self.builder.add("transpose", [x], tuple(x.shape[i] for i in order), x.dtype, order=tuple(order))

    def transpose(self, x: Var) -> Var:
        return self._transposed(x, self.params["permutation"])

    def reshape(self, x: Var) -> Var:
        return self.builder.reshaped(self._transposed(x, self.params["dimensions"]), self.shape)

    def squeeze(self, x: Var) -> Var:
        return self.builder.reshaped(x, self.shape)

    def tile(self, x: Var) -> Var:
        shape = tuple(size for pair in zip(self.params["reps"], x.shape, strict=True) for size in pair)
        return self.builder.reshaped(self.builder.broadcast(x, shape, range(1, len(shape), 2)), self.shape)

    def slice(self, x: Var) -> Var:
        steps = tuple(self.params["strides"] or [1] * len(x.shape))
        return self.node("slice", x, starts=tuple(self.params["start_indices"]), steps=steps)

    def rev(self, x: Var) -> Var:
        steps = tuple(-1 if axis in self.params["dimensions"] else 1 for axis in range(len(x.shape)))
        return self.node(
            "slice", x, starts=tuple((n - 1) * (s < 0) for n, s in zip(x.shape, steps, strict=True)), steps=steps
        )

    def split(self, x: Var) -> list[Var]:
        sizes = list(map(int, self.params["sizes"]))
        starts = itertools.accumulate(sizes, initial=0)
        return [self.builder.part(x, self.params["axis"], *pair) for pair in zip(starts, sizes, strict=False)]

    def unstack(self, x: Var) -> list[Var]:
        return [self.builder.row(x, self.params["axis"], i) for i in range(len(self.avals))]

    def concatenate(self, *parts: Var) -> Var:
        return self.node("concatenate", *parts, axis=self.params["dimension"])

    def stack(self, *rows: Var) -> Var:
        return self.builder.stacked(rows, self.params["axis"])

    def pad(self, x: Var, padding: Var) -> Var:
        """Negative padding cuts elements off first."""
        starts, steps = [], []
        for axis, (low, _, interior) in enumerate(self.params["padding_config"]):
            step = int(interior) + 1
            first = max(-(low // step), 0)
            stop = min(x.shape[axis], (self.shape[axis] - 1 - low) // step + 1)
            x = x if (first, stop) == (0, x.shape[axis]) else self.builder.part(x, axis, first, max(stop - first, 0))
            starts.append(int(low) + first * step)
            steps.append(step)
        if not x.size:
            return self.full(padding)
        return (
            x
            if x.shape == self.shape and not any(starts)
            else self.node("pad", x, padding, starts=tuple(starts), steps=tuple(steps))
        )

    def dynamic_slice(self, *operands: Var) -> Var:
        return self.node("dynamic_slice", *operands, slice_sizes=self.shape)

    def dynamic_update_slice(self, x: Var, update: Var, *starts: Var) -> Var:
        if update.shape == x.shape:
            return update
        return self.node("dynamic_update_slice", x, update, *starts) if update.size else x

    def gather(self, x: Var, indices: Var) -> Var | None:
        mode, sizes = self.params["mode"], tuple(self.params["slice_sizes"])
        fills = mode == lax.GatherScatterMode.FILL_OR_DROP
        if mode == lax.GatherScatterMode.ONE_HOT or not x.size or (fills and self.avals[0].dtype.name == "key<fry>"):
            return None
        value = (np.real, np.imag)[self.part](self.params["fill_value"]) if fills else None
        fill = [self.builder.constant(np.array(value).astype(x.dtype))] if fills else []
        numbers = _numbers(self.params)
        is_inside = _lie_inside(indices, [x.shape[axis] - sizes[axis] for axis in numbers[2]])
        return self.node("gather", x, indices, *fill, numbers=numbers, slice_sizes=sizes, is_inside=is_inside)

    def scatter(self, x: Var, indices: Var, updates: Var) -> Var | None:
        if self.name == "scatter" and self.params["update_jaxpr"] is not None:
            return None
        options = {"combine": _SCATTERS[self.name], "clips": self.params["mode"] == lax.GatherScatterMode.CLIP}
        numbers = _numbers(self.params)
        is_inside = set(numbers[2]) <= set(numbers[1]) and _lie_inside(indices, [x.shape[i] - 1 for i in numbers[2]])
        return (
            self.node("scatter", x, updates, indices, numbers=numbers, is_inside=is_inside, **options)
            if updates.size
            else x
        )

    def reduce(self, x: Var) -> Var:
        axes = tuple(map(int, self.params["axes"]))
        return self.node("reduce", x, combine=_REDUCTIONS[self.name], axes=axes) if axes else x

    def dot_general(self, a: Var, b: Var) -> Var | None:
        """An outer product is elementwise, so that it shares a loop with the sum that it goes into."""
        numbers = self.params["dimension_numbers"]
        if self.dtypes[0].kind == "b":
            return None
        a, b = self.converted(a), self.converted(b)
        if any(len(own) for pair in numbers for own in pair):
            return self.node("dot", a, b, labels=_labels(a, b, numbers, len(self.shape)))
        return self.node(
            "mul", self.full(a), self.builder.broadcast(b, self.shape, range(len(a.shape), len(self.shape)))
        )

    def reduce_precision(self, x: Var) -> Var | None:
        limits = np.finfo(x.dtype) if x.dtype.kind == "f" else None
        is_exact = (
            limits and self.params["exponent_bits"] >= limits.nexp and self.params["mantissa_bits"] >= limits.nmant
        )
        return x if is_exact else None

    def odesolve_seeds(self) -> Var:
        return self.node(self.name, colours=self.params["colours"])

    def odesolve_windows(self, x: Var) -> Var:
        return self.node(self.name, x, steps=self.params["steps"], gaps=self.params["gaps"])

    def odesolve_unset(self, x: Var) -> Var:
        return self.node(self.name, x)


def _lie_inside(indices: Var, most: Sequence[int]) -> bool:
    return indices.bounds is not None and 0 <= indices.bounds[0] <= indices.bounds[1] <= min(most, default=-1)


def _labels(a: Var, b: Var, numbers: Any, kept: int) -> tuple[tuple[int, ...], ...]:
    (summed, batched), labels = numbers, []
    free = itertools.count(len(batched[0]))
    for x, own, shared in zip((a, b), summed, batched, strict=True):
        known = {axis: i for i, axis in enumerate(shared)} | {axis: kept + i for i, axis in enumerate(own)}
        labels.append(tuple(known[axis] if axis in known else next(free) for axis in range(len(x.shape))))
    return tuple(labels)


def _numbers(params: dict[str, Any]) -> tuple[tuple[int, ...], ...]:
    """Those of a gather and of a scatter correspond: window, collapsed, indexed and batch axes, then the indices'."""
    return tuple(tuple(map(int, axes)) for axes in params["dimension_numbers"])


_PAIRING: dict[str, Callable[..., Parts]] = {
    "complex": lambda operation, real, imaginary: [operation.full(*real), operation.full(*imaginary)],
    "real": lambda _, parts: parts[:1],
    "imag": lambda _, parts: parts[1:],
    "random_wrap": lambda operation, words: [
        operation.builder.row(*words, len(operation.shape), i) for i in range(len(operation.dtypes))
    ],
    "random_unwrap": lambda operation, parts: [operation.builder.stacked(parts, len(parts[0].shape))],
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(ELEMENTWISE, Operation.elementwise),
    **dict.fromkeys(_REDUCTIONS, Operation.reduce),
    **dict.fromkeys(_SCATTERS, Operation.scatter),
    **{
        name: getattr(Operation, name)
        for name in """
        broadcast_in_dim concatenate dot_general dynamic_slice dynamic_update_slice empty2 gather iota log1p
        odesolve_power odesolve_seeds odesolve_unset odesolve_windows pad reduce_precision reshape rev slice split
        squeeze stack tile transpose unstack
        """.split()  # noqa: SIM905
    },
    **_PAIRING,
}
