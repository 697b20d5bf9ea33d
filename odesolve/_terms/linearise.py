"""From the terms of an equation to a `System`."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from .._core.checks import show
from .._core.direction import directed
from .._core.errors import InputError, warn
from .._core.kinds import is_array
from .._core.random import scattered
from .._core.trees import cast, marker, stop_gradient
from .._core.types import PyTree
from .._linalg.choice import LinearAlgebra, choose_pencil
from .._linalg.condensed import condensed_solver
from .._linalg.jacobian import automatic_mode
from .._linalg.mass import Mass, SparseMass, mass_times
from .._linalg.pattern import Pattern
from .._linalg.pencil import DensePencil, MatrixFreePencil
from .._linalg.products import located
from .._system.system import System, Traits
from .._tracing.closure import closure_convert
from .._tracing.jit import split_arrays
from .base import ODETerm, ode_terms, term_with_mass
from .conform import conform
from .equation import Equation
from .flat import Flat
from .lifting import structure_of
from .options import flat_mass, require_room_for_mass
from .sparsity import Sparsity, given_sparsity, require_size

_UNPRECONDITIONED = (
    "The field's `{operation}` couples too many of its {size:,} states for a sparse Jacobian, so stiff steps use GMRES "
    "with no preconditioner, which can be very slow. If that is a sum over all states, make it a state of its own, "
    "with an algebraic equation and a `mass_matrix`. Otherwise give `BDF` a `preconditioner`."
)


def _closed(fn: Callable[..., PyTree], *args: PyTree) -> Partial:
    return Partial(*closure_convert(fn, *args))


def flat_field(equation: Equation, flat: Flat) -> tuple[Partial, PyTree]:
    """The field in solver time as a function of `(control, t, y)`, and a control to call it with."""
    t, y = equation.t0, flat.ravel(equation.y0)
    if equation.has_field:

        def field(_: None, t: Array, y: Array) -> Array:
            return directed(equation.direction, flat.ravel(equation.field(t, flat.unravel(y))))

        return _closed(field, None, t, y), None
    control = jax.tree.map(jnp.asarray, equation.terms.contr(t, t))
    return _closed(lambda x, t, y: flat.ravel(equation.increment(t, flat.unravel(y), x)), control, t, y), control


def build_system(equation: Equation, flat: Flat, tolerances: tuple[Array, Array], algebra: LinearAlgebra) -> System:
    t, y, terms = equation.t0, flat.ravel(equation.y0), ode_terms(equation.terms) if equation.has_field else []
    function, control = flat_field(equation, flat)
    mass, sparsity = _mass(terms, flat), Sparsity(terms, flat, function, control, t)
    automatic, stored = automatic_mode(function, 2, control, t, y), sparsity.pattern(algebra)
    mode = next((term.jacobian for term in terms if isinstance(term.jacobian, str)), automatic)
    pencil = choose_pencil(flat.size, y.dtype.itemsize, stored, lambda: sparsity.pivots(stored), algebra)  # type: ignore[arg-type]
    if (structure := structure_of(terms)) and isinstance(pencil, DensePencil) and algebra.is_automatic:
        pencil = replace(pencil, solver=condensed_solver(structure.pattern, structure.is_differential))
    if isinstance(pencil, MatrixFreePencil) and algebra.is_automatic and sparsity.obstacle:
        warn(_UNPRECONDITIONED.format(size=flat.size, operation=sparsity.obstacle))
    jacobian = time_derivative = preconditioner = None
    if terms and all(callable(term.jacobian) for term in terms):
        jacobian = _closed(functools.partial(_given_jacobian, equation, flat, terms, stored), t, y)
    if terms and all(term.time_derivative is not None for term in terms):
        time_derivative = _closed(functools.partial(_given_time_derivative, equation, flat, terms), t, y)
    if algebra.preconditioner is not None:
        preconditioner = _closed(functools.partial(_precondition, equation, flat, algebra), t, y, y[0], y)
    arrays, skeleton = split_arrays(algebra.solver)
    (rtol, atol), autonomous = stop_gradient(tolerances), not _reads_time(function)
    has_both_modes = automatic == "forward" and "while" not in sparsity.operations
    if mass is not None and equation.nudges_mass:
        change = _rank_keeping_change(stop_gradient(mass), stored is not None)
        function, mass = Partial(_nudged, function, marker(mass, flat.dtype), change), stop_gradient(mass)
    return System(
        function,
        control,
        mass,
        rtol,
        atol,
        jacobian,
        time_derivative,
        preconditioner,
        Partial(skeleton.fill, arrays),
        Traits(pencil, stored, sparsity.is_certain, mode, automatic, has_both_modes, autonomous, flat.eps),  # type: ignore[arg-type]
    )


def _rank_keeping_change(mass: Mass, is_sparse: bool) -> Array:
    """R, or its diagonal. An arbitrary change would make a singular M regular, which R M does not."""
    n = len(mass)
    if isinstance(mass, SparseMass):
        return scattered(jnp.zeros(n, mass.entries.dtype), 0.7)
    if mass.ndim == 1 or is_sparse:
        return scattered(jnp.zeros(n, mass.dtype), 0.7)
    rows = jnp.max(abs(mass), axis=1)
    return rows[:, None] * scattered(mass, 0.7) * jnp.where(rows == 0, 0, 1 / rows)[None] / n**0.5


def _nudged(function: Partial, amount: Array, change: Array, control: PyTree, t: Array, y: Array) -> Array:
    """To first order, (M + εRM) y′ = f is M y′ = f − εRf."""
    f = function(control, t, y)
    return f - amount * mass_times(change, f)


def _reads_time(function: Partial) -> bool:
    _, t, _ = function.func.reads_arguments()  # type: ignore[attr-defined]
    return t


def _mass(terms: list[ODETerm], flat: Flat) -> Mass | None:
    if (term := term_with_mass(terms)) is None:
        return None
    given = term.mass_matrix
    require_size("mass_matrix", given.shape, flat)
    if given.ndim == 2 and not (isinstance(given, SparseMass) and flat.size == flat.components):
        require_room_for_mass(flat.size)
    return flat_mass(given, flat)


def _user_arguments(equation: Equation, flat: Flat, t: Array, y: Array) -> tuple[PyTree, ...]:
    return directed(equation.direction, t), flat.unravel_tree(y), equation.args


def _given_jacobian(
    equation: Equation, flat: Flat, terms: list[Any], stored: Pattern | None, t: Array, y: Array
) -> Array:
    def entries(term: Any) -> Array:
        value, own = term.jacobian(*_user_arguments(equation, flat, t, y)), given_sparsity(term)
        if hasattr(value, "todense"):
            return _of_sparse_matrix(value, flat, stored)
        takes_entries = isinstance(own, Pattern) and flat.size == flat.components
        if stored is not None and takes_entries and is_array(value) and value.shape == own.rows.shape:
            return (
                jnp.zeros(len(stored.rows), flat.dtype)
                .at[stored.places_of(own.rows, own.columns)]
                .set(cast(value, flat.dtype))
            )
        matrix = flat.matrix(_as_matrix(value, flat))
        return matrix if stored is None else matrix[stored.rows, stored.columns]

    return directed(equation.direction, functools.reduce(jnp.add, map(entries, terms)))


def _of_sparse_matrix(value: Any, flat: Flat, stored: Pattern | None) -> Array:
    """From one of SciPy's or JAX's. An entry outside the pattern is left out."""
    value = value.to_bcoo() if hasattr(value, "to_bcoo") else value
    if stored is None or flat.size != flat.components or getattr(value, "n_sparse", 2) != 2:
        matrix = flat.matrix(
            _as_matrix(np.asarray(value.todense()) if hasattr(value, "tocoo") else value.todense(), flat)
        )
        return matrix if stored is None else matrix[stored.rows, stored.columns]
    require_size("jacobian", value.shape, flat)
    value = value.tocoo() if hasattr(value, "tocoo") else value
    rows, columns = value.coords if hasattr(value, "coords") else value.indices.T
    places = located(stored, jnp.asarray(rows), jnp.asarray(columns))
    return jnp.zeros(len(stored.rows), flat.dtype).at[places].add(cast(value.data, flat.dtype), mode="drop")


def _as_matrix(value: PyTree, flat: Flat) -> Array:
    """From a square matrix, or from the pytree of blocks that `jax.jacfwd` gives."""
    n, shapes = flat.components, flat.layout.shapes
    blocks = [jnp.asarray(x) for x in jax.tree.leaves(value)]
    if [x.shape for x in blocks] == [(*a, *b) for a in shapes for b in shapes]:
        sizes, pieces = [int(np.prod(shape)) for shape in shapes], iter(blocks)
        return jnp.block([[next(pieces).reshape(a, b) for b in sizes] for a in sizes])
    if blocks and (is_array(value) or isinstance(value, list | tuple)) and jnp.shape(jnp.asarray(value)) == (n, n):
        return jnp.asarray(value)
    raise InputError(
        f"`jacobian` must return a matrix of shape ({n}, {n}), or with a `jacobian_sparsity` its entries, row by row. "
        f"It returned {show(value)}."
    )


def _given_time_derivative(equation: Equation, flat: Flat, terms: list[Any], t: Array, y: Array) -> Array:
    """It is the same in solver time, where both f and t change sign."""
    arguments = _user_arguments(equation, flat, t, y)
    parts = [conform(term.time_derivative(*arguments), arguments[1], "`time_derivative`") for term in terms]
    return functools.reduce(jnp.add, map(flat.ravel_tree, parts))


def _precondition(equation: Equation, flat: Flat, algebra: Any, t: Array, y: Array, tau: Array, v: Array) -> Array:
    arguments = _user_arguments(equation, flat, t, y)
    value = algebra.preconditioner(*arguments, directed(equation.direction, tau), flat.unravel_tree(v))
    return flat.ravel_tree(conform(value, arguments[1], "`preconditioner`"))
