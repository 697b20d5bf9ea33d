"""The derivative of a steady state that ends a solve.

The state may be steady long before its derivative is, as when the solve starts there. So the derivative is that of a
few more implicit Euler steps, each far longer than any time scale. Unlike f(y) = 0 alone, they keep conserved totals.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.norms import largest
from .._core.random import scattered
from .._core.trees import cast, stop_gradient
from .._core.types import Packed, Scalar
from .._linalg.choice import LARGEST_ALWAYS_DENSE, LinearAlgebra
from .._solvers.method import Accuracy, Point
from .._solvers.stiff.base import flat_tolerances
from .._terms.dynamics import Dynamics, StiffDynamics
from .._terms.flat import Flat
from .._terms.linearise import build_system
from .._terms.system import System
from .._tracing.flow import count, fold

_STEPS = 4
# They count only if the last moves the state by less than this share of the first's move.
_CONVERGED = 1e-3


def settled(dynamics: Dynamics, point: Point, is_steady: Scalar) -> Packed:
    """The state at `point`, with the derivative of the steady state if it `is_steady`."""
    flat = Flat(dynamics.equation.layout, dynamics.equation.y0)
    system = dynamics.system if isinstance(dynamics, StiffDynamics) else _explicit_system(dynamics, flat)
    if not system.traits.has_both_modes:
        return point.y
    y = _settled(system.for_derivatives(), stop_gradient(point.t), flat.ravel(point.y), is_steady)
    return list(flat.unravel(y))


def _explicit_system(dynamics: Dynamics, flat: Flat) -> System:
    """An explicit method has solved it, so GMRES needs no preconditioner."""
    algebra = LinearAlgebra(preconditioner=None if flat.size <= LARGEST_ALWAYS_DENSE else lambda *given: given[-1])
    return build_system(dynamics.equation, flat, flat_tolerances(flat, Accuracy()), algebra)


def _stepped(system: System, t: Array, y: Array, h: Array) -> tuple[Array, Array]:
    """The state after the steps, and the size of each."""

    def step(carry: tuple[Array, Array], index: Array) -> tuple[Array, Array]:
        change = system.solve_linearised(t, carry[0], h, h * system(t, carry[0]))
        size = cast(largest(stop_gradient(change)), y.dtype)
        return carry[0] + change, jnp.where(np.arange(_STEPS, dtype=np.int32) == index, size, carry[1])

    return fold(step, (y, jnp.zeros(_STEPS, y.dtype) * h), np.arange(_STEPS, dtype=np.int32))


def _forgets(system: System, t: Array, y: Array, h: Array) -> Scalar:
    """Whether such steps damp every mode, so that nothing is conserved."""
    factors, probe = system.factor(system.jacobian(t, y), h), scattered(y, 0.6)
    return largest(count(_STEPS, lambda _, v: system.solve(factors, system.mass_times(v)), probe)) < _CONVERGED


def _length(system: System, t: Array, y: Array, is_steady: Scalar) -> tuple[Array, Scalar]:
    """Of the steps, and whether they lead to a steady state.

    They are as long as the precision allows, unless something is conserved: rounding would then make it drift.
    """
    fastest = cast(largest(system.directional((t, y), scattered(y, 0.6))), y.dtype)
    shortest, noise = 1 / jnp.where(fastest > 0, fastest, 1), system.traits.eps**0.5
    longest = 0.25 * shortest / system.traits.eps
    h = jnp.where(_forgets(system, t, y, longest), longest, shortest / noise)
    moves = _stepped(system, t, y, h)[1]
    settles = is_steady & (fastest > 0) & (moves[-1] <= _CONVERGED * moves[0] + 10 * noise * cast(largest(y), y.dtype))
    return jnp.where(settles, h, shortest * noise), settles


@jax.custom_jvp
def _settled(system: System, t: Array, y: Array, is_steady: Scalar) -> Array:
    return y


@_settled.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    system, t, y, _ = primals
    h, settles = _length(*stop_gradient(primals))
    change = jax.jvp(lambda system, y: _stepped(system, t, y, h)[0], (system, y), (tangents[0], tangents[2]))[1]
    return _settled(*primals), jnp.where(settles, change, tangents[2])
