"""The result of a solve."""

from typing import Any

import numpy as np

from .._core.errors import InputError
from .._core.results import SUCCESS, code_of, result_of, text_of
from .._core.trees import is_traced
from .._core.types import PyTree, Scalar
from .._paths.dense import DenseInterpolation
from .._paths.path import AbstractPath

_STIFF = (
    "The maximum number of solver steps was reached, and the problem looks stiff: stability, not accuracy, holds "
    "the steps down. Use a stiff solver such as `Rodas5P`, `BDF` or `Kvaerno5` rather than raising `max_steps`."
)


def describe(code: Scalar, t: Scalar, looks_stiff: Scalar) -> str:
    if code == SUCCESS:
        return f"The solve reached t = {t!s}."
    return f"{_STIFF if looks_stiff else text_of(result_of(np.asarray(code)))} The solve stopped at t = {t!s}."


class Solution(AbstractPath):
    """What `diffeqsolve` returns.

    Attributes:
        t0: The start time that was asked for.
        t1: The end time that was asked for.
        ts: The saved times, padded with infinity; a pytree of them with `SaveAt(subs=...)`; `None` if there are none.
        ys: The saved values: each leaf has a row for each of `ts`.
        interpolation: The dense output, with `SaveAt(dense=True)`.
        stats: `num_steps`, `num_accepted_steps`, `num_rejected_steps`, `num_vf_evals` and `max_steps`. A stiff
            solver adds `num_jacobian_evals`, `num_factorisations` and `num_newton_iterations`.
        result: A member of `RESULTS`.
        solver_state: With `SaveAt(solver_state=True)`, the argument of that name with which to resume.
        controller_state: Likewise.
        made_jump: Likewise.
        event_mask: With an `event`, a pytree like its `cond_fn` that is true for the condition that stopped the solve.
        t_reached: The time at which the solve ended: `t1`, unless it failed or an event stopped it.
        looks_stiff: Whether it ran out of steps because stability held them down.
        event_ts: With an `event`, the time of each, padded with infinity: `max_events` rows, or one with no `effect`.
        event_ys: The state at each, before its effect.
        event_indices: Which condition fired, counting the elements of all in the order of `cond_fn`'s leaves.
    """

    t0: Scalar
    t1: Scalar
    ts: PyTree
    ys: PyTree
    interpolation: DenseInterpolation | None
    stats: dict[str, Any]
    result: Any
    solver_state: PyTree
    controller_state: PyTree
    made_jump: Scalar | None
    event_mask: PyTree
    t_reached: Scalar | None = None
    looks_stiff: Scalar = False
    event_ts: PyTree = None
    event_ys: PyTree = None
    event_indices: PyTree = None

    @property
    def message(self) -> Any:
        """Why the solve ended and at what time, in words; nested lists of them for a batch. Not under `jit`."""
        details: tuple[Any, ...] = (code_of(self.result), self.t_reached, self.looks_stiff)
        if is_traced(*details):
            raise InputError("`message` needs known values. Read it outside `jit`, or test `result` inside.")
        code, t, stiff = np.broadcast_arrays(*details)
        texts = [describe(code[i], t[i], stiff[i]) for i in np.ndindex(code.shape)]
        return np.array(texts, dtype=object).reshape(code.shape).tolist()

    def _dense(self) -> DenseInterpolation:
        if self.interpolation is None:
            raise InputError("This solution has no dense output. Solve with `saveat=SaveAt(dense=True)`.")
        return self.interpolation

    def evaluate(self, t0: Scalar, t1: Scalar | None = None, left: bool = True) -> PyTree:
        """The solution at the time or times `t0`, or its increment up to `t1`; NaN where the solve has not been."""
        return self._dense().evaluate(t0, t1, left)

    def derivative(self, t: Scalar, left: bool = True) -> PyTree:
        """The time derivative of the dense output. The vector field at `evaluate(t)` is more accurate."""
        return self._dense().derivative(t, left)
