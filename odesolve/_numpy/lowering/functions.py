"""JAX's counterparts of NumPy's other functions, by the names in `signatures.py`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._field.roots import flat_root
from ..calls import applied
from ..graph import Call
from ..signatures import SIGNATURES, named


def _norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    """Drag goes as `norm(v) * v`, whose derivative at rest is zero and not NaN."""
    if ord is not None and (ord != 2 or (x.ndim > 1 and not isinstance(axis, int))):
        return jnp.linalg.norm(x, ord, axis, keepdims)
    return flat_root(jnp.sum((x * x.conj()).real, axis, keepdims=keepdims))


def _cholesky(a: Array) -> Array:
    """Only the lower half is read. JAX's derivative is right only for a symmetric change."""
    return jnp.linalg.cholesky(jnp.tril(a) + jnp.tril(a, -1).conj().mT, symmetrize_input=False)


def _nan_to_num(x: Array, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    """Each element is replaced at most once."""
    if jnp.iscomplexobj(x):
        return jax.lax.complex(*(_nan_to_num(part, nan, posinf, neginf) for part in (x.real, x.imag)))
    found = jnp.nan_to_num(x, posinf=posinf, neginf=neginf)
    return jnp.where(jnp.isnan(x), nan, found) if nan else found


def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, axis: int = 0) -> Array:
    """By multiples of the step, so that whole steps give whole numbers. JAX's blends the two ends."""
    start, stop = jnp.broadcast_arrays(1.0 * start, 1.0 * stop)
    counts = np.arange(num, dtype=np.int32).reshape(-1, *[1] * start.ndim)
    found = start + counts * _exact_quotient(stop - start, max(num - endpoint, 1))
    return jnp.moveaxis(jnp.where(counts == num - 1, stop, found) if endpoint and num > 1 else found, 0, axis)


def _exact_quotient(x: Array, count: int) -> Array:
    """XLA multiplies by the reciprocal of a constant. One step of refinement restores a quotient that is exact."""
    rough = x / count
    return rough + (x - rough * count) / count


def _with_array_option(fn: Callable[..., Array]) -> Callable[..., Array]:
    """Its second argument has been made a tuple, which JAX does not take."""
    return lambda a, option, *args, **options: fn(
        a, np.array(option) if type(option) is tuple else option, *args, **options
    )


FUNCTIONS: dict[str, Callable[..., Any]] = {x.name: named(jnp, x.name) for x in SIGNATURES.values()} | {
    **{name: _with_array_option(getattr(jnp, name)) for name in ("delete", "insert", "repeat")},
    "linalg.cholesky": _cholesky,
    "linalg.norm": _norm,
    "linalg.pinv": functools.partial(jnp.linalg.pinv, rtol=1e-15),
    "linspace": _linspace,
    "nan_to_num": _nan_to_num,
    "sinc": lambda x: jnp.sinc(x) + 0.0 * x,  # It is NaN at infinity.
}


def called(call: Call, *operands: Any) -> Any:
    rule = FUNCTIONS[call.function] if type(call.function) is str else call.function

    def in_jaxs_precision(*args: Any, **options: Any) -> Any:
        if options.get("dtype") is not None:
            options["dtype"] = jax.dtypes.canonicalize_dtype(options["dtype"])
        return rule(*args, **options)

    return applied(in_jaxs_precision, call, operands)
