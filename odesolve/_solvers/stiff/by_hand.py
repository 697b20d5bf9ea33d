"""The public `step` of a stiff solver."""

from typing import Any

import jax
import jax.numpy as jnp

from ..._core.flow import frozen
from ..._core.jit import cached_jit
from ..._core.results import RESULTS, SUCCESS, result_of
from ..._core.trees import is_traced
from ..._core.types import PyTree, Scalar
from ..by_hand import bind_by_hand
from ..stepper import Accuracy


def _step(
    solver: Any, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree, state: PyTree, jumped: Scalar
) -> Any:
    equation, step, y = bind_by_hand(solver, terms, t0, t1, y0, args, jumped)
    stepper, code = solver._built_in(equation, Accuracy()), SUCCESS
    if stepper.is_constrained:
        y, code = stepper.consistent(step.t0, y)
    memory, cache, _ = stepper.start(step, y, state)
    _, error, _, _, failure, choice, _ = frozen(lambda: stepper.attempt(step, y, memory, cache))
    y1, memory, stages = stepper.replay(step, y, memory, choice)
    result = result_of(jnp.asarray(code))
    if failure is not None:
        result = RESULTS.where(code == SUCCESS, result_of(failure), result)
    unpack, info = equation.layout.unpack, stepper.dense_info(step, y, y1, stepper.densify(step, y, stages))
    return unpack(y1), None if error is None else unpack(error), info, stepper.solver_state(step.t1, y1, memory), result


_compiled_step = cached_jit(_step)


def stiff_step(solver: Any, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, *rest: PyTree) -> Any:
    """The step is attempted without derivatives and then replayed with them, as in a solve. It keeps no Jacobian."""
    if is_traced(*jax.tree.leaves((t0, t1, y0))):
        return _step(solver, terms, t0, t1, y0, *rest)
    return _compiled_step(solver, terms, *jax.tree.map(jnp.asarray, (t0, t1, y0)), *rest)
