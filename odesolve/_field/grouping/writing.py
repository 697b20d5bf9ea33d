"""Computing batches of formulas, with gathers between them."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.types import Leaves
from ..._linalg.products import taken
from .formulas import Batch, Formula, Tree, is_together
from .graph import SHIFT, Graph, Moved, Value, Whole

# Arrays up to this size have their batch on the last axis, along which vectors run. Sums up to it need no scatter.
_SHORT = 8


class _Home(NamedTuple):
    """Where the elements of a `Whole` lie in an array that has been computed."""

    array: Any
    start: int = 0
    stride: int = 1


def _evaluated(tree: Tree, *leaves: Any) -> Sequence[Any]:
    step, children = tree
    return step.apply([leaves[x] if type(x) is int else _evaluated(x, *leaves)[0] for x in children])


def _picked(x: Any, places: np.ndarray) -> Any:
    """From a vector. Even steps need no gather."""
    if isinstance(x, np.ndarray):
        return x[places]
    flat, first = places.ravel(), int(places.flat[0])
    stride = int(flat[1]) - first if len(flat) > 1 else 1
    if np.any(np.diff(flat) != stride) or stride < 0:
        return taken(x, places)
    part = lax.slice(x, [first], [int(flat[-1]) + 1], [stride] if stride > 1 else None)
    return lax.reshape(part, places.shape) if stride else lax.broadcast(lax.reshape(part, ()), places.shape)


class _Writer:
    def __init__(self, graph: Graph, inputs: Leaves) -> None:
        self._graph, self._values = graph, dict[Value, Any](zip(graph.wholes, inputs, strict=False))
        self._values |= {x: x.known[()] for x in graph.wholes if x.known is not None}
        self._homes = {whole.number: _Home(x) for whole, x in self._values.items()}  # type: ignore[union-attr]
        self._joins, self._gathers = dict[Hashable, Any](), dict[Hashable, Any]()

    def value(self, value: Value) -> Any:
        if value not in self._values:
            is_part = isinstance(value, Moved) and value.origin is not None and math.prod(value.shape) > 1
            origin = value.origin if is_part else None  # type: ignore[union-attr]
            self._values[value] = origin[1](self.value(origin[0])) if origin else self._gathered(value.elements)
        return self._values[value]

    def _gathered(self, elements: np.ndarray) -> Any:
        if (key := (elements.shape, elements.tobytes())) not in self._gathers:
            numbers, firsts, which = np.unique(elements >> SHIFT, return_index=True, return_inverse=True)
            vector, starts = self._joined(numbers.tolist(), np.argsort(firsts).tolist())
            strides = np.array([self._homes[i].stride for i in numbers.tolist()])
            which = which.reshape(elements.shape)
            self._gathers[key] = _picked(vector, np.asarray(starts[which] + strides[which] * (elements % 2**SHIFT)))
        return self._gathers[key]

    def _joined(self, numbers: list[int], order: list[int]) -> tuple[Any, np.ndarray]:
        """One vector that holds the wholes with these `numbers`, and where each begins in it."""
        homes, are_known = [self._homes[i] for i in numbers], [self._graph.wholes[i].known is not None for i in numbers]
        known, others = (
            {id(homes[i].array): homes[i].array for i in order if are_known[i] == x} for x in (True, False)
        )
        ends = np.cumsum([0, *map(np.size, (known | others).values())])
        begins = dict(zip(known | others, ends.tolist(), strict=False))
        if (key := tuple(begins)) not in self._joins:
            parts: Leaves = [np.concatenate(list(map(np.ravel, known.values())))] if known else []
            parts += [lax.reshape(jnp.asarray(x), (x.size,)) for x in others.values()]
            self._joins[key] = parts[0] if len(parts) == 1 else jnp.concatenate(parts)
        return self._joins[key], np.array([begins[id(x.array)] + x.start for x in homes])

    def _one(self, formula: Formula) -> None:
        leaves = list(map(self.value, formula.leaves))
        if formula.tree is None:
            results: Sequence[Any] = [leaves[0] if formula.signs[0] > 0 else lax.neg(leaves[0])]
            for sign, term in zip(formula.signs[1:], leaves[1:], strict=True):
                results = [(lax.add if sign > 0 else lax.sub)(results[0], term)]
        else:
            results = _evaluated(formula.tree, *leaves)
        for whole, x in zip(formula.root.results, results, strict=True):
            self._values[whole], self._homes[whole.number] = x, _Home(x)

    def _signed(self, elements: Any, signs: Any) -> Array:
        terms, signs = jnp.asarray(self._gathered(np.array(elements))), np.array(signs)
        return terms if np.all(signs == 1) else terms * signs.astype(terms.dtype).reshape(-1, *[1] * (terms.ndim - 1))

    def _sums(self, batch: Batch) -> Array:
        """On a CPU each is added in the order in which it was written."""
        lengths = [len(x.leaves) for x in batch]
        if min(lengths) == max(lengths) <= _SHORT:
            columns = zip(*(zip(x.leaves, x.signs, strict=True) for x in batch), strict=True)
            terms = [self._signed([x.elements for x, _ in column], [sign for _, sign in column]) for column in columns]
            return functools.reduce(lax.add, terms)
        # The terms of one sum lie apart, so that no addition waits for the one before.
        rows, order = (
            np.repeat(np.arange(len(batch), dtype=np.int32), lengths),
            np.concatenate(list(map(range, lengths))),
        )
        order = np.argsort(order, kind="stable")
        elements, signs = (
            np.array([y.elements for x in batch for y in x.leaves]),
            np.concatenate([x.signs for x in batch]),
        )
        values = self._signed(elements[order], signs[order])
        total = jnp.zeros((len(batch), *values.shape[1:]), values.dtype).at[rows[order]]
        return total.add(values, mode="promise_in_bounds", wrap_negative_indices=False)

    def _trees(self, batch: Batch, axis: int) -> Array:
        leaves, axes = [], list[int | None]()
        for column in zip(*(x.leaves for x in batch), strict=True):
            is_same = all(x is column[0] for x in column)
            elements = np.stack([x.elements for x in column[: 1 if is_same else None]])
            is_shared = np.all(elements == elements[0])
            leaves.append(self.value(column[0]) if is_shared else self._gathered(np.moveaxis(elements, 0, axis)))
            axes.append(None if is_shared else axis)
        evaluate: Any = functools.partial(_evaluated, batch[0].tree)  # type: ignore[arg-type]
        return jax.vmap(evaluate, tuple(axes), axis, axis_size=len(batch))(*leaves)[0]

    def compute(self, batch: Batch) -> None:
        if not is_together(batch):
            for formula in batch:
                self._one(formula)
            return
        results: list[Whole] = [x.root.results[0] for x in batch]
        is_last = batch[0].tree is not None and all(math.prod(x.shape) <= _SHORT for x in batch[0].leaves)
        array = self._sums(batch) if batch[0].tree is None else self._trees(batch, -1 if is_last else 0)
        size = math.prod(results[0].shape)
        for i, whole in enumerate(results):
            self._homes[whole.number] = _Home(array, i, len(batch)) if is_last else _Home(array, i * size)


def written(graph: Graph, batches: Sequence[Batch], inputs: Leaves) -> Leaves:
    writer = _Writer(graph, inputs)
    for batch in batches:
        writer.compute(batch)
    return [jnp.asarray(writer.value(x)) for x in graph.outputs]
