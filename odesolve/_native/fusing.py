"""A stretch of a program that becomes one kernel, so that XLA has nothing of it to compile or to schedule.

It stays whole under derivatives, like a call of `jax.jit`. A large `vmap` dissolves it, and so does XLA.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.extend
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, set_current_trace
from jax.interpreters import ad, batching, mlir, partial_eval

from .._core.avals import mesh_of
from .._core.forking import require_xla
from .._core.garbage import without_collections
from .._core.kinds import is_traced
from .._core.trees import pick, put, spread
from .._core.types import Leaves, Mask, PyTree
from .._tracing.closure import closure_convert
from .call import call, is_local
from .graph import Unsupported
from .translate import INLINED, Piece

# Up to this size, a batch is likely to be the directions of a Jacobian.
_LARGEST_BATCH = 16


@dataclass(frozen=True, eq=False, repr=False)
class _Known:
    """The values of a jaxpr's first inputs."""

    values: Leaves

    def __repr__(self) -> str:
        return str(len(self.values))


def _run(*operands: Any, jaxpr: Jaxpr, known: _Known) -> Leaves:
    return jax.core.eval_jaxpr(jaxpr, (), *known.values, *operands)


def _with_known(jaxpr: Jaxpr, values: Leaves, is_known: Sequence[bool]) -> tuple[dict[str, Any], Leaves]:
    others = [not flag for flag in is_known]
    jaxpr = jaxpr.replace(invars=pick(jaxpr.invars, is_known) + pick(jaxpr.invars, others))
    return {"jaxpr": jaxpr, "known": _Known(pick(values, is_known))}, pick(values, others)


def _traced(fn: Callable[..., PyTree], *args: PyTree) -> tuple[dict[str, Any], Leaves, Any]:
    """The parameters and operands of a call, and the structure of its results."""
    converted, constants = closure_convert(fn, *args, hoist=False)
    jaxpr, values = converted.jaxpr, [*constants, *jax.tree.leaves(args)]
    is_known = [i < len(constants) and not is_traced(x) for i, x in enumerate(values)]
    return *_with_known(jaxpr, values, is_known), jax.tree.structure(converted.out_avals)


def _bind(*operands: Any, jaxpr: Jaxpr, known: _Known) -> Leaves:
    """An output that is an input, or repeats another, does not pass through the kernel."""
    values = dict(zip(jaxpr.invars, [*known.values, *operands], strict=True))
    computed = list(dict.fromkeys(x for x in jaxpr.outvars if not isinstance(x, Literal) and x not in values))
    if computed:
        results = _fused_p.bind(*operands, jaxpr=jaxpr.replace(outvars=computed), known=known)
        values.update(zip(computed, results, strict=True))
    return [x.val if isinstance(x, Literal) else values[x] for x in jaxpr.outvars]


@without_collections()
def fused(fn: Callable[..., PyTree], *args: PyTree, only_if: Callable[[Jaxpr], bool] = lambda _: True) -> PyTree:
    """`fn(*args)`, on pytrees of arrays."""
    params, operands, structure = _traced(fn, *args)
    is_wanted = not params["jaxpr"].effects and only_if(params["jaxpr"])
    return structure.unflatten((_bind if is_wanted else _run)(*operands, **params))


class _Witness:
    """Notes which of some values the innermost transformation perturbs or maps."""

    def __init__(self) -> None:
        self.flags: list[bool] = []

    def __call__(self, values: Leaves, transformed: Any) -> Leaves:
        """One value that is `transformed` makes sure that the rule is called."""
        return _witness_p.bind(transformed, *values, witness=self)


def _witness_jvp(primals: Leaves, tangents: Leaves, *, witness: _Witness) -> tuple[Leaves, Leaves]:
    witness.flags = list(map(_is_given, tangents[1:]))
    return list(primals[1:]), list(tangents[1:])


def _witness_batch(operands: Leaves, dims: Sequence[int | None], *, witness: _Witness) -> tuple[Leaves, Any]:
    witness.flags = [dim is not None for dim in dims[1:]]
    return list(operands[1:]), list(dims[1:])


def _is_given(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero) and jax.typeof(tangent).dtype != jax.dtypes.float0


def _jvp(primals: Leaves, tangents: Leaves, **params: Any) -> tuple[Leaves, Leaves]:
    given, witness = list(map(_is_given, tangents)), _Witness()

    def with_tangents(primals: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
        def of_active(active: Leaves) -> Leaves:
            return witness(_run(*put(primals, given, active), **params), active[0])

        outputs, changes = jax.jvp(of_active, (pick(primals, given),), (tangents,))
        return outputs, pick(changes, witness.flags)

    if any(given):
        outputs, changes = fused(with_tangents, list(primals), _flagged(tangents, given))
        changes = spread(witness.flags, changes)
    else:
        outputs = _fused_p.bind(*primals, **params)
        changes = [None] * len(outputs)
    zeros = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs)
    return outputs, [zero if x is None else x for x, zero in zip(changes, zeros, strict=True)]


def _flagged(values: Sequence[Any], flags: Sequence[bool]) -> Leaves:
    return [x for x, flag in zip(values, flags, strict=True) if flag]


def _merged(flags: Sequence[bool], flagged: Sequence[Any], others: Sequence[Any]) -> Leaves:
    sources = iter(others), iter(flagged)
    return [next(sources[flag]) for flag in flags]


def _batch(axis: Any, operands: Leaves, dims: Sequence[int | None], **params: Any) -> tuple[Leaves, list[int | None]]:
    if all(dim is None for dim in dims):
        outputs = _fused_p.bind(*operands, **params)
        return outputs, [None] * len(outputs)
    witness, mapped = _Witness(), next(i for i, dim in enumerate(dims) if dim is not None)

    def member(*operands: Any) -> tuple[Leaves, Leaves]:
        outputs = witness(_run(*operands, **params), operands[mapped])
        return pick(outputs, witness.flags), pick(outputs, [not flag for flag in witness.flags])

    everyone = jax.vmap(member, tuple(dims), (0, None), axis.name, axis.size, axis.spmd_name)
    is_small = (
        isinstance(axis.size, int) and axis.size <= _LARGEST_BATCH and not axis.spmd_name and mesh_of(operands) is None
    )
    parts = fused(everyone, *operands) if is_small else everyone(*operands)
    return _merged(witness.flags, *parts), [0 if flag else None for flag in witness.flags]


class _Split:
    """Its call gives the outputs that follow from the known operands, and what `rest` needs to give the others."""

    def __init__(self, unknown: Mask, params: dict[str, Any]) -> None:
        self._unknown, self._params = unknown, params
        self.rest: Any = None
        self.are_unknown: list[bool] = []

    def __call__(self, values: Leaves) -> tuple[Leaves, Leaves]:
        jaxpr, partial = self._params["jaxpr"], partial_eval.PartialVal
        avals = pick([x.aval for x in jaxpr.invars[len(self._params["known"].values) :]], self._unknown)
        inputs = _merged(self._unknown, list(map(partial.unknown, avals)), list(map(partial.known, values)))
        info = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
        fn = jax.extend.linear_util.wrap_init(functools.partial(_run, **self._params), debug_info=info)
        rest, outputs, residuals = partial_eval.trace_to_jaxpr_nounits(fn, inputs)
        self.rest = rest.replace(constvars=[], invars=[*rest.constvars, *rest.invars])
        self.are_unknown = [not x.is_known() for x in outputs]
        return [x.get_known() for x in outputs if x.is_known()], list(residuals)


def _partial_eval(trace: Any, *tracers: Any, **params: Any) -> Leaves:
    unknown = tuple(not x.is_known() for x in tracers)
    if all(unknown) or not any(unknown):
        return trace.default_process_primitive(_fused_p, tracers, params)
    split = _Split(unknown, params)
    with set_current_trace(trace.parent_trace):
        outputs, residuals = fused(split, [x.pval.get_known() for x in tracers if x.is_known()])
    if not any(split.are_unknown):
        return outputs
    are_known = [not is_traced(x) for x in residuals] + [False] * sum(unknown)
    rest, operands = _with_known(split.rest, [*residuals, *_flagged(tracers, unknown)], are_known)
    staged = trace.default_process_primitive(_fused_p, list(map(trace.to_jaxpr_tracer, operands)), rest)
    return _merged(split.are_unknown, staged, outputs)


def _partial_eval_under_checkpoint(
    saveable: Any, unknown: Sequence[bool], instantiated: Sequence[bool], equation: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn, list[bool], list[bool], Leaves]:
    """It is always computed again under `jax.checkpoint`."""
    residuals, count = pick(equation.invars, [not flag for flag in instantiated]), len(equation.outvars)
    if not any(unknown):
        return equation, equation, [False] * count, [True] * count, residuals
    split, inputs = _Split(tuple(unknown), equation.params), pick(equation.invars, [not flag for flag in unknown])
    params, _, _ = _traced(lambda values: split(values)[0], [x.aval for x in inputs])
    outputs = pick(equation.outvars, [not flag for flag in split.are_unknown])
    known = equation.replace(invars=inputs, outvars=outputs, params=params) if outputs else None
    return known, equation, split.are_unknown, [True] * count, residuals


def _drop_unused(used: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    equation = rest[-1]  # Newer JAX puts an argument before it.
    if not any(used):
        return [False] * len(equation.invars), None
    values = equation.params["known"].values
    jaxpr, read = partial_eval.dce_jaxpr(equation.params["jaxpr"], list(used))
    params, read = {"jaxpr": jaxpr, "known": _Known(pick(values, read[: len(values)]))}, read[len(values) :]
    return read, equation.replace(
        invars=pick(equation.invars, read), outvars=pick(equation.outvars, used), params=params
    )


def _transpose(cotangents: Leaves, *operands: Any, **params: Any) -> Leaves:
    linear, given = list(map(ad.is_undefined_primal, operands)), list(map(_is_given, cotangents))
    if not any(given):
        return [None] * len(operands)

    def pull(values: Leaves, cotangents: Leaves) -> Leaves:
        def push(tangents: Leaves) -> Leaves:
            return pick(_run(*_merged(linear, tangents, values), **params), given)

        return jax.linear_transpose(push, [x.aval for x in _flagged(operands, linear)])(cotangents)[0]

    return spread(linear, fused(pull, _flagged(operands, [not flag for flag in linear]), _flagged(cotangents, given)))


def _piece(jaxpr: Jaxpr, known: _Known) -> Piece:
    count = len(known.values)
    return Piece(jaxpr.invars[count:], jaxpr.eqns, jaxpr.outvars, jaxpr.invars[:count], known.values)


def _as_kernel(*operands: Any, **params: Any) -> Leaves:
    try:
        return call(_piece(**params), list(operands))
    except Unsupported:
        return _run(*operands, **params)


def _lower_on_cpu(context: Any, *operands: Any, **params: Any) -> Any:
    require_xla()
    return mlir.lower_fun(_as_kernel if is_local(context) else _run)(context, *operands, **params)


_fused_p, _witness_p = Primitive("odesolve_fused"), Primitive("odesolve_witness")
_fused_p.multiple_results = _witness_p.multiple_results = True
ad.primitive_jvps[_witness_p] = _witness_jvp
batching.primitive_batchers[_witness_p] = _witness_batch

_fused_p.def_impl(_run)
_fused_p.is_high = lambda *_, **__: False  # type: ignore[method-assign]  # Its lowering expands what JAX calls high.
_fused_p.def_abstract_eval(lambda *_, jaxpr, known: [x.aval for x in jaxpr.outvars])
mlir.register_lowering(_fused_p, mlir.lower_fun(_run))
mlir.register_lowering(_fused_p, _lower_on_cpu, platform="cpu")
ad.primitive_jvps[_fused_p] = _jvp
ad.primitive_transposes[_fused_p] = _transpose
batching.fancy_primitive_batchers[_fused_p] = _batch
partial_eval.custom_partial_eval_rules[_fused_p] = _partial_eval
partial_eval.partial_eval_jaxpr_custom_rules[_fused_p] = _partial_eval_under_checkpoint
partial_eval.dce_rules[_fused_p] = _drop_unused
INLINED[_fused_p.name] = lambda equation: _piece(**equation.params)
