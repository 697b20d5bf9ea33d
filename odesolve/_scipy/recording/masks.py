"""`x[mask]`, where the mask depends on the state. It has no fixed length, so all of `x` is carried along."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import operations, values
from .paths import question

_NEUTRAL = {np.sum: 0, np.prod: 1, np.max: -np.inf, np.min: np.inf, np.any: False, np.all: True}


class Masked(np.lib.mixins.NDArrayOperatorsMixin):
    """It can be computed with element by element, reduced, and written back under the same mask."""

    def __init__(self, whole: Any, mask: "values.Array") -> None:
        self.whole, self.mask = whole, mask.copy()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return applied(ufunc, method, inputs, options)

    def __array_function__(self, fn: Any, _: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return reduced(fn, *args, **options) if args[0] is self else self.refuse()

    def refuse(self, *_: Any, **__: Any) -> Any:
        self.mask.recording.refuse("needs the length of an array that a mask selects")

    __array__ = __bool__ = __getitem__ = __len__ = refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **options: reduced(getattr(np, name, None), self, *args, **options)


def is_mask(array: "values.Value", index: Any) -> bool:
    is_flags = type(index) is values.Array and index.dtype == bool and index.shape == array.shape
    return is_flags and not index.node.is_known


def _gated(mask: Array, x: Array) -> Array:
    """NaN in what is left out must reach no derivative."""
    return jnp.where(mask, x, lax.stop_gradient(x))


def selected(array: "values.Value", mask: "values.Array") -> Masked:
    if array.node.is_known:
        return Masked(array.copy(), mask)
    return Masked(operations.result(array.recording, _gated, [mask.node, array.node], array.like.copy()), mask)


def _whole(x: Any, first: Masked) -> Any:
    is_alike = question(x.mask.node) == question(first.mask.node) if type(x) is Masked else np.ndim(x) == 0
    return first.refuse() if not is_alike else x.whole if type(x) is Masked else x


def applied(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Masked:
    first = next(x for x in inputs if type(x) is Masked)
    (out,) = options.get("out", (Masked(None, first.mask),))
    if method != "__call__" or ufunc.signature or options.keys() - {"out"} or type(out) is not Masked:
        first.refuse()
    out.whole = operations.ufunc(first.mask.recording, ufunc, method, [_whole(x, first) for x in inputs], {})
    return out


def reduced(fn: Any, x: Masked, *args: Any, **options: Any) -> Any:
    if args or options or fn not in (*_NEUTRAL, np.mean):
        x.refuse()
    return reduced(np.sum, x) / x.mask.sum() if fn is np.mean else fn(np.where(x.mask, x.whole, _NEUTRAL[fn]))


def write(array: "values.Array", mask: "values.Array", value: Any) -> None:
    array[...] = np.where(mask, _whole(value, Masked(None, mask)), array)
