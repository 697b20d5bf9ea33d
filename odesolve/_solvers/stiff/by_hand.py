"""The public `step` of a stiff solver."""

from typing import Any

import jax
import jax.numpy as jnp

from ..._core.kinds import is_traced
from ..._core.results import first_code, result_of
from ..._core.types import PyTree, Scalar
from ..._tracing.flow import frozen
from ..._tracing.jit import cached_jit
from ..by_hand import bind_by_hand
from ..method import Accuracy


def _step(
    solver: Any, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree, state: PyTree, jumped: Scalar
) -> Any:
    equation, step, y = bind_by_hand(solver, terms, t0, t1, y0, args, jumped)
    method = solver._built_in(equation, Accuracy())
    y, code = method.dynamics.consistent(step.t0, y)
    memory, cache, _ = method.init(step, y, state)

    def attempt() -> tuple[PyTree, ...]:
        trial = method.attempt(step, y, memory, cache)
        return trial.error, trial.code, trial.choice

    error, failure, choice = frozen(attempt)
    y1, memory, stages, *_ = method.replay(step, y, memory, choice)
    result = result_of(jnp.asarray(code if failure is None else first_code(code, failure)))
    unpack, info = equation.layout.unpack, method.dense.info(step, y, y1, method.dense.completed(step, y, stages))
    return unpack(y1), None if error is None else unpack(error), info, method.solver_state(step.t1, y1, memory), result


_compiled_step = cached_jit(_step)


def stiff_step(solver: Any, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, *rest: PyTree) -> Any:
    """The step is attempted without derivatives and then replayed with them, as in a solve. It keeps no Jacobian."""
    if is_traced(*jax.tree.leaves((t0, t1, y0))):
        return _step(solver, terms, t0, t1, y0, *rest)
    return _compiled_step(solver, terms, *jax.tree.map(jnp.asarray, (t0, t1, y0)), *rest)
