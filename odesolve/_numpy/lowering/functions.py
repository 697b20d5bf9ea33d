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


def _with_array_option(fn: Callable[..., Array]) -> Callable[..., Array]:
    """Its second argument has been made a tuple, which JAX does not take."""
    return lambda a, option, *args, **options: fn(
        a, np.array(option) if type(option) is tuple else option, *args, **options
    )


FUNCTIONS: dict[str, Callable[..., Any]] = {x.name: named(jnp, x.name) for x in SIGNATURES.values()} | {
    **{name: _with_array_option(getattr(jnp, name)) for name in ("delete", "insert", "repeat")},
    "linalg.cholesky": functools.partial(jnp.linalg.cholesky, symmetrize_input=False),
    "linalg.norm": _norm,
    "linalg.pinv": functools.partial(jnp.linalg.pinv, rtol=1e-15),
}


def called(call: Call, *operands: Any) -> Any:
    rule = FUNCTIONS[call.function] if type(call.function) is str else call.function

    def in_jaxs_precision(*args: Any, **options: Any) -> Any:
        if options.get("dtype") is not None:
            options["dtype"] = jax.dtypes.canonicalize_dtype(options["dtype"])
        return rule(*args, **options)

    return applied(in_jaxs_precision, call, operands)
