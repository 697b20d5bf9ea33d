"""Dense output: as polynomials, which need only NumPy, or as the solver's own interpolants."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.platform import host_device
from ..._core.trees import read_row, write_row
from ..._core.types import Leaves, PyTree
from ..._native.hints import unset
from ..._paths.dense import DenseInterpolation, dense_output
from ..._paths.local import AbstractLocalInterpolation
from ..._terms.nonnegative import Clipping
from ..arguments import Arguments
from ..plan import padded_length


class Interpolants(NamedTuple):
    """What makes a solver's interpolants from the leaves of their `dense_info`."""

    interpolation_cls: Callable[..., AbstractLocalInterpolation]
    structure: Any


def dense_rows(interpolation_cls: Any, rows: PyTree, count: Array) -> tuple[Leaves, Interpolants | None]:
    """The ends of the steps, where they would have ended but for events, and coefficients or else other leaves."""
    ends, infos, full_ends = rows
    times = [ends, ends if full_ends is None else full_ends]

    def series(i: Any) -> Array | None:
        piece = interpolation_cls(t0=0.0, t1=1.0, **read_row(infos, i))
        return piece._series() if isinstance(piece, AbstractLocalInterpolation) else None

    if (like := jax.eval_shape(series, 0)) is None:
        leaves, structure = jax.tree.flatten(infos)
        return [*times, *leaves], Interpolants(interpolation_cls, structure)
    blank = unset(jnp.zeros((len(ends), *like.shape), like.dtype))
    return [*times, lax.fori_loop(0, count, lambda i, x: write_row(x, i, series(i)), blank)], None


def interpolation(kind: Interpolants, given: Arguments, ends: Any, full_ends: Any, *leaves: Any) -> DenseInterpolation:
    def padded(x: np.ndarray, value: float = 0) -> Any:
        return np.pad(x, [(0, padded_length(len(x)) - len(x))] + [(0, 0)] * (x.ndim - 1), constant_values=value)

    ts, infos = np.r_[given.t0, padded(ends, np.inf)], kind.structure.unflatten(map(padded, leaves))
    size, start = np.int32(len(ends) + 1), (given.t0, given.y0)
    clipping = None if given.nonnegative is None else Clipping(given.nonnegative, np.zeros((), given.t0.dtype))
    return dense_output((ts, size, infos, kind.interpolation_cls, np.int32(1), *start, padded(full_ends)), clipping)


def values_at(dense: DenseInterpolation, ts: np.ndarray) -> tuple[DenseInterpolation, np.ndarray]:
    """`dense` with JAX's arrays, which are quicker to pass, and a row for each time."""
    with jax.enable_x64(dense.ts.dtype == np.float64), jax.core.eval_context():
        dense = dense if isinstance(dense.ts, jax.Array) else jax.device_put(dense, host_device())
        return dense, np.asarray(dense._extrapolate(np.resize(ts, padded_length(ts.size))))[: ts.size].copy()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedSolution:
    """The solution of a traced solve as a function of time. It is NaN where the solve has not been."""

    dense: DenseInterpolation

    def __call__(self, t: Any) -> jax.Array:
        return self.dense.evaluate(t).T
