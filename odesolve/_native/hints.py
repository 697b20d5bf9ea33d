"""What the compiler can be told beyond the values that a program computes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._core.trees import read_row, write_row
from .._core.types import Leaves
from .expansions import DEFINITIONS

# Beyond this size, a row of seeds is not held in registers.
MOST_SEEDED = 128


def with_native_form(
    name: str, plain: Callable[[Array], Array], native: Callable[[Array], Array]
) -> Callable[[Array], Array]:
    """`plain`, for which a kernel takes `native`. Its result has the type of its argument."""
    primitive, DEFINITIONS[name] = Primitive(name), native
    primitive.def_impl(plain)
    primitive.def_abstract_eval(lambda aval: aval)
    ad.primitive_jvps[primitive] = lambda x, dx: jax.jvp(plain, tuple(x), tuple(map(ad.instantiate_zeros, dx)))
    batching.primitive_batchers[primitive] = lambda x, dims: (jax.vmap(plain, dims[0])(*x), 0)
    mlir.register_lowering(primitive, mlir.lower_fun(plain, multiple_results=False))
    return primitive.bind


def seeds(colours: np.ndarray, dtype: Any) -> Array:
    """A row for each colour, with 1 in its columns. The rest are structural zeros, whose products fold away."""
    return _seeds_p.bind(colours=tuple(colours.tolist()), dtype=np.dtype(dtype))


def _plain_seeds(*, colours: tuple[int, ...], dtype: np.dtype) -> Array:
    return (lax.iota(np.int32, max(colours) + 1)[:, None] == np.array(colours, np.int32)[None]).astype(dtype)


_seeds_p = Primitive("odesolve_seeds")
_seeds_p.def_impl(_plain_seeds)
_seeds_p.def_abstract_eval(lambda *, colours, dtype: jax.core.ShapedArray((max(colours) + 1, len(colours)), dtype))
mlir.register_lowering(_seeds_p, mlir.lower_fun(_plain_seeds, multiple_results=False))


def rarely(flag: Array) -> Array:
    """A choice by this flag is a branch, so that the processor can go on before it knows the flag."""
    return _rarely_p.bind(flag)


def unset(zeros: Array) -> Array:
    """A buffer of which no part is read before it is written, so that a kernel need not clear it."""
    return zeros if jax.config.jax_debug_nans or jax.config.jax_debug_infs else _unset_p.bind(zeros)  # type: ignore[attr-defined]


def first_rows(buffer: Array, count: Array) -> Array:
    """A buffer of which only so many rows are read before they are written, so that a kernel need copy no more."""
    return _first_rows_p.bind(buffer, count)


def most_of_batch(count: Array) -> Array:
    """The largest of any member under `vmap`, so that a branch on it stays a branch."""
    return _most_p.bind(count)


def _copy_first_rows(buffer: Array, count: Array) -> Array:
    def copy(i: Array, rows: Array) -> Array:
        return write_row(rows, i, read_row(buffer, i))

    return lax.fori_loop(0, jnp.minimum(count, len(buffer)), copy, _unset_p.bind(jnp.zeros_like(buffer)))


def _batch_first_rows(operands: Leaves, dims: Sequence[int | None]) -> tuple[Array, int | None]:
    return operands[0], dims[0]


def _identity(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(lambda x, *_: x)
    primitive.def_abstract_eval(lambda aval, *_: aval)
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, lambda _, x, *__: [x])
    return primitive


_rarely_p, _unset_p = _identity("odesolve_rarely"), _identity("odesolve_unset")
_first_rows_p, DEFINITIONS["odesolve_first_rows"] = _identity("odesolve_first_rows"), _copy_first_rows
_most_p, DEFINITIONS["odesolve_most"] = _identity("odesolve_most"), lambda x: x
batching.primitive_batchers[_most_p] = lambda x, dims: (_most_p.bind(jnp.max(x[0], dims[0])), None)
batching.primitive_batchers[_first_rows_p] = _batch_first_rows
