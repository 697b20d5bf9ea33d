"""BDF for the first few thousand steps, and a Rosenbrock method for any after those.

On a system of some dozens of states, BDF is often several times the quicker. But its higher orders are unstable on
stiff oscillations, and it starts again at every jump, so it can also take a hundred times the steps. The relay bounds
that loss, and BDF's steps do not count against `max_steps`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.avals import zeros_of
from ..._core.trees import cast
from ..._core.types import Packed, PyTree
from ..._terms.equation import Equation
from ..._tracing.closure import closure_convert
from ..._tracing.flow import branch, when
from ..method import Accuracy, Interval, Trial, Work
from .base import Cache, mix
from .bdf import BDFMethod, History
from .iterating import ReusedFactors
from .rosenbrock import RosenbrockMethod


class RelayMethod(BDFMethod):
    """It carries the count of its steps. A Rosenbrock step is recorded as one of order 0."""

    spare_steps = 2048  # Those of BDF, before Rodas5P takes over. That bounds the loss where BDF is slow.

    def __init__(self, solver: Any, equation: Equation, accuracy: Accuracy, second: RosenbrockMethod) -> None:
        super().__init__(solver, equation, accuracy)
        self.second, self.dynamics = second, second.dynamics
        own, theirs = self.dense.weights, second.dense.weights  # type: ignore[attr-defined]
        self._to_differences = np.linalg.solve(own, np.pad(theirs, ((0, len(own) - len(theirs)), (0, 0))))

    def init(self, first: Interval, y0: Packed, solver_state: PyTree) -> tuple[PyTree, PyTree, Work]:
        history, cache, work = super().init(first, y0, solver_state)
        return history, cache._replace(carried=jnp.int32(0)), work

    def solved(self, step: Interval, y0: Packed, memory: History, old: Cache) -> Trial:
        def by_bdf(cache: Cache) -> Trial:
            trial = super(RelayMethod, self).solved(step, y0, memory, cache)
            trial = trial._replace(cache=trial.cache._replace(carried=cache.carried + 1), is_spare=cache.failures == 0)
            return jax.tree.map(jnp.asarray, trial)

        def by_rosenbrock(blank: Trial) -> Trial:
            outdated = blank.cache.reuse._replace(age=jnp.ones_like(old.reuse.age))
            trial = self.second.solved(step, y0, None, blank.cache._replace(reuse=outdated))
            most = jnp.where(old.failures > 0, 1, np.inf)
            hint = blank.hint._replace(order=self.second.error_order, most=most, shrinks=True, aim=1)
            trial = blank._replace(cache=trial.cache, work=trial.work, hint=hint, **self._as_bdf(trial, memory))
            return jax.tree.map(lambda x, like: cast(x, like.dtype), trial, blank)

        converted, constants = closure_convert(by_bdf, old)
        is_early, blank = old.carried < self.spare_steps, zeros_of(converted.out_avals)._replace(cache=old)
        return when(~is_early, by_rosenbrock, when(is_early, lambda x: converted(constants, x.cache), blank))

    def _as_bdf(self, trial: Trial, memory: History) -> dict[str, PyTree]:
        stages = mix(self._to_differences, trial.stages)
        return {"y1": trial.y1, "memory": memory, "stages": stages, "error": trial.error}

    def renewed(self, step: Interval, y0: Packed, memory: History, choice: Any, reused: ReusedFactors) -> ReusedFactors:
        return when(choice.order > 0, lambda x: super(RelayMethod, self).renewed(step, y0, memory, choice, x), reused)

    def replay_reusing(
        self, step: Interval, y0: Packed, memory: History, choice: Any, reused: ReusedFactors | None
    ) -> Trial:
        def by_bdf() -> tuple[PyTree, ...]:
            return super(RelayMethod, self).replay_reusing(step, y0, memory, choice, reused)[:4]

        def by_rosenbrock() -> tuple[PyTree, ...]:
            return tuple(self._as_bdf(self.second.replay(step, y0, None, None), memory).values())

        return Trial(*branch(choice.order > 0, by_bdf, by_rosenbrock))
