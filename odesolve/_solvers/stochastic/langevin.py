"""Methods for underdamped Langevin dynamics, which solve the friction and the noise exactly.

They come from Foster, Lyons and Oberhauser, "The shifted ODE method for underdamped Langevin MCMC" (2021), and from
Scott, O'Kane, Jelinčič and Foster, "Underdamped Langevin MCMC with third order convergence" (2025).
"""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ..._core.results import RESULTS
from ..._core.trees import any_of, as_inexact, cast, horner
from ..._core.types import PyTree, Scalar
from ..._paths.levy import AbstractSpaceTimeLevyArea, AbstractSpaceTimeTimeLevyArea
from ..._terms.base import MultiTerm
from ..._terms.directed import undirect
from ..._terms.langevin import (
    UnderdampedLangevinDiffusionTerm,
    UnderdampedLangevinDriftTerm,
    noise_like,
    per_leaf,
    position_and_velocity,
)
from ..._tracing.flow import branch
from ..base import AbstractAdaptiveSolver, AbstractStratonovichSolver
from ..simple import Stepped, stepped
from .parts import AbstractSplitSolver

# From positions to ∇f there, each as a list of leaves.
Gradient = Callable[[list[Array]], list[Array]]


def _phis(z: Array) -> list[Array]:
    """φ₀ to φ₄ at `z`, where φₖ = Σ zʲ / (j + k)!. The recurrence between them is stable downwards only near zero."""
    is_small = abs(z) < 1
    near, far = jnp.where(is_small, z, 0), jnp.where(is_small, -1, z)
    down, up = [horner([1 / math.factorial(j + 4) for j in range(16)], near)], [jnp.exp(far)]
    for k in range(4):
        down.insert(0, 1 / math.factorial(3 - k) + near * down[0])
        up.append((up[-1] - 1 / math.factorial(k)) / far)
    return [jnp.where(is_small, a, b) for a, b in zip(down, up, strict=True)]


class _Leaf(NamedTuple):
    """One leaf of the state at the start of a step. W, H and K are multiplied by √(2γu)."""

    x: Array
    v: Array
    gamma: Array
    u: Array
    h: Array
    W: Array
    H: Array
    K: Array | float

    def phi(self, k: int, part: float = 1.0) -> Array:
        """The k-fold integral of the decay over a `part` of the step, in units of the step."""
        return part**k * _phis(-part * self.gamma * self.h)[k]

    def free(self) -> tuple[Array, Array]:
        """The end of the step if there were no potential, and the noise were the quadratic with these moments."""

        def response(k: int) -> Array:
            a, b, c = (self.phi(k + i) for i in range(3))
            return self.v * self.phi(k - 1) + a * self.W + 6 * (a - 2 * b) * self.H + 60 * (a - 6 * b + 12 * c) * self.K

        return self.x + self.h * response(2), response(1)

    def shifted(self, k: int, part: float) -> Array:
        """Likewise the velocity (k = 1) or its integral (2), for noise that jumps, rises evenly and jumps again."""
        return self.phi(k - 1, part) * (self.v + self.H + 6 * self.K) + self.phi(k, part) * (self.W - 12 * self.K)


class AbstractFosterLangevinSRK(AbstractSplitSolver, AbstractStratonovichSolver):
    """A method for `MultiTerm(UnderdampedLangevinDriftTerm(...), UnderdampedLangevinDiffusionTerm(...))`.

    `taylor_threshold` has no effect: the coefficients have full precision for any friction and step.
    """

    term_structure: ClassVar[PyTree] = MultiTerm[tuple[UnderdampedLangevinDriftTerm, UnderdampedLangevinDiffusionTerm]]
    minimal_levy_area: eqx.AbstractClassVar[type]
    taylor_threshold: eqx.AbstractVar[Scalar]
    _reuses_gradient: ClassVar[bool] = True

    @abc.abstractmethod
    def _advance(self, leaves: list[_Leaf], first: Any, gradient: Gradient) -> tuple[Any, Any, Any, Any]:
        """The positions, the velocities, the last gradient and the velocities' error, given the `first` gradient."""

    def init(self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree) -> PyTree:
        """∇f at the start, if the method reuses each step's last one."""
        x, _ = position_and_velocity(y0)
        return _gradient_of(terms)(jax.tree.map(as_inexact, x), args) if self._reuses_gradient else None

    def step(
        self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree, solver_state: PyTree, made_jump: Scalar
    ) -> Stepped:
        _, diffusion, h = self._parts(terms, t0, t1)
        area = self._levy_area(diffusion, t0, t1, self.minimal_levy_area)
        x, v = jax.tree.map(as_inexact, position_and_velocity(y0))
        stated = [
            [per_leaf(name, getattr(term, name), x) for name in ("gamma", "u")] for term in undirect(terms)[0].terms
        ]
        names = "WHK" if issubclass(self.minimal_levy_area, AbstractSpaceTimeTimeLevyArea) else "WH"
        parts = x, v, *stated[0], *(noise_like(getattr(area, name), x) for name in names)
        leaves = [_leaf(h, *values) for values in zip(*map(jax.tree.leaves, parts), strict=True)]
        unflatten, gradient = jax.tree.structure(x).unflatten, _gradient_of(terms)
        first = branch(made_jump, lambda: self.init(terms, t0, t1, y0, args), lambda: solver_state)
        found = self._advance(leaves, jax.tree.leaves(first), lambda x: jax.tree.leaves(gradient(unflatten(x), args)))
        x1, v1, last, error = (None if part is None else unflatten(part) for part in found)
        error = None if error is None else (jax.tree.map(jnp.zeros_like, x), error)
        differ = any_of(jnp.any(a != b) for a, b in zip(*map(jax.tree.leaves, stated), strict=True))
        result = RESULTS.where(differ, RESULTS.invalid_langevin_terms, RESULTS.successful)
        return *stepped(y0, (x1, v1), error, last)[:4], result


def _gradient_of(terms: PyTree) -> Callable[[PyTree, PyTree], PyTree]:
    plain, _, tally = undirect(terms)

    def gradient(x: PyTree, args: PyTree) -> PyTree:
        if tally is not None:
            tally.calls += 1
        return plain.terms[0]._gradient(x, args)

    return gradient


def _leaf(h: Scalar, x: Array, v: Array, gamma: Array, u: Array, *noise: Array) -> _Leaf:
    w, space_time, *rest = (jnp.sqrt(2 * gamma * u) * part for part in noise)
    return _Leaf(x, v, gamma, u, cast(h, x.dtype), w, space_time, rest[0] if rest else 0.0)


class ALIGN(AbstractFosterLangevinSRK, AbstractAdaptiveSolver):
    """For Langevin dynamics: strong order 2, one gradient a step, and an error estimate. Choose it for adaptive steps.

    It needs `levy_area=SpaceTimeLevyArea`.
    """

    minimal_levy_area: ClassVar[type] = AbstractSpaceTimeLevyArea
    taylor_threshold: Scalar = eqx.field(default=0.1, static=True)

    def order(self, terms: PyTree) -> int:
        return 2

    def strong_order(self, terms: PyTree) -> float:
        return 2.0

    def _advance(self, leaves: list[_Leaf], first: Any, gradient: Gradient) -> tuple[Any, Any, Any, Any]:
        x1 = [s.free()[0] - s.u * s.h**2 * s.phi(2) * f0 for s, f0 in zip(leaves, first, strict=True)]
        last = gradient(x1)
        error = [-s.u * s.h * s.phi(2) * (f1 - f0) for s, f0, f1 in zip(leaves, first, last, strict=True)]
        v1 = [s.free()[1] - s.u * s.h * s.phi(1) * f0 + e for s, f0, e in zip(leaves, first, error, strict=True)]
        return x1, v1, last, error


class _AbstractThirdOrder(AbstractFosterLangevinSRK):
    minimal_levy_area: ClassVar[type] = AbstractSpaceTimeTimeLevyArea
    taylor_threshold: Scalar = eqx.field(default=0.1, static=True)

    def order(self, terms: PyTree) -> int:
        return 3

    def strong_order(self, terms: PyTree) -> float:
        return 3.0


class ShOULD(_AbstractThirdOrder):
    """For Langevin dynamics: strong order 3 and two gradients a step, by Simpson's rule. It has no error estimate.

    It needs `levy_area=SpaceTimeTimeLevyArea`. It costs the same as `QUICSORT`, and is about as accurate.
    """

    def _advance(self, leaves: list[_Leaf], first: Any, gradient: Gradient) -> tuple[Any, Any, Any, Any]:
        rows = list(zip(leaves, first, strict=True))
        middle = gradient([s.x + s.h * (s.shifted(2, 0.5) - s.u * s.h * s.phi(2, 0.5) * f0) for s, f0 in rows])
        x1 = [s.free()[0] - s.u * s.h**2 * s.phi(2) * (f0 + 2 * f) / 3 for (s, f0), f in zip(rows, middle, strict=True)]
        last = gradient(x1)
        v1 = [
            s.free()[1] - s.u * s.h * (s.phi(0) * f0 + 4 * s.phi(0, 0.5) * f + f1) / 6
            for (s, f0), f, f1 in zip(rows, middle, last, strict=True)
        ]
        return x1, v1, last, None


class QUICSORT(_AbstractThirdOrder):
    """For Langevin dynamics: strong order 3 and two gradients a step, at Gauss's points. The first to try for sampling.

    It needs `levy_area=SpaceTimeTimeLevyArea`, and has no error estimate.

    Example:
        >>> import jax
        >>> import odesolve as ode
        >>> def sample(key):
        ...     path = ode.UnsafeBrownianPath((), key, ode.SpaceTimeTimeLevyArea)
        ...     drift = ode.UnderdampedLangevinDriftTerm(1.0, 1.0, lambda x, args: x - 3)
        ...     terms = ode.MultiTerm(drift, ode.UnderdampedLangevinDiffusionTerm(1.0, 1.0, path))
        ...     return ode.diffeqsolve(terms, ode.QUICSORT(), 0, 20, 0.5, (0.0, 0.0)).ys[0]
        >>> positions = jax.vmap(sample)(jax.random.split(jax.random.key(0), 10_000))
        >>> round(float(positions.mean()), 1), round(float(positions.std()), 1)
        (3.0, 1.0)
    """

    _reuses_gradient: ClassVar[bool] = False

    def _advance(self, leaves: list[_Leaf], first: Any, gradient: Gradient) -> tuple[Any, Any, Any, Any]:
        early, late = 0.5 - math.sqrt(3) / 6, 0.5 + math.sqrt(3) / 6
        rows = list(zip(leaves, gradient([s.x + s.h * s.shifted(2, early) for s in leaves]), strict=True))
        second = gradient([s.x + s.h * (s.shifted(2, late) - s.u * s.h * s.phi(1, 1 / 3) * f) for s, f in rows])

        def ending(k: int) -> list[Array]:
            return [
                s.shifted(k, 1.0) - s.u * s.h * (s.phi(k - 1, late) * f + s.phi(k - 1, early) * g) / 2
                for (s, f), g in zip(rows, second, strict=True)
            ]

        x1 = [s.x + s.h * change for s, change in zip(leaves, ending(2), strict=True)]
        return x1, [v - s.H + 6 * s.K for s, v in zip(leaves, ending(1), strict=True)], None, None
