"""The derivative of a steady state.

The equation f(y) = 0 gives it in the modes that decay. In the others it is that of an earlier state: of the start, if
they are totals that every state and parameter conserves, and otherwise of the path that led here. The final size of an
epidemic is of the second kind.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from ..._core.avals import avals_of, zeros_of
from ..._core.norms import largest
from ..._core.random import scattered
from ..._core.trees import pick, put, stop_gradient, with_tangent_of
from ..._core.types import PyTree, Scalar
from ..._tracing.flow import branch, count, fold, when
from ..system import System
from .relaxation import Finish, Relaxation, Relaxed, finish

# Each gives one more order of derivative, or more digits of a slow mode.
_CORRECTIONS = 4
# A state is taken for a steady one if that is within this share of its size, or of the start's.
_NEAR = 0.1
# Rounding leaves up to so many ulps of a rate in the totals that it conserves.
_ROUNDING = 1e3


class Settling(NamedTuple):
    system: System
    t: Array
    start: Array
    is_steady: Scalar = True  # If not, the derivative is the start's or the path's as it is.
    # Given whether it is wanted, the end of the path from `start`. Without one, the start is that end.
    path: Callable[[Scalar], Array] | None = None
    has_effects: Scalar = False  # Whether anything but the field changes the state on that path.


@jax.custom_jvp
def settled(y: Array, settling: Settling) -> Array:
    """`y`, with the derivatives of the steady state that it is at or near."""
    return y


def _finished(y: Array, settling: Settling) -> tuple[Finish, Scalar]:
    """Also whether that found a steady state."""
    system, reach = settling.system.for_derivatives(), _NEAR * jnp.maximum(largest(y), largest(settling.start))
    least = system.tolerances((settling.t, y))

    def is_near(relaxed: Relaxed) -> Scalar:
        has_converged = (relaxed.last <= 1) | jnp.all(abs(relaxed.first) <= least)
        return has_converged & jnp.all(abs(relaxed.y - y) <= jnp.maximum(reach, least))

    found = finish(system, settling.t, y, is_near)
    return found, settling.is_steady & is_near(found.relaxed)


def _left_over(relaxation: Relaxation) -> tuple[Scalar, Scalar]:
    """Whether the corrections leave anything of a change in the state, and whether they leave any of a slow mode."""
    (system, jacobian, _), scales = relaxation.matrix, relaxation.scales

    def corrected(_: Scalar, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        change = relaxation.correction(system.times(jacobian, carry[0]))
        return carry[0] + change, change

    left, last = count(_CORRECTIONS + 1, corrected, (scales * scattered(scales, 0.6), scales))
    return ~(relaxation.size(left) < system.traits.eps**0.6), ~(relaxation.size(last) < system.traits.eps**0.6)


def _conserves(found: Finish, settling: Settling, is_moved: PyTree) -> Scalar:
    """Whether the modes that do not decay are conserved at other states too, and as the flagged parameters move."""
    relaxation, y, start = found.relaxation, found.relaxed.y, settling.start
    system, scales, eps = relaxation.matrix.system, relaxation.scales, settling.system.traits.eps
    parameters = pick(settling.system, is_moved)
    direction = [scattered(x, 1.7 + i) * jnp.where(x == 0, 1, x) for i, x in enumerate(parameters)]

    def is_kept(rate: Array, terms: Array) -> Scalar:
        noises = (relaxation.size(relaxation.conserved(x)) for x in (terms, terms * scattered(terms, 0.9)))
        return relaxation.size(relaxation.conserved(rate)) <= _ROUNDING * eps * jnp.maximum(*noises)

    def rates(state: Array) -> tuple[Array, Array]:
        def field(*chosen: Array) -> Array:
            return put(settling.system, is_moved, chosen)(settling.t, state)

        if not parameters:
            return field(), jnp.zeros_like(state)
        if system.traits.automatic == "reverse":
            value, pull = jax.vjp(field, *parameters)
            return value, jax.vjp(pull, value)[1](tuple(direction))[0]
        return jax.jvp(field, parameters, direction)

    def at_probe(holds: Scalar, probe: Array) -> Scalar:
        both, terms = jnp.stack(rates(probe)), relaxation.terms(scales)
        return fold(lambda holds, rate: holds & is_kept(rate, terms + abs(rate)), holds, both)

    # The probes lie beside the start and beside the middle of the way, with no component zero or of another sign.
    centres, spread = jnp.stack([start, (start + y) / 2]), 0.1 * abs(scattered(y, 0.35))
    probes = centres + jnp.where(centres < 0, -spread, spread) * jnp.maximum(abs(centres), 0.1 * scales)
    has_stayed = relaxation.size(relaxation.conserved(system.mass_times(y - start))) <= eps**0.25
    return fold(at_probe, has_stayed & jnp.logical_not(settling.has_effects), probes)


def _corrected(found: Finish, settles: Scalar, is_path_needed: Scalar, settling: Settling) -> Array:
    """Its value is of no use. Each correction brings its derivatives nearer to those of the steady state."""
    system, t, earlier, _, path, _ = settling
    if path is not None:
        earlier = branch(is_path_needed, lambda: path(is_path_needed), lambda: settling.start)

    def corrected() -> Array:
        def step(y: Array, _: Array) -> Array:
            return with_tangent_of(y + found.relaxation.correction(system(stop_gradient(t), y)), found.relaxed.y)

        return fold(step, with_tangent_of(earlier, found.relaxed.y), np.arange(_CORRECTIONS))

    return branch(settles, corrected, lambda: earlier)


@functools.partial(settled.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (y, settling), fixed = primals, stop_gradient(primals)
    is_moved = jax.tree.map(lambda x: not isinstance(x, SymbolicZero), tangents[1])
    if not any(jax.tree.leaves(is_moved)):
        return settled(*primals), zeros_of(avals_of(y))
    found, settles = _finished(*fixed)
    is_path_needed = ~settles
    if settling.path is not None:
        keeps_any, is_slow = _left_over(found.relaxation)
        is_path_needed |= is_slow
        may_conserve = keeps_any & ~is_path_needed
        is_path_needed = when(may_conserve, lambda _: ~_conserves(found, fixed[1], is_moved.system), is_path_needed)

    def of_moved(*chosen: Array) -> Array:
        return _corrected(found, settles, is_path_needed, put(settling, is_moved, chosen))

    return settled(*primals), jax.jvp(of_moved, pick(settling, is_moved), pick(tangents[1], is_moved))[1]
