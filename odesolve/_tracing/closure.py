"""Closure conversion: a Python function becomes a jaxpr and the arrays that it closed over."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.interpreters import partial_eval

from .._core.avals import avals_of, in_shard_map, varying_axes
from .._core.trees import pick, put
from .._core.types import Leaves, PyTree
from .jaxprs import Environment, Rule, apply_equation, inlining, interpret, walk

Wanted = Callable[[JaxprEqn], Sequence[Any]]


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

    def with_rule(self, rule: Rule, constants: Sequence[Any], *args: PyTree) -> PyTree:
        """A call in which `rule` applies each equation."""
        outputs = interpret(self.jaxpr, [*constants, *jax.tree.leaves(args)], rule)
        return jax.tree.unflatten(jax.tree.structure(self.out_avals), outputs)

    def reads_constants(self) -> list[bool]:
        used = partial_eval.dce_jaxpr(self.jaxpr, True)[1]
        return used[: len(used) - len(jax.tree.leaves(self.in_avals))]

    def reads_arguments(self) -> PyTree:
        used, structure = partial_eval.dce_jaxpr(self.jaxpr, True)[1], jax.tree.structure(self.in_avals)
        return jax.tree.unflatten(structure, used[len(used) - structure.num_leaves :])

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
        return hoisted(converted, constants, _communicated)
    return converted, constants


def with_replaced(pairs: Sequence[tuple[PyTree, PyTree] | None], fn: Callable[[], PyTree]) -> PyTree:
    """`fn()`, with the second tree of each pair wherever it reads the very arrays of the first from a closure."""
    if not (given := [pair for pair in pairs if pair is not None]):
        return fn()
    old, new = map(jax.tree.leaves, zip(*given, strict=True))
    converted, constants = _trace(fn, ())
    swaps = dict(zip(map(id, old), new, strict=True))
    return converted([swaps.get(id(x), x) for x in constants])


def with_invariants_hoisted(fn: Callable[[], PyTree]) -> functools.partial[PyTree]:
    """`fn`, with its casts of values that are the same on every device of a `shard_map` made now."""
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


def _communicated(equation: JaxprEqn) -> Sequence[Any]:
    """The results of collectives, and of the casts which make a replicated value varying.

    The casts' transposes are collectives, and would deadlock inside a loop whose length differs from device to device.
    """
    communicates = equation.effects or any(x.primitive.name == "pvary" for x in walk([equation]))
    return equation.outvars if communicates else ()


def _early(equations: Sequence[JaxprEqn], constants: Sequence[Any], wanted: Wanted) -> list[bool]:
    """Flags the equations that depend on the constants alone and that a `wanted` value needs."""
    needed: set[Any] = set()
    known, flags = set(constants), []
    for equation in equations:
        is_pure = all(hasattr(effect, "name") for effect in equation.effects)
        flags.append(is_pure and all(isinstance(x, Literal) or x in known for x in equation.invars))
        known.update(equation.outvars if flags[-1] else ())
    for i, equation in reversed(list(enumerate(equations))):
        needed.update(x for x in wanted(equation) if not isinstance(x, Literal))
        flags[i] = flags[i] and any(x in needed for x in equation.outvars)
        needed.update(x for x in equation.invars if flags[i] and not isinstance(x, Literal))
    return flags


def hoisted(converted: Converted, constants: Leaves, wanted: Wanted) -> tuple[Converted, Leaves]:
    """Compute now those of the values `wanted` by each equation that depend on the constants alone.

    Nothing else is hoisted: sensitivity control perturbs each constant alone, so a Jacobian must not become one.
    """

    def inlined(*args: PyTree) -> Leaves:
        return interpret(converted.jaxpr, [*constants, *jax.tree.leaves(args)], inlining(apply_equation))

    flat, values = _trace(inlined, converted.in_avals)
    environment = Environment(flat.jaxpr.invars[: len(values)], values)
    early = _early(flat.jaxpr.eqns, flat.jaxpr.invars[: len(values)], wanted)
    environment.run(itertools.compress(flat.jaxpr.eqns, early), apply_equation)
    dependent = [equation for equation, flag in zip(flat.jaxpr.eqns, early, strict=True) if not flag]

    def remainder(*args: PyTree) -> PyTree:
        environment.write(flat.jaxpr.invars[len(values) :], jax.tree.leaves(args))
        environment.run(dependent, apply_equation)
        return jax.tree.unflatten(jax.tree.structure(converted.out_avals), environment.read(flat.jaxpr.outvars))

    return _trace(remainder, converted.in_avals)
