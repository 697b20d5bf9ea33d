"""The vector-Jacobian product of one step or row, for a member of a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.avals import avals_of, zeros_of
from .._core.trees import pick, read_row, select, zeros_like
from .._core.types import Leaves, PyTree, Scalar
from .accumulate import Total, accumulate
from .activity import restricted
from .batch import Level
from .gather import everyones, mine

Pullback = Callable[[Leaves, Scalar, Leaves], Leaves]


@dataclass(frozen=True)
class Pool:
    """A level whose members share large parameters, with flags on those that they share.

    Their gradient is summed as it is computed, by one matrix product rather than an outer product each.
    """

    level: Level
    shared: PyTree


def linearise(
    fn: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    masks: tuple[PyTree, PyTree],
    live: Callable[[], Scalar],
    pool: Pool | None,
    kinds: Sequence[Total],
) -> tuple[PyTree, Pullback]:
    """Return `fn(*args)` and the map from cotangents of its flagged outputs to those of its flagged inputs.

    The map also takes whether the member is live. One that is not gives exact zeros, even if its values are NaN. A pool
    needs to know that beforehand, from `live`; its flags are for the first argument. Last, the map takes totals, to
    which it adds the leading cotangents, in the ways that `kinds` says.
    """
    if pool is not None:
        return _linearise_pooled(fn, args, masks, live(), pool, kinds)
    _, pull, output = jax.vjp(restricted(fn, args, *masks), pick(args, masks[0]), has_aux=True)

    def pull_if_live(cotangents: Leaves, live: Scalar, totals: Leaves) -> Leaves:
        in_place = {i: total for i, total in enumerate(totals) if kinds[i] is not Total.WHOLE}
        gradients = accumulate(lambda: pull(cotangents)[0], in_place, kinds, live) if in_place else pull(cotangents)[0]

        def added(i: int, x: Array) -> Array:
            x = select(live, x, zeros_like(x))
            return totals[i] + x if i < len(totals) else x

        return [x if i in in_place else added(i, x) for i, x in enumerate(gradients)]

    return output, pull_if_live


def _linearise_pooled(
    fn: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    masks: tuple[PyTree, PyTree],
    live: Scalar,
    pool: Pool,
    kinds: Sequence[Total],
) -> tuple[PyTree, Pullback]:
    level = pool.level
    leaves, structure = jax.tree.flatten(args)
    shared = jax.tree.leaves(pool.shared)
    shared += [False] * (len(leaves) - len(shared))
    lives = everyones(live, level)

    def where_live(x: Any, otherwise: Any) -> Any:
        return jax.vmap(lax.select, (0, 0, None))(lives, x, otherwise)

    def gather(x: Any) -> Any:
        # The sum over members leaves no place to select. So a member that is not live borrows the values
        # of one that is, and its zero cotangent then adds exactly zero.
        everyone = everyones(x, level)
        return where_live(everyone, read_row(everyone, jnp.argmax(lives)))

    def for_everyone(*leaves: Any) -> PyTree:
        in_axes = [None if flag else 0 for flag in shared]
        return jax.vmap(lambda *xs: fn(*structure.unflatten(xs)), in_axes, axis_size=level.size)(*leaves)

    gathered = tuple(x if flag else gather(x) for x, flag in zip(leaves, shared, strict=True))
    output, pull = linearise(for_everyone, gathered, masks, lives.any, None, kinds)

    def pull_pooled(cotangents: Leaves, _: Scalar, totals: Leaves) -> Leaves:
        flags = pick(shared, masks[0])
        cotangents = [where_live(everyones(x, level), zeros_of(avals_of(x))) for x in cotangents]
        totals = [x if flag else everyones(x, level) for x, flag in zip(totals, flags, strict=False)]
        gradients = pull(cotangents, lives.any(), totals)
        return [x if flag else mine(x, level) for x, flag in zip(gradients, flags, strict=True)]

    return jax.tree.map(lambda x: mine(x, level), output), pull_pooled
