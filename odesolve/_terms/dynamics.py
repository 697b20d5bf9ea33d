"""What the driver asks of an equation between steps: its rate, and the states that it allows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.direction import directed
from .._core.results import RESULTS, SUCCESS, code_of
from .._core.trees import stop_gradient
from .._core.types import Packed, PyTree, Scalar
from .._linalg.mass import SparseMass
from .._system.constraints import Constraints
from .._system.lift import placed
from .._system.stages import Stages
from .._system.system import System
from .conform import conform
from .equation import Equation
from .flat import Flat
from .inspection import inspect_system
from .lifting import structure_of


class Dynamics:
    """Every state is allowed. `func` is a solver's, and serves terms that have no field of their own."""

    is_constrained = False
    counted: np.ndarray | None = None  # Flags on the unknowns of a lifted DAE whose error is controlled.

    def __init__(self, equation: Equation, func: Callable[..., PyTree] | None = None) -> None:
        self.equation, self._func = equation, func

    @property
    def has_rate(self) -> Scalar:
        """Whether `rate` is the true dy/dt, for all components or for each."""
        return True

    def slope(self, f: Packed) -> Packed:
        """dy/dt, given the field."""
        return f

    def rate(self, t: Scalar, y: Packed) -> Packed:
        """dy/dt in solver time, for step control. It has no derivative."""
        equation = self.equation
        if equation.has_field or self._func is None:
            field = equation.frozen_field(t, y)
        else:
            terms, t, state, args = stop_gradient((equation.terms, t, equation.layout.unpack(y), equation.args))
            value = conform(self._func(terms, t, state, args), state, "The solver's `func`")
            field = stop_gradient(equation.layout.pack(value))
        return self.slope([directed(equation.direction, x) for x in field])

    def consistent(self, t: Scalar, y: Packed) -> tuple[Packed, Scalar]:
        """The state from which a DAE can start at `t`, differentiably, and a `RESULTS` code."""
        return y, SUCCESS

    def faulty_equations(self, t: Scalar, y: Packed) -> Array | None:
        """Flags on the equations that keep a DAE from starting at `t`."""
        return None

    def inspect(self, t: Scalar, y: Packed) -> Scalar:
        """A `RESULTS` code for what the user said about the equation."""
        return SUCCESS


class StiffDynamics(Dynamics):
    """Those of a `System`, which may have a mass matrix, a sparsity pattern and a user's derivatives."""

    def __init__(self, equation: Equation, flat: Flat, system: System, needs_exact_derivatives: bool) -> None:
        super().__init__(equation)
        self.flat, self.system, self._needs_exact_derivatives = flat, system, needs_exact_derivatives
        self.is_constrained = system.mass is not None and flat.size > 0
        self.constraints = Constraints.of(system) if self.is_constrained else None
        self._starts: Constraints | Stages | None = self.constraints
        self._satisfy = jax.jit(lambda starts, t, y: starts.satisfy(t, y))  # Each kind of step has a call of it.
        self._structure = structure_of(equation.terms)
        if self._structure is not None and flat.size > self._structure.size:
            self.counted = self._structure.is_counted
            self._starts = Stages.of(system, self._structure, equation.t0, flat.ravel(equation.y0))

    @property
    def counts_algebraic(self) -> bool:
        """Whether the error of any algebraic unknown is controlled."""
        structure = self._structure
        return self.is_constrained if structure is None else not structure.is_differential[: structure.size].all()

    @property
    def has_rate(self) -> Scalar:
        if self.constraints is None or isinstance(self.system.mass, SparseMass) or self.counted is not None:
            return self.constraints is None
        free = self.constraints.free
        return abs(free if free.ndim == 1 else jnp.diagonal(free)) < self.flat.eps**0.5

    def slope(self, f: Packed) -> Packed:
        """That of a DAE's differential components, with no derivative in the mass matrix."""
        if self.constraints is None:
            return f
        return self.flat.unravel(stop_gradient(self.constraints).rough_slope(self.flat.ravel(f)))

    def consistent(self, t: Scalar, y: Packed) -> tuple[Packed, Scalar]:
        if self._starts is None:
            return y, SUCCESS
        corrected, found = self._satisfy(self._starts, t, self.flat.ravel(y))
        return self.flat.unravel(corrected), jnp.where(found, SUCCESS, code_of(RESULTS.inconsistent_constraints))

    def faulty_equations(self, t: Scalar, y: Packed) -> Array | None:
        if self._starts is None:
            return None
        flags, structure = self._starts.faulty_equations(t, self.flat.ravel(y)), self._structure
        if structure is None or self.counted is not None:
            return flags
        return placed(
            structure.size, [(structure.equations[~structure.is_differential], flags[~structure.is_differential])]
        )

    def inspect(self, t: Scalar, y: Packed) -> Scalar:
        return inspect_system(self.system, t, self.flat.ravel(y), self._needs_exact_derivatives)
