"""White noise on [0, 1] as a sum over a binary tree, from which any interval's moments can be read.

The noise is Σ zₙψₙ(t), with independent normal zₙ and Alpert's orthonormal multiwavelets ψₙ of order p ("A class of
bases in L² for the sparse representation of integral operators", SIAM J. Math. Anal. 24, 1993). For p = 1 this is
Lévy's construction. Each node of the tree has p wavelets, which are orthogonal to polynomials of degree below p. So the
first p Legendre moments over [a, b] come only from the nodes that hold a or b, and all of those can be summed at once.
No moment is a difference of larger ones, so a short interval loses no digits.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.materialise import materialise
from .._core.random import Words, normal
from .._core.trees import cast, horner, read_row
from .._core.types import Scalar
from .._tracing.flow import count

# The tree is summed in blocks of so many levels, and has up to so many blocks.
BLOCK, MOST_BLOCKS = 8, 7
# The wavelets of each order on the right half of [−1, 1], from x⁰ upwards, with a mean square of 1.
_WAVELETS = {
    1: [[1.0]],
    2: [np.sqrt(3) * np.array([-1, 2]), [-2.0, 3.0]],
    3: [np.array([1, -24, 30]) / 3, np.sqrt(3) / 2 * np.array([3, -16, 15]), np.sqrt(5) / 3 * np.array([4, -15, 12])],
}


def _legendre(order: int, x: Any) -> list[Any]:
    return [1.0, x, 1.5 * x * x - 0.5][:order]


def _words(values: Sequence[int]) -> Words:
    return tuple(np.array([value >> shift & 0xFFFFFFFF for value in values], np.uint32) for shift in (32, 0))  # type: ignore[return-value]


def _level_tables(dtype: Any) -> tuple[Any, ...]:
    """For each level: its nodes in a unit of time, the root of their length, and what makes their names.

    A node's name is its midpoint as a 64-bit fraction. The last bits, which are zero there, count its wavelets.
    """
    levels = np.arange(BLOCK * MOST_BLOCKS + 1)
    masks, middles = (
        _words([2**64 - 2 ** (64 - i) for i in levels.tolist()]),
        _words([2**63 >> i for i in levels.tolist()]),
    )
    return (2.0**levels).astype(dtype), (2.0 ** (-levels / 2)).astype(dtype), masks, middles


def _fixed_point(r: Array) -> Words:
    """The end of the whole interval counts as the last point before it."""
    high = jnp.floor(r * 2.0**32)
    low = jnp.floor((r * 2.0**32 - high) * 2.0**32)
    return tuple(jnp.where(r < 1, x.astype(np.uint32), np.uint32(0xFFFFFFFF)) for x in (high, low))  # type: ignore[return-value]


def _named(place: Words, masks: Words, middles: Words) -> Words:
    return (place[0] & masks[0]) | middles[0], (place[1] & masks[1]) | middles[1]


def _integrals(order: int, start: Array, end: Array, inverse_length: Array) -> list[list[Array]]:
    """∫ Pₖψⱼ over the part of a node [0, 1] that lies in [start, end], by Gauss's rule on each half, which is exact."""
    points, weights = np.polynomial.legendre.leggauss(order)
    terms: list[list[list[Array]]] = [[[] for _ in range(order)] for _ in range(order)]
    for sign, edge in ((-1, 0.0), (1, 0.5)):
        low = jnp.clip(start, edge, edge + 0.5)
        width = jnp.clip(end, edge, edge + 0.5) - low
        for point, weight in zip(((points + 1) / 2).tolist(), (weights / 2).tolist(), strict=True):
            x = sign * (2 * (low + point * width) - 1)
            legendre = _legendre(order, 2 * ((low - start) + point * width) * inverse_length - 1)
            for j, coefficients in enumerate(_WAVELETS[order]):
                value = width * horner([float(c) * weight * sign ** (j + order) for c in coefficients], x)
                for k in range(order):
                    terms[k][j].append(value * legendre[k])
    return [[functools.reduce(jnp.add, parts) for parts in row] for row in terms]


def _weighted(keys: Words, names: Words, weights: list[list[Array]], dtype: Any) -> list[Array]:
    """For each moment and key, the sum over nodes and wavelets of a weight times a normal number."""
    axis = int(len(keys[0]) < 2 * BLOCK)  # Of the nodes. The longer axis is the last, for SIMD.
    keys, names = (tuple(jnp.expand_dims(x, at) for x in words) for words, at in ((keys, axis), (names, 1 - axis)))  # type: ignore[assignment]
    samples = [cast(normal(keys, (names[0], names[1] | np.uint32(j))), dtype) for j in range(len(weights[0]))]

    def total(row: list[Array]) -> Array:
        terms = [jnp.expand_dims(materialise(cast(w, dtype)), 1 - axis) * z for w, z in zip(row, samples, strict=True)]
        return functools.reduce(jnp.add, terms).sum(axis)

    return list(map(total, weights))


def _left_in_leaf(order: int, x: Array) -> Array:
    """The variance of W at `x` in a leaf [0, 1], given the leaf's own moments."""
    bridge = x * (1 - x)
    return bridge * (1 - bridge * (3 * (order > 1) + 5 * (order > 2) * (1 - 2 * x) ** 2))


def _outer(order: int, keys: Words, ends: Array, place: Words, blocks: Scalar, dtype: Any) -> list[Array]:
    """What the levels leave out: the moments of the whole interval, and the rest of the noise in each end's leaf.

    The first is drawn twice, as the mean of two numbers has longer tails than single precision gives one.
    """
    scale, root, masks, middles = read_row(_level_tables(ends.dtype), BLOCK * blocks)
    leaves = _named(place, masks, middles)
    rest = root * jnp.sqrt(_left_in_leaf(order, ends * scale - jnp.floor(ends * scale))) * np.array([-1, 1], ends.dtype)
    points, gauss = np.polynomial.legendre.leggauss(order)
    length = ends[1] - ends[0]
    whole = [_legendre(order, 2 * (ends[0] + float(x + 1) / 2 * length) - 1) for x in points]

    def weight(k: int, j: int) -> Array:
        factors = gauss / 2 * _legendre(order, points)[k] * np.sqrt((2 * j + 1) / 2)
        shared = length * sum(float(factor) * values[j] for factor, values in zip(factors, whole, strict=True))
        return jnp.concatenate([jnp.stack([shared, shared]), rest * np.array([(-1) ** k, 1], ends.dtype) * int(j == 0)])

    names = tuple(jnp.concatenate([x, leaf]) for x, leaf in zip(_words([0, 4]), leaves, strict=True))
    return _weighted(keys, names, [[weight(k, j) for j in range(order)] for k in range(order)], dtype)  # type: ignore[arg-type]


def moments(order: int, keys: Words, a: Array, b: Array, blocks: Scalar, dtype: Any) -> list[Array]:
    """∫ Pₖ dW over [a, b] within [0, 1] for k < `order`, in a tree of `blocks` blocks, for each of a vector of keys."""
    ends = materialise(jnp.stack([a, b]))
    place, inverse = tuple(map(materialise, _fixed_point(ends))), 1 / jnp.where(b > a, b - a, 1)
    is_second = np.arange(2 * BLOCK) >= BLOCK

    def spread(pair: Array) -> Array:
        return jnp.where(is_second, pair[1], pair[0])

    def by_block(table: np.ndarray) -> np.ndarray:
        return np.tile(table[:-1].reshape(-1, BLOCK), 2)

    scales, roots, masks, middles = _level_tables(a.dtype)
    tables = by_block(scales), by_block(roots), tuple(map(by_block, masks)), tuple(map(by_block, middles))

    def add_block(block: Scalar, sums: list[Array]) -> list[Array]:
        scale, root, mask, middle = read_row(tables, block)
        node = jnp.floor(spread(ends) * scale)
        start, end = a * scale - node, b * scale - node
        once = jnp.where(is_second & (start >= 0), 0, root)  # A node that holds both ends counts for the first.
        weights = [[once * x for x in row] for row in _integrals(order, start, end, inverse * root * root)]
        names = _named((spread(place[0]), spread(place[1])), mask, middle)
        return list(map(lax.add, sums, _weighted(keys, names, weights, dtype)))

    return count(blocks, add_block, _outer(order, keys, ends, place, blocks, dtype))  # type: ignore[arg-type]
