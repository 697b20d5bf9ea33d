"""Any solver on the public protocol, as a `Method`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._core.errors import InputError
from .._core.kinds import is_numeric
from .._core.results import code_of
from .._core.trees import cast, stop_gradient, widest_dtype
from .._core.types import Leaves, Packed, PyTree, Scalar
from .._terms.conform import conform
from .._terms.dynamics import Dynamics
from .._terms.equation import Equation
from .._tracing.jit import Skeleton, split_arrays
from .method import EVALUATIONS, Dense, Interval, Method, Trial, Work


class PublicDense(Dense):
    """Through an `interpolation_cls`. Unless `info` is overridden, the stages are its keyword arguments."""

    def __init__(self, equation: Equation, interpolation_cls: Callable[..., Any]) -> None:
        self.equation, self.interpolation_cls = equation, interpolation_cls

    def end(self, step: Interval, y0: Packed, stages: PyTree) -> Packed:
        """The state at the end of the step, if `info` reads it."""
        return y0

    def evaluate(self, step: Interval, interpolant: PyTree, t: Scalar) -> Packed:
        (y0, stages), layout = interpolant, self.equation.layout
        info = self.info(step, y0, self.end(step, y0, stages), stages)
        value = self.interpolation_cls(t0=step.t0, t1=step.t1, **info).evaluate(t)
        return layout.pack(conform(value, layout.unpack(y0), "`interpolation_cls`"))

    def info(self, step: Interval, y0: Packed, y1: Packed, stages: PyTree) -> dict[str, PyTree]:
        return stages


class _Memory(NamedTuple):
    arrays: Leaves
    skeleton: Skeleton
    first_length: Scalar | None  # For `init` at a restart, if the state has any arrays.


class SolverAdapter(Method):
    """Steps through `init` and `step`. The solver's whole state is memory."""

    def __init__(self, solver: Any, equation: Equation) -> None:
        self.solver, self.equation = solver, equation
        self.dynamics, self.dense = Dynamics(equation, solver.func), PublicDense(equation, solver.interpolation_cls)

    def _state_at(self, t0: Scalar, t1: Scalar, y: Packed) -> PyTree:
        return self.solver.init(self.equation.terms, t0, t1, self.equation.layout.unpack(y), self.equation.args)

    def init(self, first: Interval, y0: Packed, solver_state: PyTree) -> tuple[PyTree, PyTree, Work]:
        evaluations = 0
        if solver_state is None:
            solver_state, evaluations = self.equation.tally.during(lambda: self._state_at(first.t0, first.t1, y0))
        arrays, skeleton = split_arrays(solver_state, is_numeric)
        memory = _Memory([jnp.asarray(x) for x in arrays], skeleton, None)
        if arrays:  # `init` may hold a Python number where `step` will put an array of any dtype.
            later = jax.eval_shape(lambda: self._step(first, y0, memory)[3])
            arrays = [cast(x, widest_dtype([x, new.dtype])) for x, new in zip(memory.arrays, later, strict=True)]
            memory = _Memory(arrays, skeleton, stop_gradient(first.t1 - first.t0))
        return memory, None, {EVALUATIONS: evaluations}

    def _step(self, step: Interval, y0: Packed, memory: _Memory) -> tuple[Any, ...]:
        equation = self.equation
        y, state = equation.layout.unpack(y0), memory.skeleton.fill(memory.arrays)
        jumped = np.False_ if step.after_jump is False else jnp.asarray(step.after_jump)
        y1, error, info, state, result = self.solver.step(
            equation.terms, step.t0, step.t1, y, equation.args, state, jumped
        )
        source = f"`{type(self.solver).__name__}.step`"
        arrays, skeleton = split_arrays(state, is_numeric)
        if skeleton.structure != memory.skeleton.structure:
            raise InputError(
                f"{source} must return a state with the structure of the one that it was given, "
                f"{memory.skeleton.structure}, but it returned {skeleton.structure}."
            )
        y1, error = (x if x is None else equation.layout.pack(conform(x, y, source)) for x in (y1, error))
        return y1 or [], error, jax.tree.map(jnp.asarray, info), arrays, code_of(result)

    def attempt(self, step: Interval, y0: Packed, memory: _Memory, cache: PyTree) -> Trial:
        (y1, error, info, arrays, code), evaluations = self.equation.tally.during(lambda: self._step(step, y0, memory))
        return Trial(y1, _holding(memory, arrays), info, error, {EVALUATIONS: evaluations}, code=code)

    def replay(self, step: Interval, y0: Packed, memory: _Memory, choice: PyTree) -> Trial:
        return self.attempt(step, y0, memory, None)

    def restart(self, t: Scalar, y: Packed, memory: _Memory) -> _Memory:
        if memory.first_length is None:
            return memory
        return _holding(memory, split_arrays(self._state_at(t, t + memory.first_length, y), is_numeric)[0])

    def solver_state(self, t: Scalar, y: Packed, memory: _Memory) -> PyTree:
        return memory.skeleton.fill(memory.arrays)


def _holding(memory: _Memory, arrays: Leaves) -> _Memory:
    return memory._replace(arrays=[cast(x, old.dtype) for x, old in zip(arrays, memory.arrays, strict=True)])
