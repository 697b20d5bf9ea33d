"""Methods that carry a second state from step to step, and so need only one evaluation in each."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from .._core.kinds import is_numeric
from .._core.trees import cast, select
from .._core.types import PyTree, Scalar
from .._terms.base import AbstractTerm
from .._tracing.flow import branch
from .base import AbstractAdaptiveSolver, AbstractStratonovichSolver
from .simple import AbstractSimpleSolver, Stepped, combined, moved, stepped


def _like(new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda x, like: cast(x, jnp.result_type(like)) if is_numeric(x) else x, new, old)


class ReversibleHeun(AbstractSimpleSolver, AbstractAdaptiveSolver, AbstractStratonovichSolver):
    """Order 2 on an ODE, and strong order 0.5 on a Stratonovich SDE (1 for additive noise), with one evaluation a step.

    Choose it for neural SDEs, whose cost is all in the field. It is only weakly stable, so keep it from strong damping
    and long intervals. From Kidger, Foster, Li and Lyons, NeurIPS 2021.
    """

    term_structure: ClassVar[PyTree] = AbstractTerm

    def order(self, terms: PyTree) -> int:
        return 2

    def strong_order(self, terms: PyTree) -> float:
        return 0.5

    def init(self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree) -> PyTree:
        """The companion state and the field there."""
        return y0, terms.vf(t0, y0, args)

    def step(
        self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree, solver_state: PyTree, made_jump: Scalar
    ) -> Stepped:
        companion, kept = solver_state
        field = branch(made_jump, lambda: _like(terms.vf(t0, y0, args), kept), lambda: _like(kept, kept))
        control = terms.contr(t0, t1)
        first = terms.prod(field, control)
        companion = moved(y0, (1, y0), (-1, companion), (1, first))
        field = terms.vf(t1, companion, args)
        last = terms.prod(field, control)
        error = combined(y0, (0.5, last), (-0.5, first))
        return stepped(y0, moved(y0, (0.5, first), (0.5, last)), error, (companion, field))


class LeapfrogMidpoint(AbstractSimpleSolver):
    """The two-step midpoint rule: order 2 with constant steps, one evaluation a step, and no error estimate.

    Choose it for undamped oscillations and waves. Any damping makes it unstable in the long run.
    """

    term_structure: ClassVar[PyTree] = AbstractTerm

    def order(self, terms: PyTree) -> int:
        return 2

    def init(self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree) -> PyTree:
        """The last time and state. With the present ones, the first step is Euler's."""
        return t0, y0

    def step(
        self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree, solver_state: PyTree, made_jump: Scalar
    ) -> Stepped:
        present = _like((t0, y0), (t0, y0))
        t, y = select(made_jump, present, _like(solver_state, present))
        return stepped(y0, moved(y, (1, terms.vf_prod(t0, y0, args, terms.contr(t, t1)))), None, (t0, y0))
