"""One device's share of an ensemble, chunk after chunk."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import mapped_aval

from .._core.avals import avals_of, vary, varying_axes, zeros_of
from .._core.checks import show
from .._core.errors import InputError
from .._core.kinds import is_array, is_numeric
from .._core.memory import require_memory
from .._core.raising import CHUNK_AXIS, Describe
from .._core.trees import nbytes, pick
from .._core.types import Leaves, PyTree
from .._loop.op import working_bytes
from .._tracing.closure import Converted, closure_convert
from .._tracing.deferring import deferring_errors
from .._tracing.jit import Skeleton, split_arrays
from .reductions import FirstFailure, Reduction, is_choice, reduction_of

_CHUNK_BYTES = 2**28
# More members than this gain nothing on CPU. An accelerator needs a far wider batch to fill it.
_WIDEST_ON_CPU, _WIDEST = 2**12, 2**18


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Recipe:
    """What the parts of a share mean."""

    skeleton: Skeleton  # Of `fn`'s result.
    describers: tuple[Describe, ...]  # For each check that `fn` makes.
    example: PyTree  # The abstract values of `fn`'s result.

    def reductions(self, reduce: PyTree) -> list[Reduction | None]:
        """One for each array of the result, and then one for each check."""
        try:
            choices = jax.tree.map(
                lambda choice, part: [_Chosen(choice)] * sum(map(_is_aval, jax.tree.leaves(part))),
                reduce,
                self.example,
                is_leaf=is_choice,
            )
        except ValueError:
            raise InputError(
                f"`reduce` must be one choice, or a pytree that mirrors the result of `fn`, "
                f"{jax.tree.structure(self.example)}, but got {show(reduce)}."
            ) from None
        return [*(reduction_of(x.choice) for x in jax.tree.leaves(choices)), *[FirstFailure()] * len(self.describers)]


@dataclass(frozen=True)
class _Chosen:
    choice: Any


def _is_aval(x: Any) -> bool:
    return isinstance(x, jax.core.AbstractValue)


class Share(NamedTuple):
    parts: list[PyTree]  # In the order of `Recipe.reductions`: a row for each member, or one row of summary.
    recipe: Recipe


@dataclass(frozen=True)
class Chunked:
    fn: Callable[[Leaves], PyTree]
    reduce: PyTree
    total: int  # Members with a higher number are padding.
    chunk_size: int | None
    on_cpu: bool
    report: Callable[[Array, Array], None] | None  # Takes the share's first number, and the fraction that is done.

    def __call__(self, first: Array, inputs: Leaves) -> Share:
        """`first` holds the number of the share's first member."""
        count = len(inputs[0])
        member, recipe, size = self._traced([mapped_aval(count, 0, x) for x in avals_of(inputs)])
        reductions, chunks = recipe.reductions(self.reduce), -(-count // size)
        size = -(-count // chunks)
        kept = pick(recipe.example, jax.tree.map(_is_aval, recipe.example))
        require_memory(
            self.total * nbytes([x for x, reduction in zip(kept, reductions, strict=False) if reduction is None]),
            f"The results of {self.total:,} members",
            "Pass `reduce`, or let `fn` return less.",
        )

        def chunk(index: Array, rows: Leaves) -> list[PyTree]:
            places = index * size + jnp.arange(size)
            numbers = first[0] + places
            values = jax.vmap(member, axis_name=CHUNK_AXIS)(numbers, rows)
            valid = (places < count) & (numbers < self.total)
            return [x if r is None else r.summary(x, valid) for r, x in zip(reductions, values, strict=True)]

        rows = [padded(x, chunks * size).reshape(chunks, size, *x.shape[1:]) for x in inputs]
        parts = self._fold(jax.checkpoint(chunk, prevent_cse=False) if chunks > 1 else chunk, reductions, first, rows)
        flat = [
            x.reshape(chunks * size, *x.shape[2:])[:count] if r is None else jax.tree.map(lambda x: x[None], x)
            for r, x in zip(reductions, parts, strict=True)
        ]
        return Share(flat, recipe)

    def _traced(self, avals: Leaves) -> tuple[Callable[[Array, Leaves], list[PyTree]], Recipe, int]:
        """A member as a function of its number and inputs that raises no error, and how many make a chunk."""
        skeletons = []

        def arrays_of(inputs: Leaves) -> Leaves:
            result = jax.tree.map(lambda x: jnp.asarray(x) if is_numeric(x) else x, self.fn(inputs))
            arrays, skeleton = split_arrays(result, is_array)
            skeletons.append(skeleton)
            return arrays

        converted, constants = closure_convert(arrays_of, avals)
        run, checks = deferring_errors(converted.jaxpr)

        def member(number: Array, inputs: Leaves) -> list[PyTree]:
            outputs, flags = run([*constants, *inputs])
            return [*outputs, *([x[0], jnp.broadcast_to(number, x[0].shape), *x[1:]] for x in flags)]

        recipe = Recipe(skeletons[0], checks, skeletons[0].fill(converted.out_avals))
        return member, recipe, self.chunk_size or self._fitting(converted)

    def _fitting(self, member: Converted) -> int:
        fitting = _CHUNK_BYTES // max(working_bytes(member.jaxpr), 1)
        return max(min(fitting, _WIDEST_ON_CPU if self.on_cpu else _WIDEST), 1)

    def _fold(self, chunk: Callable[..., Any], reductions: list[Any], first: Array, rows: Leaves) -> list[PyTree]:
        chunks = len(rows[0])
        converted, constants = closure_convert(
            chunk, jnp.zeros((), int), [mapped_aval(chunks, 0, x) for x in avals_of(rows)]
        )
        axes = varying_axes((constants, rows))

        def step(summaries: list[PyTree], row: PyTree) -> tuple[list[PyTree], list[PyTree]]:
            found = converted(constants, *row)
            if self.report is not None:
                # The fraction depends on the chunk's results, so that it is reported only after them.
                done = lax.optimization_barrier((row[0] + 1, lax.stop_gradient(found)))[0]
                jax.debug.callback(self.report, first[0], done.astype(float) / chunks)
            merged = [
                r and r.merged(jax.tree.map(lambda *pair: jnp.stack(pair), old, new))
                for r, old, new in zip(reductions, summaries, found, strict=True)
            ]
            return vary(merged, axes), [None if r else x for r, x in zip(reductions, found, strict=True)]

        # A summary of no members is all zeros.
        empty = [r and zeros_of(x) for r, x in zip(reductions, converted.out_avals, strict=True)]
        summaries, kept = lax.scan(step, vary(empty, axes), (jnp.arange(chunks), rows))
        return [x if r else y for r, x, y in zip(reductions, summaries, kept, strict=True)]


def padded(x: Array, length: int) -> Array:
    """With copies of the last member, which are known to be valid input."""
    return x if length == len(x) else jnp.concatenate([x, jnp.broadcast_to(x[-1:], (length - len(x), *x.shape[1:]))])
