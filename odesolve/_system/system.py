"""An equation M y′ = f(t, y) on one real vector, in solver time, with its derivatives and linear solves."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.trees import cast, stop_gradient
from .._core.types import PyTree, Scalar
from .._linalg.implicit import linear_solve
from .._linalg.jacobian import (
    Mode,
    colours_for,
    dense_jacobian,
    finite_or_zero,
    increments,
    jacobian_times,
    slope_at_zero,
    sparse_jacobian,
)
from .._linalg.krylov import Linear
from .._linalg.mass import Mass, mass_times
from .._linalg.pattern import Pattern
from .._linalg.pencil import EXACT, Effort, MatrixFreePencil, Pencil

Point = tuple[Array, Array]
"""A time and a state."""


def absolute_tolerance(rtol: Array, atol: Array, y: Array) -> Array:
    """`atol`, or where that is zero one that suits the state."""
    least = 1e-3 * jnp.max(abs(y), initial=0) + float(jnp.finfo(y.dtype).tiny) ** 0.25
    return jnp.where(atol > 0, atol, rtol * least)


@dataclass(frozen=True, eq=False)
class Traits:
    """What is known of a system while tracing."""

    pencil: Pencil
    pattern: Pattern | None
    is_certain: bool  # Whether the pattern needs no test.
    mode: Mode  # How the solve finds derivatives that the user does not give.
    automatic: Mode  # The best way that the field allows.
    has_both_modes: bool  # Whether that is forward, and its derivative can be transposed.
    autonomous: bool
    eps: float


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class System:
    """A pytree that holds every array of the equation, so that it can be frozen, or passed to a derivative rule."""

    function: Callable[[PyTree, Array, Array], Array]  # (control, t, y)
    control: PyTree  # Its increment per unit of time in this step, for a term that is not an ODE.
    mass: Mass | None
    rtol: Array
    atol: Array
    given_jacobian: Callable[[Array, Array], Array] | None
    given_time_derivative: Callable[[Array, Array], Array] | None
    preconditioner: Callable[[Array, Array, Array, Array], Array] | None
    lineax_solver: Callable[[], Any]
    traits: Traits = field(metadata={"static": True})

    def __call__(self, t: Array, y: Array) -> Array:
        return self.function(self.control, t, y)

    def replace(self, **fields: Any) -> "System":
        return dataclasses.replace(self, **fields)

    def frozen(self) -> "System":
        return stop_gradient(self)

    def for_derivatives(self) -> "System":
        """With the field's own Jacobian if it has one. A user's, or differences, may be good enough only to solve."""
        if self.traits.automatic == "finite_difference":
            return self
        traits = dataclasses.replace(self.traits, mode=self.traits.automatic)
        return self.replace(given_jacobian=None, given_time_derivative=None, traits=traits)

    def mass_times(self, v: Array) -> Array:
        return mass_times(self.mass, v)

    def tolerances(self, point: Point) -> Array:
        return self.rtol * abs(point[1]) + absolute_tolerance(self.rtol, self.atol, point[1])

    def scales(self, point: Point) -> Array:
        """The size of each component, as the tolerances see it."""
        return self.tolerances(point) / self.rtol

    def _increments(self, y: Array) -> Array:
        typical = jnp.minimum(self.scales((y, y)), jnp.maximum(self.atol, 1))
        return increments(y, jnp.where(self.atol > 0, typical, jnp.where(jnp.any(y != 0), typical, 1)), self.traits.eps)

    def entries(self, point: Point, pattern: Pattern | None) -> Array:
        """∂f/∂y: all of it, or the entries of `pattern`."""
        t, y = point
        if self.given_jacobian is not None:
            return finite_or_zero(self.given_jacobian(t, y))
        how = self.traits.mode, lambda y: self(t, y), y, self._increments(y)
        if pattern is None:
            return finite_or_zero(dense_jacobian(*how))
        return finite_or_zero(sparse_jacobian(*how, pattern, self.traits.has_both_modes))

    def directional(self, point: Point, v: Array) -> Array:
        t, y = point
        return jacobian_times(self.traits.mode, lambda y: self(t, y), y, self._increments(y), v)

    def time_derivative(self, t: Array, y: Array, h: Array) -> Array | None:
        """∂f/∂t, or `None` if f does not read t. A difference stays inside a step of length `h`."""
        if self.given_time_derivative is not None:
            return finite_or_zero(self.given_time_derivative(t, y))
        if self.traits.autonomous:
            return None
        if self.traits.mode != "finite_difference":
            return finite_or_zero(jacobian_times(self.traits.mode, lambda t: self(t, y), t, t, jnp.ones_like(t)))
        delta = jnp.maximum(
            20 * self.traits.eps ** (1 / 3) * cast(h, t.dtype), 2 * float(jnp.finfo(t.dtype).eps) * abs(t)
        )
        delta = lax.stop_gradient(lax.optimization_barrier(t + delta) - t)
        return finite_or_zero(slope_at_zero(lambda k: self(t + k * delta, y), self(t, y)) / cast(delta, y.dtype))

    @property
    def columns(self) -> int:
        """The derivatives that make up a Jacobian."""
        traits, pattern = self.traits, self.traits.pattern
        if pattern is None:
            return traits.pencil.size
        short, long = (traits.mode == "forward" and traits.has_both_modes and pattern.by_length) or (pattern, None)
        return int(np.max(colours_for(traits.mode, short))) + 1 + (0 if long is None else len(np.unique(long.rows)))

    @property
    def evaluations_per_jacobian(self) -> int:
        traits = self.traits
        by_differences = traits.mode == "finite_difference" and self.given_jacobian is None
        if not by_differences or isinstance(traits.pencil, MatrixFreePencil):
            return 0
        return 1 + 2 * self.columns

    @property
    def evaluations_per_time_derivative(self) -> int:
        by_differences = self.traits.mode == "finite_difference" and self.given_time_derivative is None
        return 3 * (by_differences and not self.traits.autonomous)

    def preconditioner_at(self, point: Point, tau: Scalar) -> Linear | None:
        given = self.preconditioner
        return None if given is None else lambda v: given(*point, tau, v)

    def jacobian(self, t: Array, y: Array) -> PyTree:
        return self.traits.pencil.jacobian(self, (t, y))

    def times(self, jacobian: PyTree, v: Array) -> Array:
        return self.traits.pencil.times(self, jacobian, v)

    def factor(self, jacobian: PyTree, tau: Array) -> PyTree:
        """The factors of M − τJ."""
        return self.traits.pencil.factor(self, jacobian, tau)

    def solve(self, factors: PyTree, b: Array, effort: Effort = EXACT, transposed: bool = False) -> Array:
        return self.traits.pencil.solve(self, factors, b, effort, transposed)

    def solve_linearised(self, t: Array, y: Array, tau: Array, b: Array) -> Array:
        """(M − τJ)⁻¹ b with J at `(t, y)`, differentiable in everything."""
        system = self.for_derivatives()
        jacobian = system.jacobian(t, y)
        factors = system.frozen().factor(*stop_gradient((jacobian, tau)))
        return system.solve_differentiably(jacobian, tau, factors, b)

    def solve_differentiably(self, jacobian: PyTree, tau: Array, factors: PyTree, b: Array) -> Array:
        """`factors` are those of M − τJ, and have no derivative."""
        frozen = self.frozen()
        return linear_solve(
            lambda v: self.mass_times(v) - tau * self.times(jacobian, v),
            b,
            lambda b, transposed: frozen.solve(factors, b, transposed=transposed),
        )
