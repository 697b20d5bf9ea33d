"""From a jaxpr to its `Graph`."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from ..._linalg.evaluate import in_numpy
from ..._tracing.jaxprs import callee, opened, walk
from ..._tracing.primitives import CALLS, ELEMENTWISE, IDENTITIES, MOVING, READS, REDUCTIONS, SUMS, WRITES
from ..flatten import is_marked_continuous, keeping_marks
from ..stairs import library_function
from .graph import SHIFT, Graph, Moved, Step, Value, Whole

_GROUPED = ELEMENTWISE | REDUCTIONS | {"dot_general", "stop_gradient"}
_IN_GROUPED_CALLS = _GROUPED | CALLS | (MOVING - READS - WRITES)
_STEEP = frozenset({"acos", "acosh", "asin", "atan2", "cbrt", "pow", "rsqrt", "sqrt"})
_GENTLE = (_IN_GROUPED_CALLS | MOVING | SUMS | IDENTITIES) - _STEEP
# Steps on larger arrays are left alone, and a longer function of the user's is opened.
_LARGEST_GROUPED, _LONGEST_CALL = 1024, 64
# Elements are followed in arrays up to this size, or up to so many times the count of equations.
_LARGEST_FOLLOWED, _FOLLOWED_FOR_AN_EQUATION = 2**14, 16


def _size(equation: JaxprEqn) -> float:
    """Of its largest array."""
    avals: list[Any] = [x.aval for x in (*equation.invars, *equation.outvars)]
    if not all(isinstance(getattr(x, "dtype", None), np.dtype) and x.size for x in avals):
        return math.inf
    return max((x.size for x in avals), default=0)


def _names_within(equation: JaxprEqn) -> list[str]:
    return [x.primitive.name for x in walk([equation])]


def _key(equation: JaxprEqn, names: Sequence[str]) -> Hashable:
    is_grouped = equation.primitive.name in _GROUPED or (names[0] in CALLS and _IN_GROUPED_CALLS.issuperset(names))
    if not (is_grouped and len(equation.outvars) == 1 and _size(equation) <= _LARGEST_GROUPED):
        return None
    try:
        hash(key := (equation.primitive, is_marked_continuous(equation), *equation.params.items()))
    except TypeError:
        return None
    return key


def _is_opened(equation: JaxprEqn, names: Sequence[str]) -> bool:
    """JAX's own functions are known to later passes by their names, unless they only move elements."""
    if names[0] != "jit" or is_marked_continuous(equation) or opened(callee(equation))[1]:
        return False
    if (MOVING | {"convert_element_type", "jit"}).issuperset(names):
        return True
    return not library_function(equation) and (len(names) > _LONGEST_CALL or len(equation.outvars) > 1)


def _block(equation: JaxprEqn, starts: Sequence[Any], update: Any) -> tuple[slice, ...] | None:
    """Where a write of one block goes, if that is known and lies inside."""
    shape = equation.invars[0].aval.shape  # type: ignore[attr-defined]
    if any(x is None for x in starts):
        return None
    if equation.primitive.name == "dynamic_update_slice":
        firsts, sizes = list(map(int, starts)), update.shape
    elif starts[0].ndim == 1 and not (axes := equation.params["dimension_numbers"]).operand_batching_dims:
        given, lengths = (
            dict(zip(axes.scatter_dims_to_operand_dims, starts[0].tolist(), strict=True)),
            iter(update.shape),
        )
        firsts = [given.get(i, 0) for i in range(len(shape))]
        sizes = [1 if i in axes.inserted_window_dims else next(lengths) for i in range(len(shape))]
    else:
        return None
    block = tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))
    return block if all(x.start >= 0 and x.stop <= n for x, n in zip(block, shape, strict=True)) else None


def _sum(operands: list[Any]) -> list[Any]:
    return [lax.add(*operands)]


def _part(equation: JaxprEqn, place: int, others: list[Any], x: Any) -> Any:
    return keeping_marks(equation, [x, *others])[place]


class _Reader:
    def __init__(self, graph: Graph, largest: int) -> None:
        self._graph, self._largest, self._literals = graph, largest, dict[Hashable, Whole]()

    def run(self, jaxpr: Jaxpr, operands: Sequence[Value]) -> list[Value]:
        values = dict(zip(jaxpr.invars, operands, strict=True))

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [self._known(np.asarray(x.val, x.aval.dtype)) if hasattr(x, "val") else values[x] for x in atoms]

        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, self._results(equation, read(equation.invars)), strict=True))
        return read(jaxpr.outvars)

    def _known(self, value: np.ndarray) -> Whole:
        if (key := (value.dtype, value.shape, value.tobytes())) not in self._literals:
            self._literals[key] = self._graph.add(value, 0, None, value)
        return self._literals[key]

    def _results(self, equation: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        names = _names_within(equation)
        if _is_opened(equation, names):
            return self.run(opened(callee(equation))[0], operands)
        self._graph.equations += 1
        if _size(equation) <= self._largest and (found := self._without_step(equation, operands)) is not None:
            return found
        step = Step(names[0], functools.partial(keeping_marks, equation), operands, _key(equation, names))
        if self._reads_a_table_at_the_state(equation, operands):
            step.key = names[0], callee(equation), is_marked_continuous(equation), *operands[1:]
        step.is_steep = not _GENTLE.issuperset(names)
        return self._taken(step, [x.aval for x in equation.outvars])

    def _reads_a_table_at_the_state(self, equation: JaxprEqn, operands: list[Value]) -> bool:
        """Such steps are taken together only if their table is the same, as in one `interp` of an array.

        A read that moves with time is left alone, as it is searched for spikes.
        """
        is_interp = library_function(equation) == "_interp" and len(operands) == 3 and not operands[0].shape
        moving = self._graph.inputs_of(operands[:1]) & self._graph.moving if is_interp else 0
        return moving == self._graph.state_in(moving) != 0

    def _taken(self, step: Step, avals: Sequence[Any]) -> list[Whole]:
        inputs = self._graph.inputs_of(step.operands)
        step.results += [self._graph.add(x, inputs, step) for x in avals]
        self._graph.steps.append(step)
        return step.results

    def _without_step(self, equation: JaxprEqn, operands: list[Value]) -> Sequence[Value] | None:
        name, known = equation.primitive.name, [x.known for x in operands]
        if name == "convert_element_type" and equation.params["new_dtype"] == operands[0].dtype:
            return operands
        if all(x is not None for x in known):
            with np.errstate(all="ignore"):
                if (found := in_numpy(equation, known)) is not None:
                    return [self._known(np.asarray(x)) for x in found]
        if name == "dynamic_update_slice":
            return self._written(equation, operands[0], operands[1], _block(equation, known[2:], operands[1]))
        if name == "scatter-add" or (name == "scatter" and equation.params["update_jaxpr"] is None):
            return self._written(equation, operands[0], operands[2], _block(equation, known[1:2], operands[2]))
        return self._moved(equation, operands) if name in MOVING else None

    def _value(self, elements: np.ndarray, dtype: Any, origin: Any = None) -> Value:
        whole = self._graph.wholes[int(elements.flat[0]) >> SHIFT]
        if whole.shape == elements.shape and np.array_equal(whole.elements, elements):
            return whole
        return Moved(elements if origin else elements.copy(), dtype, origin)

    def _moved(self, equation: JaxprEqn, operands: list[Value]) -> Sequence[Value] | None:
        count = 1 if equation.primitive.name in READS else len(operands)
        data, indices = operands[:count], [x.known for x in operands[count:]]
        if any(x is None for x in indices):
            return None
        if (found := in_numpy(equation, [*(x.elements for x in data), *indices])) is None:
            return None
        first = data[0]
        is_part = count == 1 and first.known is None and (type(first) is Whole or first.origin is not None)  # type: ignore[union-attr]
        origins = [
            (first, functools.partial(_part, equation, i, indices)) if is_part else None for i in range(len(found))
        ]
        return [self._value(np.asarray(x), first.dtype, origin) for x, origin in zip(found, origins, strict=True)]

    def _written(self, equation: JaxprEqn, array: Value, update: Value, block: Any) -> Sequence[Value] | None:
        if block is None or not array.shape:
            return None
        if not (isinstance(array, Moved) and array.origin is None):
            array = Moved(array.elements.copy(), array.dtype, None)
        shape = array.elements[block].shape
        if equation.primitive.name == "scatter-add":
            old = self._value(array.elements[block].reshape(update.shape), array.dtype)
            key = "add" if math.prod(shape) <= _LARGEST_GROUPED else None
            (update,) = self._taken(Step("add", _sum, [old, update], key), [update])
        return [array.with_block(block, update.elements.reshape(shape).copy())]


def read(jaxpr: Jaxpr, moving: int, equations: int) -> Graph:
    """Its last so many inputs are `moving`, and it has about so many `equations`."""
    count = len(jaxpr.invars)
    graph = Graph((1 << count) - (1 << (count - moving)))
    inputs = [graph.add(x.aval, 1 << i, None) for i, x in enumerate(jaxpr.invars)]
    graph.outputs = _Reader(graph, max(_LARGEST_FOLLOWED, _FOLLOWED_FOR_AN_EQUATION * equations)).run(jaxpr, inputs)
    return graph
