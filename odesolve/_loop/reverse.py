"""The reverse sweep: cotangents of a loop's outputs become those of its inputs."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._core.avals import zeros_of
from .._core.trees import any_nonzero, any_of, pick, read_row, select, zeros_like
from .._core.types import Leaves, PyTree, Scalar
from .activity import Activity
from .derived import regroup
from .forward import for_rows, write_if
from .members import Members
from .program import Decision, Inputs, Operands, Program, Span
from .pullback import Pool, linearise
from .schedule import visit_backwards
from .tape import Plan, Tape


class _Gradients(NamedTuple):
    """Cotangents of the active leaves of `Inputs`."""

    params: Leaves
    state: Leaves
    row_params: tuple[Leaves, ...]
    row_inputs: tuple[Leaves, ...]


def _add(a: Leaves, b: Leaves) -> Leaves:
    return list(map(operator.add, a, b))


def _rows_in_use(cotangents: Leaves) -> Scalar:
    """One more than the index of the last row whose cotangent is not zero."""
    ends = [jnp.int32(0)]
    for x in cotangents:
        used = jnp.any(x != 0, axis=tuple(range(1, x.ndim)))
        ends.append(jnp.max(jnp.where(used, jnp.arange(1, len(x) + 1, dtype=jnp.int32), 0)))
    return functools.reduce(jnp.maximum, ends)


@dataclass(frozen=True)
class Sweep:
    """One member's sweep. `activity.rows` flags only rows with a cotangent; `pool.shared` is an `Inputs`."""

    program: Program
    activity: Activity
    members: Members
    operands: Operands
    pool: Pool | None

    def __call__(self, plan: Plan, tape: Tape, state: Leaves, rows: list[Leaves]) -> Leaves:
        """Pull back cotangents of the active state and rows, to the active inputs."""
        avals, mask = self.program.avals.inputs, self.activity.inputs
        start = _Gradients(
            zeros_of(pick(avals.params, mask.params)),
            state,
            zeros_of(tuple(map(pick, avals.row_params, mask.row_params))),
            zeros_of(tuple(map(pick, avals.row_inputs, mask.row_inputs))),
        )
        state_in_use, ends = any_nonzero(state), [_rows_in_use(x) for x in rows]

        def visit(state: PyTree, decision: Decision, gradients: _Gradients) -> _Gradients:
            # Steps after the last output in use are selected away: they may be the ones that blew up.
            in_use = any_of([state_in_use, *(span.start < end for span, end in zip(decision.spans, ends, strict=True))])
            live = self.members.any(decision.moved & in_use, coupled_only=True)
            return self._step(state, decision, live, rows, gradients)

        return jax.tree.leaves(visit_backwards(self.program, plan, self.members, self.operands, tape, visit, start))

    def _pool_for(self, shared: Callable[[Inputs], PyTree]) -> Pool | None:
        return self.pool and Pool(self.pool.level, shared(self.pool.shared))

    def _step(
        self, state: PyTree, decision: Decision, live: Scalar, rows: list[Leaves], gradients: _Gradients
    ) -> _Gradients:
        mask = self.activity.inputs
        feed_masks = [
            feed if cotangents else jax.tree.map(lambda _: False, feed)
            for feed, cotangents in zip(self.activity.feeds, rows, strict=True)
        ]
        (_, feeds), pull = linearise(
            self.program.replay,
            (self.operands.inputs.params, state, decision.choice),
            ((*mask[:2], jax.tree.map(lambda _: False, decision.choice)), (mask.state, feed_masks)),
            live,
            self._pool_for(lambda shared: shared.params),
        )
        row_params, row_inputs = list(gradients.row_params), list(gradients.row_inputs)
        feed_cotangents = []
        for i, cotangents in enumerate(rows):
            if cotangents:
                start = (row_params[i], zeros_like(pick(feeds[i], feed_masks[i])), row_inputs[i])
                row_params[i], of_feed, row_inputs[i] = self._rows(i, decision.spans[i], feeds[i], cotangents, start)
                feed_cotangents += of_feed

        nothing = zeros_like(gradients.state)
        of_params, of_state = regroup(pull(select(decision.moved, gradients.state, nothing) + feed_cotangents), mask[:2])
        of_state = _add(of_state, select(decision.moved, nothing, gradients.state))
        return _Gradients(_add(gradients.params, of_params), of_state, tuple(row_params), tuple(row_inputs))

    def _rows(self, i: int, span: Span, feed: PyTree, cotangents: Leaves, start: PyTree) -> PyTree:
        inputs, mask = self.operands.inputs, self.activity.inputs
        in_mask = (mask.row_params[i], self.activity.feeds[i], mask.row_inputs[i])
        pool = self._pool_for(lambda shared: shared.row_params[i])

        def pull_row(index: Scalar, wanted: Scalar, sums: PyTree) -> PyTree:
            cotangent = read_row(cotangents, index)
            cotangent = select(wanted, cotangent, zeros_like(cotangent))
            live = self.members.any(any_nonzero(cotangent), coupled_only=True)
            args = (inputs.row_params[i], feed, read_row(inputs.row_inputs[i], index))
            _, pull = linearise(self.program.streams[i].row, args, (in_mask, self.activity.rows[i]), live, pool)
            of_params, of_feed, of_input = regroup(pull(cotangent), in_mask)
            return _add(sums[0], of_params), _add(sums[1], of_feed), write_if(wanted, sums[2], index, of_input)

        return for_rows(self.program, self.members, span, pull_row, start)
