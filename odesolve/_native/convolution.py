"""A convolution, as one product of its kernel with a view of all its windows."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

# Up to this size, a kernel of one channel is a sum of shifted arrays, in one loop with the arithmetic around it.
_LARGEST_STENCIL = 32

_windows_p = Primitive("odesolve_windows")
_windows_p.def_abstract_eval(lambda aval, *, shape, steps, gaps: aval.update(shape=shape, sharding=None))


def _in_groups(x: Array, axis: int, count: int) -> Array:
    """With the groups along a new first axis."""
    return jnp.moveaxis(x.reshape(*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :]), axis, 0)


def _product(windows: Array, kernel: Array, batch: int) -> Array:
    """Both have `batch` axes for groups. The result has those, then the images, their places and the channels."""
    spatial, groups = kernel.ndim - batch - 2, tuple(range(batch))
    summed = (batch + 1, *range(windows.ndim - spatial, windows.ndim)), tuple(range(batch + 1, kernel.ndim))
    return lax.dot_general(windows, kernel, (summed, (groups, groups)))


def convolution(x: Array, kernel: Array, *, dimension_numbers: Any, padding: Any, **params: Any) -> Array:
    widths = [(0, 0, 0)] * x.ndim
    for axis, ends, gap in zip(dimension_numbers.lhs_spec[2:], padding, params["lhs_dilation"], strict=True):
        widths[axis] = (*ends, gap - 1)
    x = lax.pad(x, np.zeros((), x.dtype), widths).transpose(dimension_numbers.lhs_spec)
    kernel = kernel.transpose(dimension_numbers.rhs_spec)
    steps, gaps = tuple(params["window_strides"]), tuple(params["rhs_dilation"])
    room = np.maximum(np.array(x.shape[2:], int) - np.array(gaps, int) * (np.array(kernel.shape[2:], int) - 1), 0)
    if (groups := params["feature_group_count"] * params["batch_group_count"]) > 1:
        x, kernel = _in_groups(x, int(params["feature_group_count"] > 1), groups), _in_groups(kernel, 0, groups)

    def shifted(position: tuple[int, ...]) -> Array:
        starts = np.array(gaps, int) * position
        return x[:, :, *map(slice, starts, starts + room, steps)] * kernel[0, 0, *position]

    if kernel.shape[:2] == (1, 1) and 0 < kernel.size <= _LARGEST_STENCIL:
        total = functools.reduce(jnp.add, map(shifted, np.ndindex(kernel.shape[2:])))
    else:
        first = x.ndim - len(steps)
        shape = (*x.shape[:first], *(-(-room // np.array(steps, int))).tolist(), *kernel.shape[first:])
        total = _product(_windows_p.bind(x, shape=shape, steps=steps, gaps=gaps), kernel, int(groups > 1))
        if groups > 1:
            total = lax.collapse(jnp.moveaxis(total, 0, -2), total.ndim - 2)
        total = jnp.moveaxis(total, -1, 1)
    return total.transpose(np.argsort(dimension_numbers.out_spec).tolist())
