"""Letting a loop decide otherwise when it is being differentiated.

`decide` is traced once, before that is known. It marks values with `revisable`, which leaves them alone in a plain run.
The JVP rule swaps in a program in which a `Reviser` revises them. A reviser never sees the true tangent: that is
unknown in reverse mode, and decisions that read it would make it nonlinear. It is told only which inputs have one.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import partial_eval

from .._core.avals import avals_of, vary, varying_axes
from .._core.trees import cast, stop_gradient
from .._core.types import Leaves, Mask, PyTree
from .._native.translate import INLINED
from .._tracing.closure import Converted, closure_convert
from .._tracing.jaxprs import apply_equation
from .activity import analyse
from .program import Constants, Inputs, Operands, Program, Step

Revise = Callable[..., tuple[PyTree, PyTree]]
"""`(reviser, settings, log, value, *context)` to the value that stands, and the next log."""


class Reviser(abc.ABC):
    """It holds no arrays. Its `settings` stay the same throughout a run, and its `log` passes from step to step."""

    @abc.abstractmethod
    def start(self, inputs: Inputs, operands: PyTree) -> tuple[PyTree, PyTree]:
        """The settings and the first log."""


def revisable(revise: Revise, value: PyTree, *context: PyTree) -> PyTree:
    """`value`, or in a differentiated loop what `revise` makes of it. Call it outside any branch or inner loop."""
    leaves, structure = jax.tree.flatten((value, context))
    if axes := varying_axes(leaves):
        leaves = vary([jax.numpy.asarray(x) for x in leaves], axes)
    outputs = _revisable_p.bind(*leaves, revise=revise, structure=structure, count=len(jax.tree.leaves(value)))
    return jax.tree.unflatten(jax.tree.structure(value), outputs)


_revisable_p = Primitive("odesolve_revisable")
_revisable_p.multiple_results = True
_revisable_p.def_abstract_eval(lambda *avals, count, **_: avals[:count])


def _unrevised(equation: JaxprEqn) -> Any:
    return jax.make_jaxpr(lambda *x: x[: len(equation.outvars)])(*(x.aval for x in equation.invars))


INLINED[_revisable_p.name] = _unrevised


def without_marks(decide: Converted) -> Converted:
    """`decide` for a plain run, with nothing that only a reviser would read. Call it `with_rule(pass_values)`."""
    jaxpr = decide.jaxpr
    if not any(equation.primitive is _revisable_p for equation in jaxpr.eqns):
        return decide
    equations = [x.replace(invars=x.invars[: len(x.outvars)]) if x.primitive is _revisable_p else x for x in jaxpr.eqns]
    jaxpr = partial_eval.dce_jaxpr(jaxpr.replace(eqns=equations), True, instantiate=True)[0]
    return dataclasses.replace(decide, jaxpr=jaxpr)


def pass_values(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
    return operands if equation.primitive is _revisable_p else apply_equation(equation, operands)


def revised(program: Program, mask: Mask, operands: Operands) -> tuple[Program, Operands]:
    """The program to differentiate in the flagged inputs, and its operands. Its outputs end with the reviser's log."""
    if ("revised", mask) not in program.memo:
        program.memo["revised", mask] = _revised(program, mask)
    if (found := program.memo["revised", mask]) is None:
        return program, operands
    derived, start = found
    settings, log = start(*stop_gradient((operands.inputs, operands.fixed.revision)))
    return derived, Operands(operands.inputs, (operands.fixed, settings), (operands.control, log))


def _revised(program: Program, mask: Mask) -> tuple[Program, Callable[..., PyTree]] | None:
    if (revision := program.revision) is None:
        return None
    avals = program.avals
    given = jax.tree.unflatten(jax.tree.structure(avals.inputs), mask)
    reviser = revision.plan(revision.functions, given, analyse(program, mask).inputs, bool(program.axis_names))
    if reviser is None:
        return None

    def varying_start(*arguments: PyTree) -> PyTree:
        settings, log = jax.tree.map(jax.numpy.asarray, reviser.start(*arguments))
        return settings, vary(log, program.varying)

    start, constants = closure_convert(varying_start, avals.inputs, avals.fixed.revision, hoist=False)

    def decide(fixed: tuple[Constants, PyTree], state: PyTree, carried: PyTree, past: PyTree) -> Step:
        (own, settings), (control, log) = fixed, carried

        def apply(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
            nonlocal log
            if equation.primitive is not _revisable_p:
                return apply_equation(equation, operands)
            value, context = equation.params["structure"].unflatten(map(jax.numpy.asarray, operands))
            value, log = equation.params["revise"](reviser, settings, log, value, *context)
            outputs = [cast(x, v.aval.dtype) for x, v in zip(jax.tree.leaves(value), equation.outvars, strict=True)]  # type: ignore[attr-defined]
            return vary(outputs, program.varying)

        step = revision.decide.with_rule(apply, own.decide, state, control, past)
        return step._replace(control=(step.control, log))

    settings, log = avals_of(start.out_avals)
    derived = dataclasses.replace(
        program,
        **program.seen_through(lambda fixed, state, carried: (fixed[0], state, carried[0])),
        decide=decide,
        avals=Operands(avals.inputs, (avals.fixed, settings), (avals.control, log)),
        revision=None,
        is_revised=True,
    )
    return derived, lambda *arguments: start(constants, *arguments)
