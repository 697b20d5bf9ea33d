"""Whether the modes of a steady state that do not decay are conserved totals, and how those depend on the parameters.

A total is w(p) · M y, where w(p) · f(y, p) = 0 at every state. As w · J = 0 too, δw · J v = −w · δJ v for any v. That
gives the change in w wherever it is needed, with no w ever formed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..._core.random import scattered
from ..._core.trees import pick, put, stop_gradient
from ..._core.types import Leaves, PyTree, Scalar
from ..._linalg.jacobian import jacobian_times
from ..._tracing.flow import count, fold
from ..system import System
from .relaxation import CORRECTIONS, Relaxation

# Rounding leaves up to so many ulps of a rate in the totals that it conserves.
_ROUNDING = 1e3


class Totals(NamedTuple):
    """Between a `start` and the steady state `y`, with no derivative."""

    relaxation: Relaxation
    t: Array
    start: Array
    y: Array
    has_fixed_weights: bool  # Whether w is not to depend on the parameters, which spares a second derivative.

    def left_over(self) -> tuple[Scalar, Scalar]:
        """Whether the corrections leave anything of a change in the state, and whether any of that is a slow mode."""
        relaxation = self.relaxation
        (system, jacobian, _), scales = relaxation.matrix, relaxation.scales

        def corrected(_: Scalar, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            change = relaxation.correction(system.times(jacobian, carry[0]))
            return carry[0] + change, change

        left, last = count(CORRECTIONS + 1, corrected, (scales * scattered(scales, 0.6), scales))
        return ~(relaxation.size(left) < system.traits.eps**0.6), ~(relaxation.size(last) < system.traits.eps**0.6)

    def _preimage(self, rate: Array) -> Array:
        """A v with J v = `rate`."""
        system, jacobian, _ = self.relaxation.matrix
        return count(
            CORRECTIONS, lambda _, v: v + self.relaxation.correction(system.times(jacobian, v) - rate), 0 * rate
        )

    def _is_kept(self, rate: Array, terms: Array) -> Scalar:
        relaxation = self.relaxation
        noises = (relaxation.size(relaxation.conserved(x)) for x in (terms, terms * scattered(terms, 0.9)))
        eps = relaxation.matrix.system.traits.eps
        return relaxation.size(relaxation.conserved(rate)) <= _ROUNDING * eps * jnp.maximum(*noises)

    def _holds_at(self, field: Callable[[Array, Array], Array], is_moved: PyTree, probe: Array) -> Scalar:
        mode, rate = self.relaxation.matrix.system.traits.automatic, field(self.t, probe)
        v = jnp.zeros_like(rate) if self.has_fixed_weights else self._preimage(rate)

        def unexplained(*parameters: Array) -> Array:
            own = put(field, is_moved, parameters)
            along = 0 if self.has_fixed_weights else jacobian_times(mode, lambda y: own(self.t, y), self.y, v, v)
            return own(self.t, probe) - along

        rates = jnp.stack([rate, *_change(unexplained, pick(field, is_moved), mode)])
        terms = self.relaxation.terms(self.relaxation.scales + abs(v))
        return fold(lambda holds, rate: holds & self._is_kept(rate, terms + abs(rate)), jnp.array(True), rates)

    def are_conserved(self, field: Callable[[Array, Array], Array], is_moved: PyTree) -> Scalar:
        """By the solve, and by the `field` at two other states, also as its flagged leaves move."""
        relaxation, start, y = self.relaxation, self.start, self.y
        system, centres = relaxation.matrix.system, jnp.stack([start, (start + y) / 2])
        # No component of a probe is zero, or of another sign.
        spread = 0.1 * abs(scattered(y, 0.35)) * jnp.maximum(abs(centres), 0.1 * relaxation.scales)
        probes = centres + jnp.where(centres < 0, -spread, spread)
        has_stayed = relaxation.size(relaxation.conserved(system.mass_times(y - start))) <= system.traits.eps**0.25
        return fold(lambda holds, probe: holds & self._holds_at(field, is_moved, probe), has_stayed, probes)

    def shift(self, system: System) -> Array:
        """About zero, with the derivative that the totals' weights add to that of the start."""
        way, relaxation = self.y - self.start, self.relaxation
        if self.has_fixed_weights:
            return jnp.zeros_like(way)
        v = self._preimage(stop_gradient(system).mass_times(way))
        change = system.directional((self.t, self.y), v) - system.mass_times(way)
        return relaxation.with_totals(change)


def _change(fn: Callable[..., Array], parameters: Leaves, mode: Any) -> list[Array]:
    """Its derivative along some direction, if it has any parameters."""
    if not parameters:
        return []
    direction = [scattered(x, 1.7 + i) * jnp.where(x == 0, 1, x) for i, x in enumerate(parameters)]
    if mode != "reverse":
        return [jax.jvp(fn, parameters, direction)[1]]
    value, pull = jax.vjp(fn, *parameters)
    return [jax.vjp(pull, value)[1](tuple(direction))[0]]
