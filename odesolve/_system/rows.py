"""Some entries of a function's result, without the operations that only the others need.

Each derivative of a constraint multiplies the operations behind it, and a constraint is one row among many.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.tree_util import Partial

from .._core.kinds import is_traced
from .._core.types import Leaves, PyTree
from .._field.flatten import is_gate, is_marked_continuous, keeping_marks
from .._field.stairs import library_function
from .._linalg.evaluate import evaluate
from .._linalg.products import taken
from .._tracing.closure import closure_convert
from .._tracing.jaxprs import Environment, called, callee, upstream
from .._tracing.primitives import IDENTITIES, MOVING, READS

# The entries that are not needed become zeros. These operations make no NaN of that, nor do their derivatives.
_ENTRYWISE = (IDENTITIES - {"optimization_barrier"}) | {"add", "add_any", "convert_element_type", "mul", "neg", "sub"}
# Which operands of an operation that moves entries are data, if some are indices.
_DATA = dict.fromkeys(READS, (0,)) | {"dynamic_update_slice": (0, 1), "scatter": (0, 2)}


def rows_of(fn: Callable[..., Array], rows: np.ndarray, *args: PyTree) -> Partial:
    """`fn(*args)[rows]`, for arguments like these."""
    whole, constants = closure_convert(fn, *args, hoist=False)

    def inlined(*args: PyTree) -> Array:
        return taken(whole.with_rule(functools.partial(_inlining, {}), constants, *args), rows)

    flat, captured = closure_convert(inlined, *args, hoist=False)
    needed = _needed(flat.jaxpr, captured)

    def apply(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
        if equation.effects or any(x in needed for x in equation.outvars):
            return keeping_marks(equation, operands)
        return [np.zeros(x.aval.shape, x.aval.dtype) for x in equation.outvars]  # type: ignore[attr-defined]

    return Partial(*closure_convert(functools.partial(flat.with_rule, apply, captured), *args, hoist=False))


def _inlining(seen: dict[Hashable, Any], equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
    """It also drops repeats, of which derivatives have many.

    JAX's own functions stay, as the search for switches knows them by name.
    """
    if equation.primitive.name == "jit" and not (library_function(equation) or is_gate(equation)):
        return called(callee(equation), operands, functools.partial(_inlining, seen))
    if equation.effects:
        return keeping_marks(equation, operands)
    key = equation.primitive, *equation.params.items(), *map(_identity, operands)
    if key in seen:
        return seen[key][0]
    results = keeping_marks(equation, operands)
    if not is_marked_continuous(equation):
        seen[key] = results, operands  # The operands stay alive, so that their identities are not reused.
    return results


def _identity(x: Any) -> Hashable:
    return id(x) if is_traced(x) or np.ndim(x) else (jax.typeof(x), np.asarray(x).tobytes())


def _flags(atom: Any, value: bool) -> np.ndarray:
    return np.full(atom.aval.shape, value)


def _needed(jaxpr: Jaxpr, constants: Leaves) -> dict[Any, np.ndarray]:
    """Flags on the entries of each variable that the result reads. One with none is left out."""
    needed = {x: _flags(x, True) for x in jaxpr.outvars if not isinstance(x, Literal)}
    with jax.core.eval_context():
        indices = _indices(jaxpr, constants)
        for equation in reversed(jaxpr.eqns):
            if equation.effects or any(x in needed for x in equation.outvars):
                wanted = [needed.get(x, _flags(x, False)) for x in equation.outvars]
                for atom, flags in zip(equation.invars, _read(equation, wanted, indices), strict=True):
                    if not isinstance(atom, Literal) and flags.any():
                        needed[atom] = flags | needed.get(atom, False)
    return needed


def _indices(jaxpr: Jaxpr, constants: Leaves) -> Environment:
    """It has the places that are read and written, or `None` for those that are traced."""

    def apply(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
        is_known = not equation.effects and all(x is not None for x in operands)
        return evaluate(equation, operands) if is_known else [None] * len(equation.outvars)

    given = [None if is_traced(x) else x for x in constants] + [None] * (len(jaxpr.invars) - len(constants))
    places = [y for x in jaxpr.eqns if x.primitive.name in _DATA for y in x.invars if y.aval.dtype.kind in "iu"]  # type: ignore[attr-defined]
    environment = Environment(jaxpr.invars, given)
    environment.run(upstream(jaxpr.eqns, places), apply)
    return environment


def _read(equation: JaxprEqn, wanted: list[np.ndarray], indices: Environment) -> list[np.ndarray]:
    """Which entries of each operand go into the `wanted` entries of the results."""
    name, shapes = equation.primitive.name, [x.aval.shape for x in equation.invars]  # type: ignore[attr-defined]
    everything = [np.ones(shape, bool) for shape in shapes]
    if name in _ENTRYWISE:
        return [wanted[0] if x.shape == wanted[0].shape else x for x in everything]
    if name not in MOVING or not jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.inexact):  # type: ignore[attr-defined]
        return everything
    data, ends = _DATA.get(name, range(len(shapes))), np.cumsum([1, *(x.size for x in everything)], dtype=np.int32)
    numbers = [np.arange(a, b, dtype=np.int32).reshape(x) for a, b, x in zip(ends, ends[1:], shapes, strict=False)]
    operands = [numbers[i] if i in data else indices.read([x])[0] for i, x in enumerate(equation.invars)]
    if any(x is None for x in operands):
        return everything
    if "fill_value" in equation.params:
        equation = equation.replace(params=equation.params | {"fill_value": 0})
    is_read = np.zeros(ends[-1], bool)
    for result, flags in zip(evaluate(equation, operands), wanted, strict=True):
        is_read[np.asarray(result)[flags]] = True
    return [is_read[numbers[i]] if i in data else x for i, x in enumerate(everything)]
