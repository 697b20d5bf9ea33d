"""From a term with a varying mass matrix, a residual or a higher index to one that the methods for DAEs can step."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.checks import flagged, listed, show
from .._core.errors import InputError
from .._core.kinds import is_array, is_numeric
from .._core.trees import cast
from .._core.types import PyTree
from .._field.grouping import with_repeats_grouped
from .._linalg.choice import LARGEST_ALWAYS_DENSE
from .._linalg.detect import TooDenseError
from .._linalg.mass import mass_times
from .._linalg.pattern import Pattern
from .._linalg.products import taken
from .._system.index import MOST_DIFFERENTIATIONS, Reduction
from .._system.lift import Lift, Structure
from .._system.residual import Residual, are_single, incidence, residual_of
from .._tracing.closure import closure_convert
from .base import ODETerm, is_term, ode_terms, term_with_mass
from .conform import conform
from .delay import delay_terms
from .directed import is_ode, summands
from .flat import Flat
from .implicit import ResidualTerm
from .options import flat_mass
from .sparsity import given_sparsity, mass_zeros, most_entries, require_size


class LiftedTerm(ODETerm):
    """Its state is one real vector, which begins with the user's."""

    structure: Structure = eqx.field(static=True, kw_only=True)


def structure_of(terms: PyTree) -> Structure | None:
    return next((x.structure for x in ode_terms(terms) if isinstance(x, LiftedTerm)), None)


class Lifted(NamedTuple):
    term: LiftedTerm
    u0: Array
    flat: Flat  # Of the user's state.


def is_implicit(terms: PyTree) -> bool:
    """Whether it must be lifted, whatever its index."""
    return isinstance(terms, ResidualTerm) or any(callable(x.mass_matrix) for x in ode_terms(terms))


def has_steady_states(terms: PyTree) -> bool:
    """Whether it is one equation with no noise and no memory."""
    is_plain = type(terms) is ODETerm or isinstance(terms, ResidualTerm)
    return is_plain or (is_term(terms) and is_ode(terms) and not delay_terms(terms))


class _Lifter:
    def __init__(self, terms: Any, args: PyTree, t0: Array, y0: PyTree) -> None:
        self.terms, self.args, self.t0, self.y0, self.flat = terms, args, t0, y0, Flat.of(y0)
        self.y = self.flat.ravel_tree(y0)
        self.owner: Any = terms if isinstance(terms, ResidualTerm) else term_with_mass(terms)

    def field(self, t: Array, y: Array) -> Array:
        state = self.flat.unravel_tree(y)
        parts = [conform(x.vf(t, state, self.args), state, "The vector field") for x in summands(self.terms)]
        return sum(map(self.flat.ravel_tree, parts[1:]), self.flat.ravel_tree(parts[0]))

    def _varying_mass_times(self, t: Array, y: Array, slope: Array) -> Array:
        mass, n = self.owner.mass_matrix(t, self.flat.unravel_tree(y), self.args), self.flat.components
        if isinstance(mass, list | tuple) and all(map(is_numeric, jax.tree.leaves(mass))):
            mass = jnp.asarray(mass)
        mass = jnp.reshape(mass, 1) if is_numeric(mass) and n == np.size(mass) == 1 else mass
        if getattr(mass, "shape", None) not in ((n,), (n, n)):
            raise InputError(
                f"`mass_matrix` must return a matrix of shape ({n}, {n}) or its diagonal, but it returned {show(mass)}."
            )
        if is_array(mass):
            return mass_times(flat_mass(mass, self.flat), slope)
        if self.flat.size == n and hasattr(mass, "todense") and not hasattr(mass, "toarray"):  # One of JAX's.
            return cast(mass @ slope, slope.dtype)
        raise InputError(f"`mass_matrix` must return an array, or a `BCOO` matrix for a real state, not {show(mass)}.")

    def _residual(self, t: Array, y: Array, slope: Array) -> Array:
        if not isinstance(self.owner, ResidualTerm):
            return self._varying_mass_times(t, y, slope) - self.field(t, y)
        state, rate = map(self.flat.unravel_tree, (y, slope))
        return self.flat.ravel_tree(self.owner.equations(t, state, rate, self.args))

    def implicit_residual(self) -> Residual:
        if isinstance(given := given_sparsity(self.owner), Pattern):
            require_size("jacobian_sparsity", given.matrix.shape, self.flat)
        function, constants = closure_convert(lambda t, pair: self._residual(t, *pair), self.t0, (self.y, self.y))
        function, constants = with_repeats_grouped(function, constants)
        pattern = self.flat.pattern(given) if isinstance(given, Pattern) else None
        return residual_of(lambda t, y, slope: function(constants, t, (y, slope)), self.t0, self.y, pattern)

    def constant_residual(self) -> Residual | None:
        """It is `None` if the patterns cannot show a higher index."""
        require_size("mass_matrix", self.owner.mass_matrix.shape, self.flat)
        zeros = mass_zeros(self.owner)
        if self.flat.size != self.flat.components or zeros.least_rank == self.flat.size:
            return None
        mass = flat_mass(self.owner.mass_matrix, self.flat)
        function, constants = with_repeats_grouped(*closure_convert(self.field, self.t0, self.y))
        try:
            of_state = incidence(
                lambda t, y: function(constants, t, y), self.t0, self.y, most=most_entries(len(self.y))
            )
        except TooDenseError:
            return None
        is_plain = are_single(zeros.pattern.matrix) & zeros.certain_rows
        coefficients = taken(mass_times(mass, jnp.ones_like(self.y)), np.flatnonzero(is_plain))

        def residual(t: Array, y: Array, slope: Array) -> Array:
            product = 0 if is_plain.sum() == len(zeros.pattern.rows) else mass_times(mass, slope)
            return product - function(constants, t, y)

        return Residual(residual, of_state, zeros.pattern.matrix, is_plain, coefficients)

    def _equations(self, rows: np.ndarray) -> str:
        return listed("equation", np.unique(self.flat.sources[rows]))

    def require_regular(self, residual: Residual) -> None:
        rows, unknowns = residual.dependent()
        if rows.any():
            flags = np.isin(np.arange(self.flat.components), self.flat.sources[unknowns])
            raise InputError(
                f"The system is structurally singular: there are too few unknowns in {self._equations(rows)}, and too "
                f"few equations for {flagged('y', self.flat.like_state(flags))}. Equations count from 0."
            )

    def require_reduced(self, residual: Residual, reduction: Reduction) -> None:
        if (reduction.determined < 0).any():
            rows = np.flatnonzero(~residual.is_plain)[reduction.determined < 0]
            raise InputError(
                f"The index is too high: {self._equations(rows)} would be differentiated more than "
                f"{MOST_DIFFERENTIATIONS} times. Equations count from 0."
            )

    def lifted(self, residual: Residual, reduction: Reduction) -> Lifted:
        guess = getattr(self.owner, "yp0", None)
        slope = jnp.zeros_like(self.y) if guess is None else self.flat.ravel_tree(conform(guess, self.y0, "`yp0`"))
        lift = Lift(residual, reduction, self.t0, self.y, slope)
        field, structure, mode = (
            self._field_of(lift, residual, reduction),
            lift.structure,
            getattr(self.owner, "jacobian", None),
        )
        term = LiftedTerm(
            lambda t, u, _: field(cast(t, self.t0.dtype), u),
            mass_matrix=None if structure.is_differential.all() else structure.is_differential.astype(self.y.dtype),
            jacobian=mode if isinstance(mode, str) else None,
            jacobian_sparsity=structure.pattern if len(lift.u0) > LARGEST_ALWAYS_DENSE else None,
            structure=structure,
        )
        return Lifted(term, lift.u0, self.flat)

    def _field_of(self, lift: Lift, residual: Residual, reduction: Reduction) -> Any:
        try:
            return lift.field()
        except (TypeError, ValueError, NotImplementedError) as error:
            rows = np.flatnonzero(~residual.is_plain)[reduction.counts > 0]
            if isinstance(error, InputError) or not len(rows):
                raise
            raise InputError(
                f"The index is above 1, so {self._equations(rows)} must be differentiated in both modes, which JAX "
                "cannot do. Remove any callback, `custom_vjp` or `while_loop` there. Equations count from 0."
            ) from error


def lifted_terms(terms: PyTree, args: PyTree, t0: Array, y0: PyTree) -> Lifted | None:
    """It is `None` for terms that need no lift: those with no mass matrix, or a constant one and index 1."""
    is_constant = not is_implicit(terms)
    if isinstance(terms, LiftedTerm) or (is_constant and term_with_mass(terms) is None):
        return None
    lifter = _Lifter(terms, args, t0, y0)
    residual = lifter.constant_residual() if is_constant else lifter.implicit_residual()
    if residual is None:
        return None
    lifter.require_regular(residual)
    reduction = residual.reduction()
    # With index 1 there are as many free initial values as M has rank, even if the pattern asks for a derivative.
    if is_constant and (not reduction.counts.any() or reduction.freedom >= mass_zeros(lifter.owner).least_rank):
        return None
    lifter.require_reduced(residual, reduction)
    return lifter.lifted(residual, reduction)
