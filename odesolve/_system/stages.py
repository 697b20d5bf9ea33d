"""A consistent state of a lifted DAE, in stages. Each solves for some unknowns, and keeps what the earlier ones found.

The deepest constraints come first, so positions are settled before velocities, and those before forces: Pryce, BIT 41
(2001).
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from .._core.trees import select, stop_gradient
from .._core.types import PyTree, Scalar
from .._linalg.products import taken
from .lift import Structure, placed
from .ramp import ramped
from .rank import Pins, may_be_singular, pins_of
from .residual import incidence
from .roots import faulty_rows, root, solve_at
from .rows import rows_of
from .square import Square, square_system
from .system import System


@dataclass(frozen=True, eq=False)
class _Plan:
    """A stage's unknowns are some of u, and then others that start at zero and are dropped."""

    moved: np.ndarray
    dropped: np.ndarray  # The places in u whose tolerances those have.
    rows: np.ndarray  # The row of f that each of its own comes from, or -1.
    is_curved: bool = False  # Whether the direction in which the unknowns must move depends on them.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Stage:
    square: Square
    prepared: Callable[[Array, Array], PyTree]  # From `(t, u)` to what the residual reads.
    plan: _Plan = field(metadata={"static": True})

    def posed(self, t: Array, u: Array) -> tuple[Square, Array]:
        square = self.square._replace(system=self.square.system.replace(control=self.prepared(t, u)), t=t)
        return square, jnp.pad(taken(u, self.plan.moved), (0, len(self.plan.dropped)))

    def ramped(self, t: Array, u: Array) -> Array:
        """`u` after the jump to this stage's constraints, but for the error of an integration."""
        (square, x0), moved = self.posed(t, u), self.plan.moved
        jump = square.residual(x0)

        def rate(x: Array) -> Array:
            posed, x = self.posed(t, _with(u, moved, x))
            return -solve_at(x, posed, jump)[: len(moved)]

        def weights(sizes: Array) -> Array:
            return square.weights(jnp.pad(sizes, (0, len(self.plan.dropped))))[: len(moved)]

        return _with(u, moved, ramped(rate, weights, taken(u, moved)))


def _with(u: Array, places: np.ndarray, values: Array) -> Array:
    sources = np.arange(len(u))
    sources[places] = len(u) + np.arange(len(places))
    return taken(jnp.concatenate([u, values]), sources)


def _along(rows: Callable[[Array, Array], Array], places: np.ndarray, t: Array, change: Array, u: Array) -> Array:
    """The derivative of the `rows` for a `change` at these `places`."""
    return jax.jvp(lambda z: rows(t, _with(u, places, z)), (taken(u, places),), (change,))[1]


def _state(t: Array, u: Array) -> Array:
    return u


class _Builder:
    def __init__(self, system: System, structure: Structure, t: Array, u: Array) -> None:
        self.system, self.structure, self.t, self.u = system, structure, t, u
        self.algebraic = np.flatnonzero(structure.distances == 0)

    def rows(self, places: np.ndarray) -> Callable[[Array, Array], Array]:
        return rows_of(self.system, places, self.t, self.u)

    def turns(self, rows: Callable[[Array, Array], Array], places: np.ndarray, moved: np.ndarray) -> bool:
        """Whether the derivative of the `rows` in these `places` depends on the `moved` unknowns."""
        reads = incidence(functools.partial(_along, rows, places), self.t, taken(self.u, places), self.u)
        return reads[:, moved].nnz > 0

    def stage(self, residual: Callable[..., Array], plan: _Plan, prepared: Any = Partial(_state)) -> _Stage:
        places = np.r_[plan.moved, plan.dropped]
        system = square_system(
            residual, prepared(self.t, self.u), self.t, places, self.structure.roles[places], self.system
        )
        is_moved = np.arange(len(places)) < len(plan.moved)
        is_guess = is_moved & np.isin(places, self.algebraic)
        is_rate = is_guess & (places >= self.structure.size)
        return _Stage(Square(system.replace(control=None), self.t, is_moved, is_guess, is_rate), prepared, plan)

    def nearest(self, depth: int) -> _Stage:
        """The nearest positions on the constraints, by Lagrange's conditions. A promoted unknown was only a guess."""
        structure, rows = self.structure, np.flatnonzero(self.structure.depths == depth)
        moved = np.intersect1d(np.flatnonzero(structure.distances == depth), structure.pattern.matrix[rows].indices)
        constraints = self.rows(rows)

        def residual(u: Array, t: Array, x: Array) -> Array:
            positions, multipliers = jnp.split(x, [len(moved)])
            values, pull = jax.vjp(lambda positions: constraints(t, _with(u, moved, positions)), positions)
            change = jnp.where(structure.is_promoted[moved], 0, positions - taken(u, moved))
            return jnp.concatenate([change - pull(multipliers)[0], values])

        return self.stage(residual, _Plan(moved, rows, np.r_[np.full(len(moved), -1), rows]))

    def struck(self) -> _Stage:
        """Velocities and charges change as they would by an impulse of the algebraic unknowns, which keeps momentum."""
        structure, algebraic = self.structure, self.algebraic
        moved, kept = np.flatnonzero(structure.distances == 1), np.flatnonzero(structure.depths == 1)
        # Each constraint takes the place of its derivative.
        replaced, kept = (
            np.flatnonzero(structure.is_differentiated[algebraic]),
            kept[np.argsort(structure.equations[kept])],
        )
        replaced = replaced[np.argsort(structure.equations[algebraic[replaced]])]
        others, rows = np.flatnonzero(~structure.is_differentiated[algebraic]), algebraic.copy()
        rows[replaced] = kept
        constraints, driven = self.rows(kept), self.rows(np.r_[moved, algebraic[others]])

        def residual(u: Array, t: Array, x: Array) -> Array:
            values, impulses = jnp.split(x, [len(moved)])
            pushed = _along(driven, algebraic, t, impulses, u)
            balances = [(others, pushed[len(moved) :]), (replaced, constraints(t, _with(u, moved, values)))]
            return jnp.concatenate([values - taken(u, moved) - pushed[: len(moved)], placed(len(algebraic), balances)])

        is_curved = self.turns(driven, algebraic, moved)
        return self.stage(residual, _Plan(moved, algebraic, np.r_[np.full(len(moved), -1), rows], is_curved))

    def forces(self) -> _Stage:
        algebraic, constraints = self.algebraic, self.rows(self.algebraic)
        plan = _Plan(algebraic, algebraic[:0], algebraic)
        return self.stage(lambda u, t, z: constraints(t, _with(u, algebraic, z)), plan)

    def rates(self) -> _Stage:
        """With no constraint differentiated, ∂F/∂y′ may still be singular. y then moves within its null space."""
        implicit, algebraic, constraints = self.structure.implicit, self.algebraic, self.rows(self.algebraic)
        moved, rates = np.r_[implicit, algebraic], self.structure.size + np.arange(len(implicit))

        def residual(given: tuple[Array, Pins], t: Array, x: Array) -> Array:
            (u, pins), new = given, _with(given[0], moved, x)
            return jnp.concatenate(
                [pins.residual(taken(new - u, implicit), taken(new - u, rates)), constraints(t, new)]
            )

        pins = pins_of(self.system, self.structure, self.t)
        is_curved = self.system.traits.has_both_modes and self.turns(constraints, rates, implicit)
        is_curved = is_curved and may_be_singular(self.system, self.structure, self.t)
        plan = _Plan(moved, moved[:0], np.r_[np.full(len(implicit), -1), algebraic], is_curved)
        return self.stage(residual, plan, Partial(_with_pins, pins))

    def stages(self) -> list[_Stage]:
        if not (deepest := self.structure.depths.max()):
            return [self.rates()]
        return [*map(self.nearest, range(deepest, 1, -1)), self.struck(), self.forces()]


def _with_pins(pins: Callable[[Array, Array], Pins], t: Array, u: Array) -> tuple[Array, Pins]:
    return u, pins(t, u)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stages:
    stages: list[_Stage]
    structure: Structure = field(metadata={"static": True})

    @classmethod
    def of(cls, system: System, structure: Structure, t: Array, u: Array) -> "Stages":
        return cls(_Builder(system, structure, t, u).stages(), structure)

    def _without_multipliers(self, u: Array) -> Array:
        return jnp.where(self.structure.depths > 0, 0, u)

    def satisfy(self, t: Array, u0: Array) -> tuple[Array, Scalar]:
        """The consistent state and whether it was found; if not, `u0`."""
        u, found = self._without_multipliers(u0), list[Scalar]()
        for stage in self.stages:
            u = jax.checkpoint(_Stage.ramped)(stage, t, u) if stage.plan.is_curved else u
            x, is_found = root(*stage.posed(t, u))
            u, found = _with(u, stage.plan.moved, x[: len(stage.plan.moved)]), [*found, is_found]
        is_found = functools.reduce(jnp.logical_and, found)
        return select(is_found, u, u0), is_found

    def faulty_equations(self, t: Array, u: Array) -> Array:
        """Flags on those of the residual that the first stage with a fault has it in."""
        structure, u = self.structure, stop_gradient(self._without_multipliers(u))
        flags = jnp.zeros(structure.size, bool)
        for stage in self.stages:
            rows, equations = faulty_rows(*stage.posed(t, u)), np.r_[structure.equations, -1][stage.plan.rows]
            own = np.flatnonzero(equations >= 0)
            flags = jnp.where(jnp.any(flags), flags, placed(structure.size, [(equations[own], taken(rows, own))]))
        return flags
