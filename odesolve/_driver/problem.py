"""What a solve is given, and what it gives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._control.base import AbstractStepSizeController
from .._control.norm import Norm
from .._core.avals import vary, varying_axes
from .._core.derivatives import with_no_derivative
from .._core.results import RESULTS, code_of, is_okay, result_of
from .._core.types import PyTree, Scalar
from .._events.event import Event, Impulses, accepted_keywords, entries
from .._paths.dense import DenseInterpolation
from .._solvers.base import AbstractSolver
from .._terms.delay import with_past
from .._tracing.closure import closure_convert
from .counts import Counts
from .saveat import SaveAt, is_sub


class Resume(NamedTuple):
    """The states of an earlier solve. Each may be `None`."""

    solver_state: PyTree
    controller_state: PyTree
    made_jump: Scalar | None


class Sensitivity(Norm):
    """The norm of the derivative's error, which an adjoint supplies."""

    name = "sensitivity"

    def blame(self, state: Any, code: Scalar, attempts: Scalar) -> tuple[Scalar, Scalar]:
        """Whether the derivative used up the steps of a solve that ended with `code`, and whether it is singular."""
        raise NotImplementedError

    def revision(self, replay: Callable[..., PyTree]) -> Any:
        """The loop's `Revision`. `replay` is `replay_attempt` without its driver."""
        raise NotImplementedError


class Problem(NamedTuple):
    """The arguments of `diffeqsolve`, checked, with the times in one dtype."""

    terms: PyTree
    solver: AbstractSolver
    t0: Array
    t1: Array
    dt0: Array | None
    y0: PyTree
    args: PyTree
    saveat: SaveAt
    controller: AbstractStepSizeController
    max_steps: int | None
    resume: Resume
    direction: int | None  # 1 or -1 if it is known that t0 < t1 or t0 > t1.
    refusal: Scalar | None  # The `RESULTS` code of the checks that had to wait for run time, if any did.
    event: Event | None = None
    impulses: Impulses | None = None
    progress_meter: Any = None  # `None` stands for `NoProgressMeter()`.
    sensitivity: Callable[..., Sensitivity | None] = lambda *_: None  # It takes what `controlled` does.
    locates_switches: bool = True
    nonnegative: PyTree = None  # A mask like the state.
    is_checked: bool = False  # Whether a failure is sure to raise, so that nobody sees its rows.
    is_retraced: Scalar | None = None  # For an adjoint that solves backwards, whether it is going to.
    followed: tuple[Array, ...] = ()  # In such a backward solve, the arrays whose gradient is part of the state.

    @property
    def keywords(self) -> dict[str, Any]:
        """What an event's condition may ask for."""
        names = "terms", "solver", "t0", "t1", "dt0", "saveat", "max_steps"
        return {name: getattr(self, name) for name in names} | {"stepsize_controller": self.controller}


class Outcome(NamedTuple):
    ts: PyTree
    ys: PyTree
    interpolation: DenseInterpolation | None
    counts: Counts
    code: Scalar
    resume: Resume
    t_reached: Array
    looks_stiff: Scalar
    events: tuple[PyTree, ...]  # The mask, then the times, states and elements; each `None` without an `event`.
    stats: dict[str, PyTree]  # Those that only some solves have.
    integrals: PyTree = None
    faulty_equations: Array | None = None  # Flags on those of a DAE that could not be satisfied.


Integrate = Callable[[Problem, int | None], Outcome]


def with_void_rows(outcome: Outcome, are_all_void: Scalar, inputs: PyTree) -> Outcome:
    """A row that a failed solve did not reach has a derivative of NaN, so that it cannot pass for a zero."""
    has_failed, are_all_void = ~is_okay(result_of(outcome.code)), jnp.asarray(are_all_void)

    def void(ts: Array, rows: PyTree) -> PyTree:
        """If only the derivative failed, the last state must not pass for that at `t1` either."""
        is_last = (outcome.code == code_of(RESULTS.sensitivity_unresolved)) & (ts == outcome.t_reached)
        return with_no_derivative(rows, are_all_void | is_last | (has_failed & (ts == jnp.inf)), inputs)

    ys, integrals = (x if x is None else jax.tree.map(void, outcome.ts, x) for x in (outcome.ys, outcome.integrals))
    times = outcome.ts, outcome.t_reached, outcome.events
    ts, t_reached, events = with_no_derivative(times, are_all_void, inputs) if outcome.events[0] is not None else times
    return outcome._replace(ts=ts, ys=ys, integrals=integrals, t_reached=t_reached, events=events)


def varying_alike(problem: Problem) -> Problem:
    """Make every array vary over each mesh axis that any does, those in the user's closures included."""

    def user_functions(t: Array, y: PyTree) -> PyTree:
        saved = [sub.fn(t, y, problem.args) for sub in jax.tree.leaves(problem.saveat.subs, is_leaf=is_sub)]
        effects = [] if problem.event is None else [x for x in entries(problem.event.effect) if x is not None]
        changed = [effect(t, y, problem.args) for effect in effects]
        if problem.impulses is not None:
            changed.append(problem.impulses.effect(jnp.int32(0), t, y, problem.args))
        if problem.event is not None:
            changed += [
                fn(t, y, problem.args, **accepted_keywords(fn, problem.keywords))
                for fn in entries(problem.event.cond_fn)
            ]
        if problem.saveat.integrand is not None:
            saved.append(problem.saveat.integrand(t, y, problem.args))
        return problem.solver.func(with_past(problem.terms), t, y, problem.args), saved, changed

    _, constants = closure_convert(user_functions, problem.t0, problem.y0)
    return vary(problem, varying_axes((problem, constants)))
