"""Long functions that a program calls in many places. JAX traces each once, and a kernel holds its code once.

Outside a kernel, each is a kernel of its own. A batch of calls is a loop of them, under XLA too.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._core.avals import in_shard_map, mesh_of
from .._core.types import Leaves, PyTree
from .call import call, is_local
from .graph import Unsupported
from .readiness import may_be_native
from .translate import SUBROUTINE


class _Body:
    """It hides the jaxpr from whatever walks through a program."""

    def __init__(self, closed: Any) -> None:
        self.closed, self.may_be_native = closed, may_be_native()

    def __call__(self, *operands: Any) -> Leaves:
        return jax.core.eval_jaxpr(self.closed.jaxpr, self.closed.consts, *operands)


def subroutine(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fn` takes and gives pytrees of arrays, and closes over no tracer."""
    known: dict[Hashable, tuple[_Body, Any]] = {}

    def called(*args: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(args)
        if in_shard_map() or mesh_of(leaves) is not None:
            return fn(*args)
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jax.typeof, leaves)]
        if (key := (structure, *types, jax.config.jax_enable_x64, may_be_native())) not in known:  # type: ignore[attr-defined]
            closed, results = jax.make_jaxpr(fn, return_shape=True)(*structure.unflatten(types))
            known[key] = _Body(closed), jax.tree.structure(results)
        return known[key][1].unflatten(_subroutine_p.bind(*leaves, body=known[key][0]))

    return called


def _run(*operands: Any, body: _Body) -> Leaves:
    return body(*operands)


def _as_kernel(*operands: Any, body: _Body) -> Leaves:
    try:
        return call(body.closed, list(operands))
    except Unsupported:
        return body(*operands)


def _lower_on_cpu(context: Any, *operands: Any, body: _Body) -> Any:
    return mlir.lower_fun(_as_kernel if body.may_be_native and is_local(context) else _run)(
        context, *operands, body=body
    )


def _batch(operands: Leaves, dims: Sequence[int | None], *, body: _Body) -> tuple[Leaves, list[int]]:
    """One member after another."""
    mapped = [None if dim is None else jax.numpy.moveaxis(x, dim, 0) for x, dim in zip(operands, dims, strict=True)]

    def member(own: Leaves) -> Leaves:
        return _subroutine_p.bind(*(x if y is None else y for x, y in zip(operands, own, strict=True)), body=body)

    return (outputs := jax.lax.map(member, mapped)), [0] * len(outputs)


_subroutine_p = Primitive(SUBROUTINE)
_subroutine_p.multiple_results = True
_subroutine_p.def_impl(_run)
_subroutine_p.def_abstract_eval(lambda *_, body: body.closed.out_avals)
ad.primitive_jvps[_subroutine_p] = lambda x, dx, body: jax.jvp(body, tuple(x), tuple(map(ad.instantiate_zeros, dx)))
batching.primitive_batchers[_subroutine_p] = _batch
mlir.register_lowering(_subroutine_p, mlir.lower_fun(_run))
mlir.register_lowering(_subroutine_p, _lower_on_cpu, platform="cpu")
