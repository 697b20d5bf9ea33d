"""Keeping XLA:CPU from fusing a value into its consumers."""

from typing import Any

from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def materialise(x: Array) -> Array:
    """`x`, stored in memory on CPU. On other platforms, where each fusion is a kernel launch, it does nothing.

    XLA would otherwise recompute a stage's state at every place where the vector field reads it, and compile a
    different copy of the field for each stage.
    """
    return _materialise_p.bind(x)


def _transpose(cotangent: Any, _: Any) -> list[Any]:
    return [materialise(cotangent)]


_materialise_p = Primitive("odesolve_materialise")
_materialise_p.def_impl(lambda x: x)
_materialise_p.def_abstract_eval(lambda aval: aval)
ad.deflinear2(_materialise_p, _transpose)
batching.defvectorized(_materialise_p)
mlir.register_lowering(_materialise_p, lambda _, x: [x])
mlir.register_lowering(_materialise_p, mlir.lower_fun(lax.optimization_barrier, multiple_results=False), platform="cpu")
