"""A solver bound to an equation, as the driver steps it."""

import abc
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._core.norms import least_entry, rms_norm
from .._core.times import beside
from .._core.trees import cast, either, select, with_tangent_of
from .._core.types import Packed, PyTree, Scalar
from .._terms.dynamics import Dynamics
from .tableau import ButcherTableau

ErrorNorm = Callable[[Packed, Packed, Packed], Scalar]
"""`(error, y0, y1)` to the size of the error, where 1 is the tolerance."""

Work = dict[str, Scalar]
"""Counts, by their names in `stats`."""

EVALUATIONS = "num_vf_evals"


class Accuracy(NamedTuple):
    """What a solve asks of its steps."""

    norm: ErrorNorm = lambda error, *_: rms_norm(error)
    # `rtol` and `atol`, each a number or a packed state. `None` if no step can be rejected.
    tolerances: Callable[[], tuple[PyTree, PyTree]] | None = None
    interpolates: bool = False  # Whether dense output is used.
    t1: Scalar = math.inf
    max_steps: int | None = None
    allows_relay: bool = False  # Whether a multistep method may take the first steps of a one-step method.

    def tightest(self) -> list[Scalar]:
        """The least `rtol` and the least `atol` of any component, in the dtype of the time."""
        assert self.tolerances is not None
        return [least_entry(x, jnp.result_type(self.t1)) for x in self.tolerances()]


class Point(NamedTuple):
    """Where a solve is. This is what is differentiated, and all that a checkpoint holds."""

    t: Scalar
    y: Packed
    memory: PyTree
    integrals: Packed | None = None


class Interval(NamedTuple):
    """Where a step lies, in solver time. A flag that can never be set in a solve is a Python `False`."""

    t0: Scalar
    t1: Scalar
    after_jump: Scalar = False
    horizon: Scalar | None = None  # The last time before the next jump.
    beyond_jump: Scalar | None = None  # The float beyond a jump at which it ends, and otherwise `t1`.
    is_empty: Scalar = False  # A step of no length gives a derivative to the time of an impulse, or to `t1 == t0`.
    lag: Scalar | None = None  # How much shorter it is than `t1 - t0`. That is zero, unless it is below one float.
    stretch: Scalar | None = None  # In a replay, an expression with the derivative of `t1 - t0`.

    @classmethod
    def over(cls, t0: Scalar, t1: Scalar, lag: Scalar | None) -> "Interval":
        return cls(t0, t1, lag=lag)

    @property
    def extent(self) -> tuple[Scalar, Scalar, Scalar | None]:
        """All that dense output needs, as the arguments of `over`."""
        return self.t0, self.t1, self.lag

    @property
    def length(self) -> Scalar:
        span = self.t1 - self.t0
        span = span if self.stretch is None else with_tangent_of(self.stretch, span)
        return span if self.lag is None else span - self.lag

    @property
    def t_next(self) -> Scalar:
        """Where the next step starts."""
        return self.t1 if self.beyond_jump is None else self.beyond_jump

    def part(self, t0: Scalar, t1: Scalar) -> "Interval":
        return self._replace(t0=t0, t1=t1, stretch=None)

    def ending_by(self, t: Scalar) -> "Interval":
        """As far as `t`. It is empty if that is not ahead."""
        end = jnp.minimum(self.t1, jnp.maximum(t, self.t0))
        beyond_jump = None if self.beyond_jump is None else jnp.where(end < self.t1, end, self.beyond_jump)
        return self._replace(t1=end, beyond_jump=beyond_jump, is_empty=either(self.is_empty, t <= self.t0))

    def reaches_jump(self, t: Scalar) -> Scalar:
        return (t < math.inf) & (self.t1 >= beside(t, -1))

    def skipping(self, is_reached: Scalar, first: Scalar, last: Scalar) -> "Interval":
        """If a jump `is_reached`, up to the float before its `first`. The next step starts beyond its `last`."""
        beyond_jump = jnp.where(is_reached, beside(last, 1), self.t_next)
        return self._replace(t1=jnp.where(is_reached, beside(first, -1), self.t1), beyond_jump=beyond_jump)


class Hint(NamedTuple):
    """What a method knows about its next step. `None` leaves a matter to the controller."""

    order: Scalar | None = None  # Of this step's error estimate.
    most: Scalar | None = None  # The largest ratio of the next step to this one.
    trend: Scalar | None = None  # The ratio of this step to the last accepted one, if a fall is to be followed.
    shrinks: Scalar = False  # Whether an accepted step may be followed by a shorter one.
    insists: Scalar = False  # Whether `most` is the very ratio to take.
    aim: Scalar | None = None  # The error that it would then aim for, which others' errors are to be held to as well.


class Trial(NamedTuple):
    """What a step computed. A replayed one has only the first four fields."""

    y1: Packed
    memory: PyTree
    stages: PyTree  # What its dense output is made from.
    error: Packed | None
    work: Work = {}  # noqa: RUF012
    cache: PyTree = None  # For the next attempt, if this one is accepted.
    retry: PyTree = None  # The same if it is rejected, with `None` for each part that does not depend on that.
    choice: PyTree = None  # For `replay`: what was decided, or found by iteration.
    hint: Hint = Hint()
    code: Scalar | None = None  # A `RESULTS` code, if the step can fail. It ends the solve unless the step is rejected.
    near_stability_limit: Callable[[], Scalar] | None = None  # Computed only when asked for.
    is_explicit: Scalar = False  # Whether a method that `is_stiff` took this step by an explicit formula.
    is_spare: Scalar = False  # Whether it is one of the method's `spare_steps`.

    def next_cache(self, accepted: Scalar) -> PyTree:
        def part(retry: PyTree, cache: PyTree) -> PyTree:
            return cache if retry is None else select(accepted, cache, retry)

        return jax.tree.map(part, self.retry, self.cache, is_leaf=lambda x: x is None)


class Dense(abc.ABC):
    """A method's solution within a step."""

    evaluations = 0  # Of the field, in `completed`.

    def completed(self, step: Interval, y0: Packed, stages: PyTree) -> PyTree:
        """`stages`, with any that only the dense output needs."""
        return stages

    def interpolant(self, step: Interval, y0: Packed, stages: PyTree) -> PyTree:
        """What `evaluate` needs, made once in a step from the completed stages."""
        return y0, stages

    @abc.abstractmethod
    def evaluate(self, step: Interval, interpolant: PyTree, t: Scalar) -> Packed: ...

    @abc.abstractmethod
    def info(self, step: Interval, y0: Packed, y1: Packed, stages: PyTree) -> dict[str, PyTree]:
        """The keyword arguments of the solver's `interpolation_cls`."""


class Method(abc.ABC):
    """It keeps two kinds of state.

    `memory` is part of the solution, as a multistep history is: it is differentiated, checkpointed, and rolled back on
    rejection. `cache` only saves work, as a first stage or a Jacobian does: it can outlive a rejection, and `replay`
    does without it.
    """

    dynamics: Dynamics
    dense: Dense
    is_stiff = False
    spare_steps = 0  # How many of its steps do not count against `max_steps`.
    takes_lag = False  # Whether it steps by `Interval.length`, if its equation has a field.
    explicit: ButcherTableau | None = None  # That of its explicit steps, if it gives them up when they are unstable.

    @abc.abstractmethod
    def init(self, first: Interval, y0: Packed, solver_state: PyTree) -> tuple[PyTree, PyTree, Work]:
        """The memory, the cache, and every count that the method keeps. `solver_state` is the user's, or `None`."""

    def restart(self, t: Scalar, y: Packed, memory: PyTree) -> PyTree:
        """The memory with which to go on from a state that the last step did not lead to."""
        return memory

    @abc.abstractmethod
    def attempt(self, step: Interval, y0: Packed, memory: PyTree, cache: PyTree) -> Trial: ...

    @abc.abstractmethod
    def replay(self, step: Interval, y0: Packed, memory: PyTree, choice: PyTree) -> Trial:
        """An attempt again, in the form that is differentiated. Its error is yet to be `filtered`."""

    def reusable(self, cache: PyTree, is_rough: bool) -> PyTree:
        """What the derivative of an attempt can use of the `cache` that it left. Zeros like it are valid too.

        A derivative `is_rough` if only the size of its error is wanted.
        """
        return None

    def renewed(self, step: Interval, y0: Packed, memory: PyTree, choice: PyTree, reused: PyTree) -> PyTree:
        """What a replay reuses, from that of a neighbouring step."""
        return reused

    def replay_reusing(self, step: Interval, y0: Packed, memory: PyTree, choice: PyTree, reused: PyTree) -> Trial:
        return self.replay(step, y0, memory, choice)

    def explicit_stages(self, stages: PyTree) -> PyTree:
        """The part of a step's `stages` that belongs to the `explicit` tableau."""
        return None

    def told(self, cache: PyTree, is_stiff: Scalar) -> PyTree:
        """`cache`, with a note of whether the derivative's stability limited the last explicit attempt."""
        return cache

    def filtered(self, error: Packed, attempt: Trial) -> Packed:
        """A replayed error, with stiff components damped as they were in the `attempt`."""
        return error

    def solver_state(self, t: Scalar, y: Packed, memory: PyTree) -> PyTree:
        """The public state from which to resume."""
        return None


def total(*works: Work) -> Work:
    names = dict.fromkeys(name for work in works for name in work)
    return {name: sum(cast(work[name], int) for work in works if name in work) for name in names}
