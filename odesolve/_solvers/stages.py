"""The arithmetic of explicit Runge–Kutta stages."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.trees import cast, horner, scale, write_row
from .._core.types import Packed, Scalar
from .._terms.equation import Slope
from .method import Interval
from .tableau import ButcherTableau, DenseWeights


def _weighted_sum(weights: np.ndarray, arrays: Sequence[Array]) -> Array:
    """Unrolled, with zeros skipped while tracing: one fused expression and no stage buffer."""
    terms = [x if w == 1 else lax.mul(np.array(w, x.dtype), x) for w, x in zip(weights, arrays, strict=False) if w != 0]
    return functools.reduce(lax.add, terms) if terms else jnp.zeros_like(arrays[0])


def combine(h: Scalar, weights: np.ndarray, stages: Sequence[Packed]) -> Packed:
    """h Σ wᵢ kᵢ."""
    return [lax.mul(cast(h, parts[0].dtype), _weighted_sum(weights, parts)) for parts in zip(*stages, strict=True)]


def add(y: Packed, change: Packed) -> Packed:
    return list(map(lax.add, y, change))


def node_time(step: Interval, c: float) -> Scalar:
    """Exact at both ends, so that no stage is evaluated past a jump."""
    if c in (0, 1):
        return step.t1 if c else step.t0
    return lax.add(step.t0, lax.mul(np.array(c, step.t0.dtype), lax.sub(step.t1, step.t0)))


def unrolled_stages(
    slope: Slope, step: Interval, h: Scalar, y0: Packed, known: list[Packed], a: Sequence[np.ndarray], c: np.ndarray
) -> tuple[list[Packed], Packed]:
    """Extend the `known` stages by one for each row of `a`. Also return the last one's state."""
    stages, y = list(known), y0
    for row, node in zip(a, c, strict=True):
        y = add(y0, combine(h, row, stages))
        stages.append(slope(node_time(step, node), y))
    return stages, y


def rolled_stages(
    slope: Slope, step: Interval, h: Scalar, y0: Packed, known: list[Packed], a: Sequence[np.ndarray], c: np.ndarray
) -> tuple[list[Packed], Packed]:
    """`unrolled_stages` as a loop, which compiles the field once rather than once for each stage."""
    total = len(known) + len(a)
    weights = np.array([np.pad(row, (0, total - len(row))) for row in a])
    times = jnp.stack([node_time(step, node) for node in c])

    def next_stage(carry: Any, row: Any) -> tuple[Any, None]:
        (buffers, _), (index, t, weights) = carry, row
        sums = [sum(scale(weights[i], buffer[i]) for i in range(total - 1)) for buffer in buffers]
        y = add(y0, [scale(h, x) for x in sums])  # type: ignore[arg-type]
        return (write_row(buffers, index, slope(t, y)), y), None

    buffers = [jnp.stack([*parts, *[jnp.zeros_like(parts[0])] * len(a)]) for parts in zip(*known, strict=True)]
    (buffers, y), _ = lax.scan(next_stage, (buffers, list(y0)), (np.arange(len(known), total), times, weights))
    return [[buffer[i] for buffer in buffers] for i in range(total)], y


def continuous_extension(dense: DenseWeights, theta: Array, first: Scalar, h: Scalar, stages: Sequence[Array]) -> Array:
    """h Σ bᵢ(θ) kᵢ, where `first` is hθ.

    The weights of high-order methods are large and cancel. As Σ bᵢ(θ) = θ, they can multiply kᵢ − k₁ instead.
    """
    change = scale(first, stages[0])
    terms = [
        scale(horner(row.tolist(), theta), k - stages[0])
        for row, k in zip(dense.b[1:], stages[1:], strict=True)
        if row.any()
    ]
    return change + scale(h, functools.reduce(lax.add, terms)) if terms else change


def _powers(dense: DenseWeights) -> np.ndarray:
    """The powers of θ that multiply any kᵢ − k₁, from the lowest to the highest."""
    used = np.flatnonzero(dense.b[1:].any(axis=0))
    return np.arange(used[0], used[-1] + 1) if len(used) else used


def polynomial(dense: DenseWeights, h: Scalar, y0: Array, stages: Sequence[Array]) -> Array:
    """y0, k₁, and the coefficient of each power of θ in `continuous_extension`, stacked."""
    differences = [k - stages[0] for k in stages[1:]]
    return jnp.stack([y0, stages[0], *(scale(h, _weighted_sum(dense.b[1:, m], differences)) for m in _powers(dense))])


def evaluate_polynomial(dense: DenseWeights, stacked: Array, theta: Array, first: Scalar) -> Array:
    y0, k1, *coefficients = jnp.unstack(stacked)
    change = scale(first, k1)
    if coefficients:
        theta = cast(theta, y0.dtype)
        change += theta ** int(_powers(dense)[0]) * horner(coefficients, theta)
    return y0 + change


def exceeds_stability_fraction(
    tableau: ButcherTableau, stages: Sequence[Packed], norm: Callable[[Packed], Scalar]
) -> Scalar:
    """Whether |λh| is above 60% of the stability bound, for the mode that dominates the error in this `norm`.

    The error weights w cancel the smooth part of the stages, so Σ wᵢ kᵢ ≈ J Σ wᵢ Yᵢ = hJ Σ (wᵀA)ⱼ kⱼ. This extends
    the test of Hairer and Wanner, Solving ODEs II (1996), section IV.2, to any pair, and needs no evaluation.
    """
    weights = np.asarray(tableau.b_error)
    of_states = sum(
        w * np.pad(row, (0, len(weights) - len(row))) for w, row in zip(weights[1:], tableau.a_lower, strict=True)
    )
    limits = 0.6 * real_stability_bound(tableau) * np.asarray(of_states)
    error, bound = ([_weighted_sum(w, k) for k in zip(*stages, strict=True)] for w in (weights, limits))
    return norm(error) > norm(bound)


def real_stability_bound(tableau: ButcherTableau) -> float:
    """The length of the negative real axis that the stability region covers, to within 0.01."""
    z = -np.arange(1, 2001) / 100
    stages = [np.ones_like(z)]
    for row in tableau.a_lower:
        stages.append(1 + z * (row @ np.array(stages)))
    unstable = np.abs(1 + z * (tableau.b_sol @ np.array(stages))) > 1 + 1e-9
    return float(-z[np.argmax(unstable) if unstable.any() else -1])
