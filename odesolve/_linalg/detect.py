"""Finding a Jacobian's sparsity from a jaxpr, by following which inputs each element can depend on.

This is the propagation of index sets: Griewank and Walther, Evaluating Derivatives (2008), chapter 7. The pattern
holds at every point, and errs on the dense side.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from .._core.errors import InputError
from .._core.kinds import is_traced
from .._tracing.jaxprs import Rule, called, callee
from .._tracing.primitives import ARITHMETIC, CALLS, IDENTITIES, MOVING, READS, REDUCTIONS, SCATTERS
from .entries import Entries, partly_evaluated, passes_entries, traced_entries
from .evaluate import evaluate
from .pattern import Pattern, sparse

_MOST_ENTRIES = 10**8
_ELEMENTWISE = ARITHMETIC | (IDENTITIES - {"optimization_barrier"}) | {"bessel_i0e", "bessel_i1e", "reduce_precision"}
# Of an operation that only moves elements, how many leading operands are data rather than indices.
_MOVING = dict.fromkeys(MOVING - SCATTERS) | dict.fromkeys(READS, 1) | {"dynamic_update_slice": 2}


class TooDenseError(InputError):
    """An operation has more dependencies than the search may hold."""

    operation = ""


@dataclass
class _Array:
    shape: tuple[int, ...]
    inputs: Any  # A sparse boolean matrix with a row for each element, or `None` if it depends on no input.
    value: Callable[[], Any] | None  # If it can be computed while tracing.
    most: float = np.inf  # The most entries that `inputs` may have, here and in what follows from it.
    entries: Entries = None  # Those that are known, if `value` is not.

    @property
    def index(self) -> np.ndarray:
        return np.arange(int(np.prod(self.shape))).reshape(self.shape)

    @property
    def nonzero(self) -> np.ndarray:
        return np.broadcast_to(True, self.shape) if (known := self.known) is None else np.asarray(known) != 0

    @property
    def known(self) -> Entries:
        return self.entries if self.value is None else self.value()


def _known(x: Any) -> _Array:
    if isinstance(x, _Array):
        return x
    if is_traced(x) or isinstance(x, jax.core.AbstractValue):
        return _Array(x.shape, None, None)
    return _Array(np.shape(x), None, lambda: x)


def _linked(size: int, targets: Any, sources: Any, x: _Array, keep: Any = True) -> Any:
    """The inputs of `size` elements, each of which reads some elements of `x`. A negative index means none."""
    if x.inputs is None:
        return None
    targets, sources, keep = np.broadcast_arrays(targets, sources, keep)
    keep = keep & (targets >= 0) & (sources >= 0)
    _require_room(np.diff(x.inputs.indptr)[sources[keep]].sum(), x)
    links = (np.ones(keep.sum(), bool), (targets[keep], sources[keep]))
    return sparse().csr_array(links, shape=(size, x.inputs.shape[0])) @ x.inputs


def _union(parts: Sequence[Any]) -> Any:
    parts = [part for part in parts if part is not None]
    return sum(parts[1:], parts[0]) if parts else None


def _elementwise(equation: JaxprEqn, operands: list[_Array], out: _Array) -> Any:
    return _union(
        [x.inputs if x.shape == out.shape else _linked(out.index.size, out.index, x.index, x) for x in operands]
    )


def _multiplied(equation: JaxprEqn, operands: list[_Array], out: _Array) -> Any:
    """A factor that is known to be zero hides the other."""
    if all(x.value is None and x.entries is None for x in operands):
        return _elementwise(equation, operands, out)
    pairs = [(x, other) for x, other in (operands, operands[::-1]) if x.inputs is not None]
    return _union([_linked(out.index.size, out.index, x.index, x, other.nonzero) for x, other in pairs])


def _raised(equation: JaxprEqn, operands: list[_Array], out: _Array) -> Any:
    """So does an exponent."""
    base, exponent = operands
    of_base = _linked(out.index.size, out.index, base.index, base, exponent.nonzero)
    return _union([of_base, _elementwise(equation, [exponent], out)])


def _reduced(equation: JaxprEqn, operands: list[_Array], out: _Array) -> Any:
    (x,) = operands
    return _linked(out.index.size, np.expand_dims(out.index, tuple(equation.params["axes"])), x.index, x)


def _contracted(equation: JaxprEqn, operands: list[_Array], out: _Array) -> Any:
    contracted, batch = equation.params["dimension_numbers"]

    def arranged(side: int, x: np.ndarray) -> np.ndarray:
        """With axes for the batch, the free dimensions and the contracted ones."""
        free = [i for i in range(x.ndim) if i not in (*contracted[side], *batch[side])]
        groups = batch[side], free, contracted[side]
        sizes = [int(np.prod([x.shape[i] for i in group])) for group in groups]
        return x.transpose([i for group in groups for i in group]).reshape(sizes)

    left, right = (arranged(side, x.index) for side, x in enumerate(operands))
    targets, parts = out.index.reshape(len(left), left.shape[1], right.shape[1]), []
    for side, (x, other) in enumerate((operands, operands[::-1])):
        if x.inputs is not None:
            nonzero = arranged(1 - side, other.nonzero)
            _require_room(np.count_nonzero(nonzero) * (left, right)[side].shape[1], x)
            b, free, k = np.nonzero(nonzero)
            reached = targets[b, free, :] if side else targets[b, :, free]
            parts.append(_linked(out.index.size, reached, (left, right)[side][b, :, k], x))
    return _union(parts)


def _convolved(equation: JaxprEqn, operands: list[_Array], out: _Array) -> Any:
    """Each entry of the kernel, applied alone, moves elements."""
    x, kernel = operands
    if kernel.inputs is not None or x.index.size >= 2**24:
        return _mixed(equation, operands, out)
    params = equation.params | {"preferred_element_type": None, "precision": (lax.Precision.HIGHEST,) * 2}

    def sources(entry: Any) -> np.ndarray:
        moved = equation.primitive.bind(np.float32(x.index + 1), np.float32(kernel.index == entry), **params)
        return np.rint(np.asarray(moved)).astype(int) - 1

    return _union([_linked(out.index.size, out.index, sources(i), x) for i in np.flatnonzero(kernel.nonzero)])


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _targets(where: Any, shape: Any, updates: Any, numbers: Any, mode: Any) -> Any:
    """The element that each update goes to, counting from 1."""
    add = jax.linear_transpose(
        lambda x: lax.scatter_add(jnp.zeros(shape, np.float32), where, x, numbers, mode=mode),
        jax.ShapeDtypeStruct(updates, np.float32),
    )
    return add(1 + lax.iota(np.float32, int(np.prod(shape))).reshape(shape))[0]


def _scattered(equation: JaxprEqn, operands: list[_Array], out: _Array) -> Any:
    base, indices, updates = operands
    if indices.value is None or out.index.size >= 2**24:
        return _mixed(equation, operands, out)
    how = equation.params["dimension_numbers"], equation.params["mode"]
    targets = np.asarray(_targets(indices.value(), out.shape, updates.shape, *how)).astype(int) - 1
    kept = ~np.isin(out.index, targets) if equation.primitive.name == "scatter" else True
    size = out.index.size
    return _union([_linked(size, out.index, base.index, base, kept), _linked(size, targets, updates.index, updates)])


def _sparse_product(equation: JaxprEqn, operands: list[_Array], out: _Array) -> Any:
    """One of JAX's `BCOO` matrices times a vector."""
    entries, indices, x = operands
    plain = len(x.shape) == len(out.shape) == len(entries.shape) == 1 and indices.shape[1] == 2
    if not plain or indices.value is None or entries.inputs is not None:
        return _mixed(equation, operands, out)
    (contracted,) = equation.params["dimension_numbers"][0][0]
    targets, sources = np.asarray(indices.value()).T[:: 1 if contracted else -1]
    return _linked(out.shape[0], targets, sources, x, (targets < out.shape[0]) & (sources < x.shape[0]))


def _placed_product(equation: JaxprEqn, operands: list[_Array], out: _Array) -> Any:
    (entries, x), places = operands, equation.params["places"]
    targets, own = out.index[places.rows], entries.index.reshape(-1, *[1] * (len(x.shape) - 1))
    size = out.index.size
    return _union([_linked(size, targets, own, entries), _linked(size, targets, x.index[places.columns], x)])


def _mixed(equation: JaxprEqn, operands: list[_Array], out: _Array) -> Any:
    """For any other operation: every element may depend on all that went in."""
    everything = _union([_linked(1, 0, x.index, x) for x in operands])
    _require_room(out.index.size * everything.nnz, *operands)
    return everything[np.zeros(out.index.size, int)]


def _require_room(entries: int, *sources: _Array) -> None:
    if entries > min(x.most for x in sources):
        raise MemoryError


def _moved(equation: JaxprEqn, operands: list[_Array], outs: list[_Array]) -> list[Any]:
    """Apply the operation to the numbers of the elements."""
    data = operands[: _MOVING[equation.primitive.name]]
    if any(x.value is None for x in operands[len(data) :]):
        return [_mixed(equation, operands, out) for out in outs]
    ends = np.cumsum([0, *(x.index.size for x in data)])
    numbered = [np.asarray(x.index + start + 1, np.int32) for x, start in zip(data, ends, strict=False)]
    if "fill_value" in equation.params:
        equation = equation.replace(params=equation.params | {"fill_value": 0})
    results = evaluate(equation, [*numbered, *(x.value() for x in operands[len(data) :])])  # type: ignore[misc]

    def inputs(out: _Array, numbers: np.ndarray) -> Any:
        spans = zip(data, ends, ends[1:], strict=False)
        return _union([_linked(out.index.size, out.index, numbers - a, x, numbers < b) for x, a, b in spans])

    return [inputs(out, np.asarray(result) - 1) for out, result in zip(outs, results, strict=True)]


_RULES: dict[str, Callable[[JaxprEqn, list[_Array], _Array], Any]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(REDUCTIONS, _reduced),
    **dict.fromkeys(SCATTERS, _scattered),
    "mul": _multiplied,
    "pow": _raised,
    "dot_general": _contracted,
    "bcoo_dot_general": _sparse_product,
    "odesolve_sparse_product": _placed_product,
    "conv_general_dilated": _convolved,
}


def _called(jaxpr: Any, operands: Sequence[Any], rule: Rule) -> list[_Array]:
    return list(map(_known, called(jaxpr, operands, rule)))


def _follow_with_entries(equation: JaxprEqn, given: Sequence[Any]) -> list[_Array]:
    if equation.primitive.name in CALLS:
        return _called(callee(equation), given, _follow_with_entries)
    outs = _follow(equation, given)
    if outs and outs[0].value is None and passes_entries(equation):
        for out, entries in zip(outs, partly_evaluated(equation, [_known(x).known for x in given]), strict=True):
            out.entries = entries
    return outs


def _follow(equation: JaxprEqn, given: Sequence[Any]) -> list[_Array]:
    name, operands = equation.primitive.name, list(map(_known, given))
    if name in CALLS:
        return _called(callee(equation), operands, _follow)
    outs = [_Array(variable.aval.shape, None, None) for variable in equation.outvars]  # type: ignore[attr-defined]
    if all(x.value is not None for x in operands) and not equation.effects:
        results = functools.cache(lambda: evaluate(equation, [x.value() for x in operands]))  # type: ignore[misc]
        return [_Array(out.shape, None, lambda i=i: results()[i]) for i, out in enumerate(outs)]  # type: ignore[misc]
    if all(x.inputs is None for x in operands):
        return outs
    try:
        found = _dependencies(equation, operands, outs)
    except MemoryError:
        error = TooDenseError(
            f'`jacobian_sparsity="auto"` finds no sparsity in the field\'s `{name}` operation. It cannot see the zeros '
            "of a matrix, or the values of indices, that are traced. Close over them as NumPy arrays, or pass the "
            "pattern itself."
        )
        error.operation = name
        raise error from None
    most = min(x.most for x in operands)
    return [_Array(out.shape, inputs, None, most) for out, inputs in zip(outs, found, strict=True)]


def _dependencies(equation: JaxprEqn, operands: list[_Array], outs: list[_Array]) -> list[Any]:
    name = equation.primitive.name
    if name == "cond":
        branches = [_called(branch, operands[1:], _follow) for branch in equation.params["branches"]]
        return [_union([x.inputs for x in options]) for options in zip(*branches, strict=True)]
    if name in _MOVING:
        return _moved(equation, operands, outs)
    inexact = [jnp.issubdtype(v.aval.dtype, jnp.inexact) for v in equation.outvars]  # type: ignore[attr-defined]
    return [
        _RULES.get(name, _mixed)(equation, operands, x) if ok else None for x, ok in zip(outs, inexact, strict=True)
    ]


def _read_by(rule: Rule, jaxpr: Jaxpr, others: Sequence[Any], size: int, most: float) -> Any:
    unknown = _Array((size,), sparse().csr_array(sparse().identity(size, bool)), None, most)
    with jax.core.eval_context():
        (out,) = _called(jaxpr, [*others, unknown], rule)
    return sparse().csr_array((*out.shape, size), dtype=bool) if out.inputs is None else out.inputs


def detect_pattern(jaxpr: Jaxpr, others: Sequence[Any], size: int, most: float = _MOST_ENTRIES) -> Pattern:
    """The pattern of a jaxpr's one output in its last input. Any of the `others` may be traced or abstract."""
    return Pattern(_read_by(_follow, jaxpr, others, size, most))


def detect_incidence(jaxpr: Jaxpr, others: Sequence[Any], size: int, most: float = _MOST_ENTRIES) -> Any:
    """The same as a sparse matrix that need not be square. It also sees the zeros of a factor that is partly traced."""
    others = [_Array(x.shape, None, None, entries=traced_entries(x)) if _is_traced_real(x) else x for x in others]
    return sparse().csr_array(_read_by(_follow_with_entries, jaxpr, others, size, most) != 0)


def _is_traced_real(x: Any) -> bool:
    return is_traced(x) and jnp.issubdtype(x.dtype, jnp.floating)
