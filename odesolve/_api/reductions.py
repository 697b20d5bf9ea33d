"""Reductions over the members of an ensemble, computed chunk by chunk and device by device."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.checks import show
from .._core.errors import InputError
from .._core.kinds import is_traced
from .._core.trees import as_inexact, cast, read_row
from .._core.types import PyTree


class Reduction(abc.ABC):
    """It keeps a summary, whose size does not depend on the number of members."""

    @abc.abstractmethod
    def summary(self, x: PyTree, valid: Array) -> PyTree:
        """Of the rows of `x` that are `valid`, which may be none."""

    @abc.abstractmethod
    def merged(self, summaries: PyTree) -> PyTree:
        """One summary, from several that are stacked in the order of their members."""

    def result(self, summary: PyTree) -> PyTree:
        return summary


def _column(x: Array, like: Array) -> Array:
    return x.reshape(-1, *(1,) * (like.ndim - 1))


def _masked(valid: Array, x: Array, blank: Any) -> Array:
    return jnp.where(_column(valid, x), x, np.array(blank, x.dtype))


class _Sum(Reduction):
    def summary(self, x: Array, valid: Array) -> Array:
        return jnp.sum(_masked(valid, x, 0), axis=0)

    def merged(self, summaries: Array) -> Array:
        return jnp.sum(summaries, axis=0)


@dataclass(frozen=True)
class _Extreme(Reduction):
    """The count of members at the extreme shares its derivative among them, as `jnp.max` does."""

    reduce: Callable[..., Array]
    is_max: bool

    def summary(self, x: Array, valid: Array) -> tuple[Array, Array]:
        if jnp.iscomplexobj(x):
            raise InputError(f"`reduce` asks for the largest or smallest of {show(x)}, but it must be real.")
        return self.merged((x, jnp.broadcast_to(cast(_column(valid, x), int), x.shape)))

    def merged(self, summaries: tuple[Array, Array]) -> tuple[Array, Array]:
        x, counts = summaries
        extreme = self.reduce(jnp.where(counts > 0, x, _limits(x.dtype)[0 if self.is_max else 1]), axis=0)
        counts = jnp.where((x == extreme[None]) | (x != x), counts, 0)
        if jnp.issubdtype(x.dtype, jnp.floating):
            weights = cast(counts, x.dtype) / cast(jnp.maximum(counts.sum(0, keepdims=True), 1), x.dtype)
            change = jnp.where((counts > 0) & jnp.isfinite(x), x - jax.lax.stop_gradient(x), 0)
            extreme = jnp.where(jnp.any((counts > 0) & (x != x), axis=0), np.nan, extreme)  # XLA:CPU may drop a NaN.
            extreme = jax.lax.stop_gradient(extreme) + jnp.sum(weights * change, axis=0)
        return extreme, counts.sum(0)

    def result(self, summary: tuple[Array, Array]) -> Array:
        return summary[0]


def _limits(dtype: Any) -> np.ndarray:
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    return np.array([False, True] if dtype == np.bool_ else [-np.inf, np.inf], dtype)


class _Mean(Reduction):
    def summary(self, x: Array, valid: Array) -> tuple[Array, Array]:
        return self.merged((cast(valid, int), _masked(valid, as_inexact(x), 0)))

    def merged(self, summaries: tuple[Array, Array]) -> tuple[Array, Array]:
        counts, means = summaries
        weights = cast(cast(counts, float) / cast(jnp.maximum(counts.sum(), 1), float), means.dtype)
        return counts.sum(), jnp.sum(_column(weights, means) * means, axis=0)

    def result(self, summary: tuple[Array, Array]) -> Array:
        return summary[1]


@dataclass(frozen=True)
class _Spread(Reduction):
    """The pairwise update of Chan, Golub and LeVeque (1983), in which a large mean cancels no digits."""

    of_variance: Callable[[Array], Array]

    def summary(self, x: Array, valid: Array) -> PyTree:
        x = _masked(valid, as_inexact(x), 0)
        return self.merged((cast(valid, int), x, jnp.zeros_like(x.real)))

    def merged(self, summaries: PyTree) -> PyTree:
        counts, means, variances = summaries
        count, mean = _Mean().merged((counts, means))
        offsets = _masked(counts > 0, means - mean[None], 0)
        return count, mean, _Mean().merged((counts, variances + (offsets * offsets.conj()).real))[1]

    def result(self, summary: PyTree) -> Array:
        return self.of_variance(summary[2])


def _as_edges(edges: Any) -> Any:
    array: Any
    if is_traced(*jax.tree.leaves(edges)):
        array, increasing = jnp.asarray(edges), True
    else:
        array = np.asarray(edges)
        increasing = array.ndim == 1 and array.dtype.kind in "iuf" and bool(np.all(array[1:] > array[:-1]))
    if array.ndim != 1 or len(array) < 2 or not increasing:
        raise InputError(f"`edges` must be two or more increasing numbers, but got {show(edges)}.")
    return array


class Histogram(eqx.Module):
    """A reduction for `ensemble` that counts the members in each bin, for every element of an output.

    The counts have the output's shape and then an axis of bins. As in `numpy.histogram`, a bin holds its left edge,
    the last one also its right edge, and other values are not counted.

    Example:
        >>> import jax.numpy as jnp
        >>> from odesolve import Histogram, ensemble
        >>> print(ensemble(jnp.square, jnp.arange(10.0), reduce=Histogram([0, 10, 50, 100])))
        [4 4 2]
    """

    edges: Any = eqx.field(converter=_as_edges)


@dataclass(frozen=True)
class _Counts(_Sum):
    edges: Array

    def summary(self, x: Array, valid: Array) -> Array:
        if jnp.iscomplexobj(x):
            raise InputError(f"`reduce` asks for a histogram of {show(x)}, but it must be real.")
        edges, values = cast(self.edges, float), cast(x, float).reshape(len(x), -1)
        bins = jnp.minimum(jnp.searchsorted(edges, values, side="right"), len(edges) - 1) - 1
        counted = valid[:, None] & (values >= edges[0]) & (values <= edges[-1])
        counts = jnp.zeros((values.shape[1], len(edges) - 1), int)
        counts = counts.at[np.arange(values.shape[1], dtype=bins.dtype)[None], bins].add(cast(counted, int))
        return counts.reshape(*x.shape[1:], len(edges) - 1)


class FirstFailure(Reduction):
    """Of a flag and its details: how many members have it set anywhere, and the details of the first."""

    def summary(self, x: PyTree, valid: Array) -> PyTree:
        failed, *details = (leaf.reshape(len(valid), -1) for leaf in x)
        details = jax.vmap(read_row)(details, jnp.argmax(failed, axis=1))
        return self.merged((cast(valid & failed.any(axis=1), int), details))

    def merged(self, summaries: PyTree) -> PyTree:
        counts, details = summaries
        return counts.sum(), read_row(details, jnp.argmax(counts > 0))


_NAMED: dict[str, Reduction] = {
    "sum": _Sum(),
    "mean": _Mean(),
    "var": _Spread(lambda variance: variance),
    "std": _Spread(jnp.sqrt),
    "min": _Extreme(jnp.min, False),
    "max": _Extreme(jnp.max, True),
}


def is_choice(x: Any) -> bool:
    return x is None or isinstance(x, Histogram)


def reduction_of(choice: Any) -> Reduction | None:
    if is_choice(choice):
        return None if choice is None else _Counts(choice.edges)
    if not isinstance(choice, str) or choice not in _NAMED:
        raise InputError(
            f"`reduce` must be one of {', '.join(map(repr, _NAMED))}, a `Histogram`, None, or a pytree of those, but "
            f"got {show(choice)}. For another statistic, let `fn` return what is to be summed."
        )
    return _NAMED[choice]
