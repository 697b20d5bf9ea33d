"""The reverse sweep: cotangents of a loop's outputs become those of its inputs."""

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import Array

from .._core.avals import zeros_of
from .._core.trees import any_nonzero, any_of, pick, read_row, select, zeros_like
from .._core.types import Leaves, Mask, PyTree, Scalar
from .._native.hints import first_rows
from .accumulate import Total
from .activity import Activity
from .batch import Batch
from .derived import regroup
from .forward import for_rows, write_if
from .program import Decision, Inputs, Operands, Program, Recalled, Span, is_matrix
from .pullback import Pool, linearise
from .schedule import visit_backwards
from .tape import Plan, Tape


class _Gradients(NamedTuple):
    """Cotangents of the active leaves of `Inputs`."""

    params: Leaves
    state: Leaves
    row_params: tuple[Leaves, ...]
    row_inputs: tuple[Leaves, ...]
    past: Leaves  # Of its rows, which later steps add to before the one that wrote them is visited.


def _unflagged(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda _: False, tree)


def _add(a: Leaves, b: Leaves) -> Leaves:
    return list(map(operator.add, a, b))


@dataclass(frozen=True)
class Sweep:
    """One member's sweep. `activity.rows` flags only rows with a cotangent; `pool.shared` is an `Inputs`."""

    program: Program
    activity: Activity
    members: Batch
    operands: Operands
    pool: Pool | None
    over_lanes: Mask = ()  # Flags the active parameters of which a worker's lanes share one gradient.

    def __call__(self, plan: Plan, tape: Tape, state: Leaves, rows: list[Leaves]) -> Leaves:
        """Pull back cotangents of the active state and rows, to the active inputs."""
        avals, mask = self.program.avals.inputs, self.activity.inputs
        start = _Gradients(
            zeros_of(pick(avals.params, mask.params)),
            state,
            zeros_of(tuple(map(pick, avals.row_params, mask.row_params))),
            zeros_of(tuple(map(pick, avals.row_inputs, mask.row_inputs))),
            [first_rows(x, tape.count) for x in self.program.past_in(rows) or ()],
        )

        def visit(state: PyTree, decision: Decision, carry: tuple[_Gradients, Scalar, PyTree]) -> PyTree:
            recalled = Recalled(decision.choice, carry[2], tape.past)
            recalled = recalled._replace(reused=self.program.renew(self.operands.inputs.params, state, recalled))
            own = [*rows[:-1], carry[0].past] if self.program.reads_past else rows
            return *self._step(state, decision._replace(choice=recalled), own, *carry[:2]), recalled.reused

        init = start, any_nonzero(state), zeros_of(self.program.reused_avals)
        gradients, *_ = visit_backwards(self.program, plan, self.members, self.operands, tape, visit, init)
        return jax.tree.leaves(gradients._replace(past=[]))

    def _pool_for(self, shared: Callable[[Inputs], PyTree]) -> Pool | None:
        if self.pool is None or not any(jax.tree.leaves(shared(self.pool.shared))):
            return None
        return Pool(self.pool.level, shared(self.pool.shared))

    @property
    def _in_place(self) -> Total:
        return Total.IN_LOCKSTEP if self.members.levels else Total.IN_PLACE

    def _kinds(self, gradients: Leaves, over_lanes: Mask = ()) -> list[Total]:
        def kind(x: Array, is_pooled: bool | None) -> Total:
            is_threaded = x.shape in self.program.table_shapes or is_matrix(x)
            return Total.OVER_LANES if is_pooled else Total.IN_PLACE if is_threaded else Total.WHOLE

        return list(itertools.starmap(kind, itertools.zip_longest(gradients, over_lanes)))

    def _live(self, flag: Scalar) -> Scalar:
        return self.members.any(flag, coupled_only=True)

    def _step(
        self, state: PyTree, decision: Decision, rows: list[Leaves], gradients: _Gradients, in_use: Scalar
    ) -> tuple[_Gradients, Scalar]:
        """Until a cotangent is `in_use`, steps are selected away: they may be the ones that blew up."""
        mask, moved = self.activity.inputs, decision.moved if self.members else True
        streams = [i for i, cotangents in enumerate(rows) if cotangents]
        feed_masks = [feed if i in streams else _unflagged(feed) for i, feed in enumerate(self.activity.feeds)]

        def will_be_live() -> Scalar:
            return self._live(moved & any_of([in_use, *(self._any_row(decision.spans[i], rows[i]) for i in streams)]))

        recalled, in_masks = decision.choice, (mask.params, self.program.past_in(self.activity.rows), mask.state)
        (_, feeds), pull = linearise(
            lambda params, past, state, others: self.program.replay(params, state, Recalled._make((*others, past))),
            (self.operands.inputs.params, recalled.past, state, recalled[:2]),
            ((*in_masks, _unflagged(recalled[:2])), (mask.state, feed_masks)),
            will_be_live,
            self._pool_for(lambda shared: shared.params),
            self._kinds(gradients.params, self.over_lanes) + [self._in_place] * len(gradients.past),
        )
        row_params, row_inputs = list(gradients.row_params), list(gradients.row_inputs)
        nothing = zeros_like(gradients.state)
        cotangents = list(select(moved, gradients.state, nothing))
        for i in streams:
            start = (row_params[i], zeros_like(pick(feeds[i], feed_masks[i])), row_inputs[i], in_use)
            row_params[i], of_feed, row_inputs[i], in_use = self._rows(i, decision.spans[i], feeds[i], rows[i], start)
            cotangents += of_feed

        totals = [*gradients.params, *gradients.past]
        of_params, of_past, of_state = regroup(pull(cotangents, self._live(moved & in_use), totals), in_masks)
        if self.members:
            of_state = _add(of_state, select(moved, nothing, gradients.state))
        return _Gradients(of_params, of_state, tuple(row_params), tuple(row_inputs), of_past), in_use

    def _any_row(self, span: Span, cotangents: Leaves) -> Scalar:
        def check(index: Scalar, wanted: Scalar, found: Scalar) -> Scalar:
            return found | (wanted & any_nonzero(read_row(cotangents, index)))

        return for_rows(self.program, self.members, span, check, False)

    def _rows(self, i: int, span: Span, feed: PyTree, cotangents: Leaves, start: PyTree) -> PyTree:
        inputs, mask = self.operands.inputs, self.activity.inputs
        in_mask = (mask.row_params[i], self.activity.feeds[i], mask.row_inputs[i])
        masks, pool = (in_mask, self.activity.rows[i]), self._pool_for(lambda shared: shared.row_params[i])

        def pull_row(index: Scalar, wanted: Scalar, sums: PyTree) -> PyTree:
            cotangent = read_row(cotangents, index)
            cotangent = select(wanted, cotangent, zeros_like(cotangent))
            live = self._live(any_nonzero(cotangent))
            args = (inputs.row_params[i], feed, read_row(inputs.row_inputs[i], index))
            _, pull = linearise(self.program.streams[i].row, args, masks, lambda: live, pool, self._kinds(sums[0]))
            of_params, of_feed, of_input = regroup(pull(cotangent, live, sums[0]), in_mask)
            written = write_if(wanted, sums[2], index, of_input)
            return of_params, _add(sums[1], of_feed), written, sums[3] | live

        return for_rows(self.program, self.members, span, pull_row, start)
