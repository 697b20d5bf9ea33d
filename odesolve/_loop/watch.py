"""Letting a loop that is being differentiated take its derivative into account when it decides.

The true tangent cannot do that: it is unknown in reverse mode, and decisions that read it would make it nonlinear. So
the loop carries a stand-in, the tangent along one fixed pseudo-random direction of whatever is being differentiated.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.avals import avals_of, vary, zeros_of
from .._core.closure import closure_convert
from .._core.flow import when
from .._core.jaxprs import walk
from .._core.trees import cast, pick, put, real_dtype, stop_gradient
from .._core.types import Leaves, Mask, PyTree
from .activity import analyse, perturbed, restricted
from .program import Operands, Program, Step


def _direction(leaves: Leaves, salt: float) -> Leaves:
    """Of the size of each value, or of size 1 if that is larger, since a zero has a sensitivity too."""

    def along(i: int, x: Any) -> Any:
        wave = jnp.sin((jnp.arange(x.size, dtype=np.float32) % 1009 + np.float32(salt + 0.37 * i)) ** 2).reshape(
            x.shape
        )
        size = jnp.where(jnp.isfinite(x), jnp.maximum(abs(x), 1), 0)
        return cast(cast(wave + 0.5 * jnp.sign(wave), real_dtype(x.dtype)) * size, x.dtype)

    return [along(i, jnp.asarray(x)) for i, x in enumerate(stop_gradient(leaves))]


def watchful(program: Program, mask: Mask) -> Program | None:
    """The program to differentiate instead, for the flagged inputs; `None` if it has nothing to watch."""
    if program.watch is None or program.axis_names:
        return None
    if ("watchful", mask) not in program.memo:
        program.memo["watchful", mask] = _watchful(program, mask)
    return program.memo["watchful", mask]


def _watchful(program: Program, mask: Mask) -> Program | None:
    watch, avals, active = program.watch, program.avals, analyse(program, mask).inputs
    given = jax.tree.unflatten(jax.tree.structure(avals.inputs), mask)
    assert watch is not None
    out_mask = active.state, jax.tree.map(lambda _: True, watch.error_avals)

    def push(params: PyTree, direction: Leaves, state: PyTree, tangent: PyTree, choice: PyTree) -> PyTree:
        estimate = restricted(lambda *x: watch.estimate(*x, choice), (params, state), active[:2], out_mask)
        tangents = [*direction, *pick(tangent, active.state)]
        _, found, _ = jax.jvp(estimate, (pick((params, state), active[:2]),), (tangents,), has_aux=True)
        return vary(put((tangent, watch.error_avals), out_mask, found), program.varying)

    params, state, choice = avals.inputs.params, avals.inputs.state, program.decision_avals.choice
    direction, reached = pick(params, given.params), []
    jax.eval_shape(
        lambda: reached.append(
            perturbed(
                watch.estimate, zeros_of((params, state, choice)), (*given[:2], jax.tree.map(lambda _: False, choice))
            )[1]
        )
    )
    if not any(jax.tree.leaves(reached[0][1])):
        return None
    try:
        pushed, constants = closure_convert(push, params, direction, state, state, choice, hoist=False)
    except (TypeError, NotImplementedError):  # The body has derivatives in reverse mode alone.
        return None
    if any(equation.primitive.name == "custom_lin" for equation in walk(pushed.jaxpr.eqns)):
        return None

    def decide(fixed: PyTree, state: PyTree, carried: PyTree) -> Step:
        (own, params, direction), (control, tangent, log) = fixed, carried

        def reviewed(carry: PyTree) -> PyTree:
            step, tangent, log = carry
            seen = pushed(constants, params, direction, state, tangent, step.decision.choice)
            return watch.review(own, state, control, step, tangent, seen, log)

        step = program.decide(own, state, control)
        step, *kept = when(watch.due(own, state, control, log) & step.decision.moved, reviewed, (step, tangent, log))
        return step._replace(control=(step.control, *kept))

    return dataclasses.replace(
        program,
        **program.seen_through(lambda fixed, state, carried: (fixed[0], state, carried[0])),
        decide=decide,
        avals=Operands(avals.inputs, (avals.fixed, params, direction), (avals.control, state, watch.log_avals)),
        watch=None,
    )


def watchful_operands(program: Program, operands: Operands, mask: Mask) -> Operands:
    """Those of `watchful(program, mask)`. Its outputs are the program's, with more control at the end."""
    assert program.watch is not None
    given, inputs = jax.tree.unflatten(jax.tree.structure(operands.inputs), mask), operands.inputs
    tangent = put(zeros_of(avals_of(inputs.state)), given.state, _direction(pick(inputs.state, given.state), 1.1))
    fixed = operands.fixed, stop_gradient(inputs.params), _direction(pick(inputs.params, given.params), 1.3)
    carried = operands.control, *vary((tangent, zeros_of(program.watch.log_avals)), program.varying)
    return Operands(inputs, fixed, carried)
