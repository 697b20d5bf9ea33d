"""The matrices M − τJ of an implicit step: how J is stored, and how they are solved."""

import abc
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.trees import cast
from .._core.types import PyTree, Scalar
from .dense import DirectSolver, product
from .krylov import Linear, gmres
from .lineax import solve_iteratively
from .mass import Mass, dense_mass, mass_times, row_sizes
from .pattern import Pattern


class Field(Protocol):
    """What a pencil needs of an equation. It does not look into a `point`."""

    @property
    def mass(self) -> Mass | None: ...

    def entries(self, point: PyTree, pattern: Pattern | None) -> Array: ...

    def directional(self, point: PyTree, v: Array) -> Array: ...

    def preconditioner_at(self, point: PyTree, tau: Scalar) -> Linear | None: ...

    def tolerances(self, point: PyTree) -> Array: ...

    def lineax_solver(self) -> Any: ...


class Effort(NamedTuple):
    """How far an iterative solver goes."""

    reduction: float | None  # Of the residual, and its size against the error tolerances. `None` for all it can.
    cycles: int


EXACT = Effort(None, 200)


class Pencil(abc.ABC):
    """τ is a real or complex number, or a vector with one for each row."""

    size: int
    # What a Jacobian and its factors cost, in solves. At zero there is nothing to gain by keeping them.
    cost: float
    work: tuple[float, float]  # The multiplications in a factorisation, and in a solve.
    pattern: Pattern | None = None

    def jacobian(self, field: Field, point: PyTree) -> PyTree:
        return field.entries(point, self.pattern)

    def diagonal(self, jacobian: PyTree) -> Array | None:
        """That of J, if its entries are stored."""
        return None

    @abc.abstractmethod
    def times(self, field: Field, jacobian: PyTree, v: Array) -> Array: ...

    @abc.abstractmethod
    def factor(self, field: Field, jacobian: PyTree, tau: Array) -> PyTree: ...

    @abc.abstractmethod
    def solve(self, field: Field, factors: PyTree, b: Array, effort: Effort, transposed: bool) -> Array: ...


@dataclass(frozen=True, eq=False)
class DensePencil(Pencil):
    size: int
    solver: DirectSolver
    colouring: Pattern | None = None  # It shortens the evaluation of J.

    @property
    def cost(self) -> float:  # type: ignore[override]
        return min(2 + self.size / 2, 40)

    @property
    def work(self) -> tuple[float, float]:  # type: ignore[override]
        return self.size**3 / 3, self.size**2

    def jacobian(self, field: Field, point: PyTree) -> Array:
        entries = field.entries(point, self.colouring)
        if self.colouring is None:
            return entries
        places = np.full((self.size, self.size), len(entries), np.int32)
        places[self.colouring.rows, self.colouring.columns] = np.arange(len(entries))
        return jnp.pad(entries, (0, 1))[places]

    def diagonal(self, jacobian: Array) -> Array:
        return jnp.sum(jnp.where(np.eye(self.size, dtype=bool), jacobian, 0), 0)

    def times(self, field: Field, jacobian: Array, v: Array) -> Array:
        return product(jacobian, v)

    def factor(self, field: Field, jacobian: Array, tau: Array) -> PyTree:
        mass = jnp.ones(self.size, tau.dtype) if field.mass is None else cast(dense_mass(field.mass), tau.dtype)
        if mass.ndim == 1:
            mass = jnp.where(jnp.eye(self.size, dtype=bool), mass[None], 0)
        return self.solver.factor(mass - tau.reshape(-1, 1) * cast(jacobian, tau.dtype))

    def solve(self, field: Field, factors: PyTree, b: Array, effort: Effort, transposed: bool) -> Array:
        return self.solver.solve(factors, b, transposed)


def _for_complex(fn: Linear, transposed: bool, like: Array) -> Linear:
    """A real linear map or its transpose, extended to complex vectors."""
    real = (lambda v: jax.vjp(fn, jnp.zeros_like(like))[1](v)[0]) if transposed else fn
    return lambda v: lax.complex(real(v.real), real(v.imag)) if jnp.iscomplexobj(v) else real(v)


class MatrixFreePencil(Pencil):
    """Its Jacobian is the point at which to differentiate, and its factors are that and τ."""

    cost, work = 0, (0, 0)

    def jacobian(self, field: Field, point: PyTree) -> PyTree:
        return point

    def times(self, field: Field, jacobian: PyTree, v: Array) -> Array:
        return field.directional(jacobian, v)

    def factor(self, field: Field, jacobian: PyTree, tau: Array) -> PyTree:
        return jacobian, tau

    def solve(self, field: Field, factors: PyTree, b: Array, effort: Effort, transposed: bool) -> Array:
        (point, tau), mass = factors, field.mass
        times = _for_complex(lambda v: field.directional(point, v), transposed, b.real)

        def operator(v: Array) -> Array:
            if transposed:
                return mass_times(mass, v, True) - times(tau * v)
            return mass_times(mass, v) - tau * times(v)

        precondition = None if tau.ndim else field.preconditioner_at(point, abs(tau))
        precondition = precondition and _for_complex(precondition, transposed, b.real)
        if (solver := field.lineax_solver()) is not None:
            return solve_iteratively(solver, operator, precondition, b)
        return _scaled_gmres(field, factors, operator, precondition or (lambda v: v), b, effort)


def _scaled_gmres(field: Field, factors: PyTree, operator: Linear, inverse: Linear, b: Array, effort: Effort) -> Array:
    """Scale the rows so that a residual is about the error that it causes, in units of the tolerances."""
    (point, tau), mass, best = factors, field.mass, float(jnp.finfo(b.dtype).eps) ** 0.7
    scales = jnp.ones_like(b.real) if effort.reduction is None else field.tolerances(point) * len(b) ** 0.5
    if mass is not None and effort.reduction is not None:
        rows = row_sizes(mass)
        scales *= jnp.where(rows == 0, abs(tau), rows)
    scales = cast(scales, b.dtype)
    size = jnp.linalg.norm(b / scales)
    tolerance = jnp.maximum(best * size, (effort.reduction or 0) * jnp.minimum(size, 1))
    return gmres(lambda v: operator(v) / scales, lambda v: inverse(scales * v), b / scales, tolerance, effort.cycles)
