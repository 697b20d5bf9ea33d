"""Jacobians of a function of one real vector: dense, coloured, or applied to a vector."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from .._core.avals import mesh_of, vary, varying_axes
from .._core.trees import stop_gradient
from .._core.types import PyTree, Scalar
from .._native.hints import MOST_SEEDED, seeds
from .._tracing.closure import closure_convert
from .._tracing.jaxprs import walk
from .._tracing.primitives import HAVE_FORWARD_MODE
from .pattern import Pattern
from .products import taken

Mode = Literal["forward", "reverse", "finite_difference"]
Function = Callable[[Array], Array]


def slope_at_zero(along: Callable[[Scalar], Array], at_zero: Array) -> Array:
    """The derivative of `along` from its values at 0, 1 and 2.

    It is of second order, which Rosenbrock methods need, and one-sided, so that it stays within a function's domain.
    """
    return 2 * (along(1) - at_zero) - 0.5 * (along(2) - at_zero)


def increments(y: Array, typical: Scalar, eps: float) -> Array:
    """For finite differences: away from zero, and exact in floating point."""
    size = eps ** (1 / 3) * jnp.maximum(abs(y), typical)
    return lax.stop_gradient(lax.optimization_barrier(y + jnp.where(y < 0, -size, size)) - y)


def finite_or_zero(x: Array) -> Array:
    """A derivative can be infinite where the function is fine, as that of √y is at 0. Error control covers a zero."""
    return jnp.where(jnp.isfinite(x), x, 0)


def _seeds(y: Array, colours: np.ndarray | None) -> Array:
    if 0 < len(y) <= MOST_SEEDED and mesh_of(y) is None:
        return seeds(np.arange(len(y)) if colours is None else colours, y.dtype)
    index = lax.iota(np.int32, len(y)) if colours is None else colours
    labels = lax.iota(np.int32, len(y) if colours is None else int(colours.max()) + 1)
    return jax.vmap(lambda label: jnp.where(index == label, jnp.ones_like(y), 0))(labels)


def _compressed(mode: Mode, f: Function, y: Array, colours: np.ndarray | None, steps: Array) -> Array:
    """A row for each colour: the sum of its columns of J (times `steps` for differences), or in reverse, its rows."""
    rows = _seeds(y, colours)
    if mode == "forward":
        return jax.vmap(lambda seed: jax.jvp(f, (y,), (seed,))[1])(rows)
    if mode == "reverse":
        pull = jax.vjp(f, y)[1]
        return jax.vmap(lambda seed: pull(seed)[0])(rows)
    value = f(y)
    return lax.map(lambda seed: slope_at_zero(lambda k: f(y + k * steps * seed), value), rows)


def dense_jacobian(mode: Mode, f: Function, y: Array, steps: Array) -> Array:
    rows = _compressed(mode, f, y, None, steps)
    return rows if mode == "reverse" else rows.T if mode == "forward" else rows.T / steps[None]


def colours_for(mode: Mode, pattern: Pattern) -> np.ndarray:
    return pattern.row_colours if mode == "reverse" else pattern.column_colours


def _coloured(mode: Mode, f: Function, y: Array, steps: Array, pattern: Pattern) -> Array:
    colours = colours_for(mode, pattern)
    summed, kept = (pattern.rows, pattern.columns) if mode == "reverse" else (pattern.columns, pattern.rows)
    entries = taken(_compressed(mode, f, y, colours, steps).ravel(), colours[summed].astype(np.int64) * len(y) + kept)
    return entries / steps[pattern.columns] if mode == "finite_difference" else entries


def sparse_jacobian(
    mode: Mode, f: Function, y: Array, steps: Array, pattern: Pattern, has_both_modes: bool = False
) -> Array:
    """The entries of `pattern`, from one derivative for each colour.

    A long row would need a colour for each of its entries, so it is taken in reverse if the field allows.
    """
    if not (mode == "forward" and has_both_modes and pattern.by_length):
        return _coloured(mode, f, y, steps, pattern)
    short, long = pattern.by_length
    places = np.concatenate([pattern.places_of(part.rows, part.columns) for part in (short, long)])
    pull, (rows, ranks) = jax.vjp(f, y)[1], np.unique(long.rows, return_inverse=True)
    whole = jax.vmap(lambda row: pull(jnp.where(lax.iota(np.int32, len(y)) == row, jnp.ones_like(y), 0))[0])(rows)
    parts = _coloured(mode, f, y, steps, short), taken(whole.ravel(), ranks * len(y) + long.columns)
    return taken(jnp.concatenate(parts), np.argsort(places))


def jacobian_times(mode: Mode, f: Function, y: Array, steps: Array, v: Array) -> Array:
    """J v, without J."""
    v = vary(v, varying_axes(y))
    if mode == "forward":
        return jax.jvp(f, (y,), (v,))[1]
    if mode == "reverse":
        value, pull = jax.vjp(f, y)
        return jax.vjp(pull, jnp.zeros_like(value))[1]((v,))[0]
    reach = jnp.max(abs(v / steps))
    reach = jnp.where(reach == 0, 1, reach)
    return reach * slope_at_zero(lambda k: f(y + k / reach * v), f(y))


def automatic_mode(function: Partial, place: int, *args: PyTree) -> Mode:
    """For a traced function's argument at this `place`.

    Forward mode fails on a `custom_vjp`, and both modes on a callback. Only tracing them can tell.
    """
    names = {equation.primitive.name for equation in walk(function.func.jaxpr.eqns)}  # type: ignore[attr-defined]
    if names <= HAVE_FORWARD_MODE:
        return "forward"
    function, args = stop_gradient((function, args))
    y = args[place]

    def columns(mode: Mode) -> Array:
        def fn(y: Array) -> Array:
            return function(*args[:place], y, *args[place + 1 :])

        return jax.vmap(lambda v: jacobian_times(mode, fn, y, y, v))(jnp.stack([y, y]))

    for mode in ("forward", "reverse"):
        try:
            traced = closure_convert(functools.partial(columns, mode))[0]
        except (TypeError, ValueError, NotImplementedError):
            continue
        if not any(equation.primitive.name == "custom_lin" for equation in walk(traced.jaxpr.eqns)):
            return mode
    return "finite_difference"
