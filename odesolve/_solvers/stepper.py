"""The inner solver protocol, attempt / commit / interpolate, and its adapter for the public one."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._core.direction import directed
from .._core.errors import InputError
from .._core.jit import split_arrays
from .._core.norms import rms_norm
from .._core.results import SUCCESS, code_of
from .._core.trees import cast, is_numeric, select, stop_gradient, widest_dtype
from .._core.types import Packed, PyTree, Scalar
from .._terms.conform import conform
from .._terms.equation import Equation

ErrorNorm = Callable[[Packed, Packed, Packed], Scalar]
"""`(error, y0, y1)` to the size of the error, where 1 is the tolerance."""


class Accuracy(NamedTuple):
    """What a solve asks of its steps."""

    norm: ErrorNorm = lambda error, *_: rms_norm(error)
    # `rtol` and `atol`, each a number or a packed state. `None` if no step can be rejected.
    tolerances: Callable[[], tuple[PyTree, PyTree]] | None = None
    interpolates: bool = False  # Whether dense output is used.


class Advice(NamedTuple):
    """How a method would size its next step. `PIDController` takes it in place of an error order."""

    order: Scalar
    # (the controller's factor, whether the step is kept, the last step's factor over this one's) to a better factor.
    revise: Callable[[Scalar, Scalar, Scalar], Scalar]


class Interval(NamedTuple):
    """One step's ends, in solver time."""

    t0: Scalar
    t1: Scalar
    after_jump: Scalar  # A Python `False` if the solve has no jumps.
    horizon: Scalar | None = None  # The last time before the next jump.


class Taken(NamedTuple):
    """The differentiable outcome of a step."""

    y1: Packed
    memory: PyTree
    stages: PyTree  # What its dense output is made from.


class Trial(NamedTuple):
    taken: Taken
    error: Packed | None
    cache: PyTree  # For `commit`.
    evaluations: Scalar
    code: Scalar | None = None  # A `RESULTS` code, if the step can fail. It ends the solve unless the step is rejected.
    choice: PyTree = None  # For `replay`: what was decided or found by iteration.
    counts: tuple[Scalar, ...] = ()  # One for each of the stepper's `counters`.


class Stepper(abc.ABC):
    """A solver bound to an equation.

    It keeps two kinds of state. `memory` is part of the solution, as a multistep history is: it is
    differentiated, checkpointed, and rolled back on rejection. `cache` only saves work, as a first stage or a
    Jacobian does: it can outlive a rejection, and `replay` does without it.
    """

    equation: Equation
    dense_evaluations = 0  # Of the field, in `densify`.
    counters: tuple[str, ...] = ()  # Its own entries in `stats`.
    is_stiff = False
    needs_restart = False  # Whether its memory is wrong after the state has jumped, even if it is told of the jump.
    is_constrained = False  # Whether `consistent` can change a state.

    def consistent(self, t: Scalar, y: Packed) -> tuple[Packed, Scalar]:
        """The state from which a DAE can start at `t`, differentiably, and a `RESULTS` code."""
        return y, SUCCESS

    def inspect(self, t: Scalar, y: Packed) -> Scalar | None:
        """A `RESULTS` code for what the user said about the equation, if there is anything to check."""
        return None

    @abc.abstractmethod
    def start(self, first: Interval, y0: Packed, solver_state: PyTree) -> tuple[PyTree, PyTree, int]:
        """The memory, the cache and the evaluations that they took. `solver_state` is the user's, or `None`."""

    @abc.abstractmethod
    def attempt(self, step: Interval, y0: Packed, memory: PyTree, cache: PyTree) -> Trial: ...

    def commit(self, trial: Trial, accepted: Scalar, cache: PyTree) -> PyTree:
        """The cache for the next attempt."""
        return select(accepted, trial.cache, cache)

    def advice(self, trial: Trial, cache: PyTree) -> Advice | None:
        return None

    @abc.abstractmethod
    def replay(self, step: Interval, y0: Packed, memory: PyTree, choice: PyTree) -> Taken:
        """An accepted step again, in the form that is differentiated."""

    @abc.abstractmethod
    def estimate(self, step: Interval, y0: Packed, memory: PyTree, choice: PyTree) -> tuple[Taken, Packed]:
        """`replay` with an error estimate, which is yet to be `filtered`."""

    def filtered(self, error: Packed, cache: PyTree) -> Packed:
        """An `estimate`, given the cache that its step left."""
        return error

    def restart(self, t: Scalar, y: Packed, memory: PyTree) -> PyTree:
        """The memory with which to go on from a state that the last step did not lead to."""
        return memory

    def densify(self, step: Interval, y0: Packed, stages: PyTree) -> PyTree:
        """`stages`, with any that only the dense output needs."""
        return stages

    def interpolant(self, step: Interval, y0: Packed, stages: PyTree) -> PyTree:
        """What `interpolate` needs, made once in a step from the densified stages."""
        return y0, stages

    @abc.abstractmethod
    def interpolate(self, step: Interval, interpolant: PyTree, t: Scalar) -> Packed: ...

    @abc.abstractmethod
    def dense_info(self, step: Interval, y0: Packed, y1: Packed, stages: PyTree) -> dict[str, PyTree]:
        """The keyword arguments of the solver's `interpolation_cls`."""

    @abc.abstractmethod
    def solver_state(self, t: Scalar, y: Packed, memory: PyTree) -> PyTree:
        """The public state from which to resume."""

    def near_stability_limit(self, trial: Trial) -> Callable[[], Scalar] | None:
        """A test of whether stability bounded the trial's length, or `None` if the method has none."""
        return None

    def with_fixed_mass(self) -> "Stepper":
        """The stepper with no derivative in its mass matrix."""
        return self

    def rate(self, t: Scalar, y: Packed) -> Packed:
        """dy/dt of an ODE in solver time, for step control. It has no derivative."""
        return [directed(self.equation.direction, x) for x in self.equation.frozen_field(t, y)]


class ProtocolStepper(Stepper):
    """Steps through any solver's `init` and `step`. Its whole state is memory."""

    needs_restart = True

    def __init__(self, solver: Any, equation: Equation) -> None:
        self.solver, self.equation = solver, equation

    def start(self, first: Interval, y0: Packed, solver_state: PyTree) -> tuple[PyTree, PyTree, int]:
        equation, evaluations, self._first_length = self.equation, 0, stop_gradient(first.t1 - first.t0)
        if solver_state is None:
            solver_state, evaluations = equation.tally.during(
                lambda: self.solver.init(equation.terms, first.t0, first.t1, equation.layout.unpack(y0), equation.args)
            )
        memory, self._skeleton = split_arrays(solver_state, is_numeric)
        memory = [jnp.asarray(x) for x in memory]
        if memory:  # `init` may hold a Python number where `step` will put an array of any dtype.
            later = jax.eval_shape(lambda: self._step(first, y0, memory)[3])
            memory = [cast(x, widest_dtype([x, new.dtype])) for x, new in zip(memory, later, strict=True)]
        return memory, None, evaluations

    def _step(self, step: Interval, y0: Packed, memory: PyTree) -> tuple[Any, ...]:
        equation = self.equation
        y, state = equation.layout.unpack(y0), self._skeleton.fill(memory)
        jumped = np.False_ if step.after_jump is False else jnp.asarray(step.after_jump)
        y1, error, info, state, result = self.solver.step(
            equation.terms, step.t0, step.t1, y, equation.args, state, jumped
        )
        source = f"`{type(self.solver).__name__}.step`"
        memory, skeleton = split_arrays(state, is_numeric)
        if skeleton.structure != self._skeleton.structure:
            raise InputError(
                f"{source} must return a state with the structure of the one that it was given, "
                f"{self._skeleton.structure}, but it returned {skeleton.structure}."
            )
        y1, error = (x if x is None else equation.layout.pack(conform(x, y, source)) for x in (y1, error))
        return y1 or [], error, jax.tree.map(jnp.asarray, info), memory, code_of(result)

    def attempt(self, step: Interval, y0: Packed, memory: PyTree, cache: PyTree) -> Trial:
        (y1, error, info, new, code), evaluations = self.equation.tally.during(lambda: self._step(step, y0, memory))
        new = [cast(x, old.dtype) for x, old in zip(new, memory, strict=True)]
        return Trial(Taken(y1, new, info), error, None, evaluations, code)

    def replay(self, step: Interval, y0: Packed, memory: PyTree, choice: PyTree) -> Taken:
        return self.attempt(step, y0, memory, None).taken

    def estimate(self, step: Interval, y0: Packed, memory: PyTree, choice: PyTree) -> tuple[Taken, Packed]:
        trial = self.attempt(step, y0, memory, None)
        return trial.taken, trial.error or []

    def restart(self, t: Scalar, y: Packed, memory: PyTree) -> PyTree:
        equation = self.equation
        state = self.solver.init(equation.terms, t, t + self._first_length, equation.layout.unpack(y), equation.args)
        return [cast(x, old.dtype) for x, old in zip(split_arrays(state, is_numeric)[0], memory, strict=True)]

    def interpolate(self, step: Interval, interpolant: PyTree, t: Scalar) -> Packed:
        y0, info = interpolant
        return evaluate_dense(self.solver.interpolation_cls, self.equation, step, y0, info, t)

    def dense_info(self, step: Interval, y0: Packed, y1: Packed, stages: PyTree) -> dict[str, PyTree]:
        return stages

    def solver_state(self, t: Scalar, y: Packed, memory: PyTree) -> PyTree:
        return self._skeleton.fill(memory)

    def rate(self, t: Scalar, y: Packed) -> Packed:
        if self.equation.has_field:
            return super().rate(t, y)
        terms, args, t, y = stop_gradient((self.equation.terms, self.equation.args, t, y))
        state = self.equation.layout.unpack(y)
        field = conform(self.solver.func(terms, t, state, args), state, f"`{type(self.solver).__name__}.func`")
        return stop_gradient([directed(self.equation.direction, x) for x in self.equation.layout.pack(field)])


def evaluate_dense(
    interpolation_cls: Any, equation: Equation, step: Interval, y0: Packed, info: dict[str, PyTree], t: Scalar
) -> Packed:
    value = interpolation_cls(t0=step.t0, t1=step.t1, **info).evaluate(t)
    return equation.layout.pack(conform(value, equation.layout.unpack(y0), "`interpolation_cls`"))
