"""Closure conversion: a Python function becomes a jaxpr and the arrays that it closed over."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Jaxpr
from jax.interpreters import partial_eval

from .avals import avals_of, in_shard_map, varying_axes
from .jaxprs import Environment, apply_equation, inlining, interpret
from .trees import pick, put
from .types import Leaves, PyTree


@dataclass(frozen=True, eq=False)
class Converted:
    """A traced function that holds no arrays. Call it with its constants, then its arguments."""

    jaxpr: Jaxpr
    in_avals: PyTree
    out_avals: PyTree

    def __call__(self, constants: Sequence[Any], *args: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(args)
        expected, expected_structure = jax.tree.flatten(self.in_avals)
        if structure != expected_structure or _types(avals_of(leaves)) != _types(expected):
            raise TypeError(
                f"A closure-converted function was traced for arguments {self.in_avals} "
                f"but called with {avals_of(args)}. Convert it again for the new shapes."
            )
        outputs = jax.core.eval_jaxpr(self.jaxpr, (), *constants, *leaves)
        return jax.tree.unflatten(jax.tree.structure(self.out_avals), outputs)

    def part(self, index: int) -> "Converted":
        """The function that computes one entry of this one's tuple of results, from the same constants."""
        used = [i == index for i, part in enumerate(self.out_avals) for _ in jax.tree.leaves(part)]
        return Converted(
            partial_eval.dce_jaxpr(self.jaxpr, used, instantiate=True)[0], self.in_avals, self.out_avals[index]
        )


def _types(avals: Sequence[Any]) -> list[tuple[Any, Any]]:
    return [(aval.shape, aval.dtype) for aval in avals]


def closure_convert(fn: Callable[..., PyTree], *args: PyTree, hoist: bool = True) -> tuple[Converted, Leaves]:
    """Trace `fn` on pytrees of arrays or abstract values. Return it with the constants that it uses.

    Inside `shard_map` there are new constants, which may be tracers even if `fn` holds none, unless `hoist` is false.
    """
    converted, constants = _trace(fn, avals_of(args))
    if hoist and in_shard_map():
        return _hoist_invariants(converted, constants)
    return converted, constants


def with_invariants_hoisted(fn: Callable[[], PyTree]) -> functools.partial[PyTree]:
    """`fn`, with whatever is the same on every device of a `shard_map` computed now."""
    converted, constants = _trace(fn, ())
    varies = [bool(varying_axes(x)) for x in constants]
    varying = pick(constants, varies)
    rest, invariants = closure_convert(lambda varying: converted(put(constants, varies, varying)), varying)
    return functools.partial(rest, invariants, varying)


def _trace(fn: Callable[..., PyTree], avals: tuple[PyTree, ...]) -> tuple[Converted, Leaves]:
    leaves, structure = jax.tree.flatten(avals)
    out_structures = []

    # JAX hashes and keeps the function that it traces. A fresh one stands in for `fn`, which may hold tracers.
    def flat(*operands: Any) -> Leaves:
        outputs, out_structure = jax.tree.flatten(fn(*structure.unflatten(operands)))
        out_structures.append(out_structure)
        return outputs

    closed = jax.make_jaxpr(flat)(*leaves)
    jaxpr = closed.jaxpr
    jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    keep = [False] * len(closed.consts) + [True] * len(leaves)
    jaxpr, used = partial_eval.dce_jaxpr(jaxpr, True, instantiate=keep)
    constants = [x for x, is_used in zip(closed.consts, used, strict=False) if is_used]
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in avals_of(constants)):
        raise TypeError("A function in a loop closes over a mutable array reference. Pass it the array's value.")
    return Converted(jaxpr, avals, out_structures[0].unflatten(closed.out_avals)), constants


def _hoist_invariants(converted: Converted, constants: Leaves) -> tuple[Converted, Leaves]:
    """Compute now whatever depends on the constants alone.

    That includes the casts which make a replicated constant varying. Their transposes are collectives,
    and would deadlock inside a loop whose length differs from device to device.
    """

    def inlined(*args: PyTree) -> Leaves:
        return interpret(converted.jaxpr, [*constants, *jax.tree.leaves(args)], inlining(apply_equation))

    flat, values = _trace(inlined, converted.in_avals)
    environment = Environment(flat.jaxpr.invars[: len(values)], values)
    dependent = []
    for equation in flat.jaxpr.eqns:
        has_side_effect = any(not hasattr(effect, "name") for effect in equation.effects)
        if not has_side_effect and all(map(environment.knows, equation.invars)):
            environment.run([equation], apply_equation)
        else:
            dependent.append(equation)

    def remainder(*args: PyTree) -> PyTree:
        environment.write(flat.jaxpr.invars[len(values) :], jax.tree.leaves(args))
        environment.run(dependent, apply_equation)
        return jax.tree.unflatten(jax.tree.structure(converted.out_avals), environment.read(flat.jaxpr.outvars))

    return _trace(remainder, converted.in_avals)
