"""What the methods that solve nonlinear equations share."""

import abc
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._core.results import SUCCESS
from ..._core.times import eps
from ..._core.trees import cast
from ..._core.types import Packed, PyTree, Scalar
from ..._linalg.choice import LARGEST_ALWAYS_DENSE
from ..._linalg.implicit import linear_solve, oriented, root_of
from ..._linalg.krylov import Linear
from ..._linalg.newton import Equations, Policy
from ..._linalg.pencil import Effort
from ..._linalg.refine import Refinement, refined
from ..._system.system import System
from ..._tracing.flow import when
from ..method import Interval, Trial
from .base import Cache, StiffMethod

# Below this cost, a Jacobian is renewed more often in any case.
_CHEAP = 8
# A correction of this fraction of the user's tolerance does no harm, whether or not the iteration converges.
NEGLIGIBLE = 0.03
# The sweep keeps a Jacobian for so many steps, and its factors over this relative change of τ.
_AID_LIFE, _AID_SLACK = 16, 0.2
# How much less exactly the linear systems of a rough derivative are solved.
_ROUGHER = 30
ROUGH = Effort(0.01, 10)


class ReusedFactors(NamedTuple):
    """Factors for a nearby point and step length, with which a derivative's linear systems are solved by iteration."""

    jacobian: PyTree
    factors: PyTree
    tau: Array
    life: Scalar  # The steps that the Jacobian is still to serve.
    reduction: Array  # Of the error, in each solve.

    def refinement(self, tau: Array, solve: Linear) -> Linear:
        """Corrected for the ratio of the step lengths, as in Newton's iteration."""
        return lambda b: 2 * self.tau / (self.tau + tau) * solve(b)


class Stage(NamedTuple):
    """The equation M (z + offset) = h f(t, base + γz) for z."""

    system: System
    t: Array
    base: Array
    offset: Scalar
    h: Array
    gamma: Scalar

    def state(self, z: Array) -> Array:
        return self.base + self.gamma * z

    def reaching(self, y: Array) -> Array:
        """The z whose state is `y`, unless the stage is explicit."""
        return (y - self.base) / jnp.where(self.gamma == 0, 1, self.gamma)

    def residual(self, z: Array) -> Array:
        return self.system.mass_times(z + self.offset) - self.h * self.system(self.t, self.state(z))

    def differentiable(self, root: Array, reused: ReusedFactors | None) -> Array:
        return root_of(_residual, _solve, root, (self, reused))


def _residual(z: Array, pair: tuple[Stage, ReusedFactors | None]) -> Array:
    return pair[0].residual(z)


def _solve(z: Array, pair: tuple[Stage, ReusedFactors | None], b: Array) -> Array:
    stage, reused = pair
    system, point, tau = stage.system.for_derivatives(), (stage.t, stage.state(z)), stage.gamma * stage.h
    if reused is None:
        return system.solve_linearised(*point, tau, b)
    times = jax.linearize(functools.partial(system, stage.t), point[1])[1]

    def operator(v: Array) -> Array:
        return system.mass_times(v) - tau * times(v)

    def iterate(b: Array, transposed: bool) -> Array:
        def exact(b: Array) -> Array:
            return system.solve(system.factor(system.jacobian(*point), tau), b, transposed=transposed)

        nearby = reused.refinement(tau, lambda b: system.solve(reused.factors, b, ROUGH, transposed))
        how = Refinement(oriented(operator, b, transposed), nearby, exact, system.scales(point))
        return refined(how, b, reused.reduction, transposed)

    return linear_solve(operator, b, iterate)


def opposes(change: Array, residual: Array) -> Scalar:
    """Whether a component has clearly moved one way, while the field at its end drives it the other.

    The `residual` is the `change` of the state less what the field gives.
    """
    is_clear = abs(change) > 0.1 * jnp.max(abs(change))
    return jnp.any(is_clear & (residual / change > 1))


class IteratingMethod(StiffMethod):
    largest_afresh = LARGEST_ALWAYS_DENSE  # Up to this size, a derivative factorises anew in every step.

    @property
    def _is_aided(self) -> bool:
        traits = self.system.traits
        is_dear = self.flat.size > self.largest_afresh and traits.pencil.cost > 0
        return is_dear and self.is_adaptive and self.equation.has_field and traits.has_both_modes

    @property
    def reduction(self) -> Array:
        """How far the linear systems of a derivative are solved."""
        return jnp.clip(0.1 * jnp.min(self.system.rtol), self.flat.eps**0.7, 1e-4)

    def reusable(self, cache: Cache, is_rough: bool) -> ReusedFactors | None:
        reduction = self.reduction * (_ROUGHER if is_rough else 1)
        return ReusedFactors(*cache.reuse[:3], jnp.int32(0), reduction) if self._is_aided else None

    @abc.abstractmethod
    def linearised_at(self, step: Interval, y0: Array, memory: PyTree, choice: PyTree) -> tuple[Array, Array, Array]:
        """A time and a state in a recorded step, and its τ."""

    def renewed(
        self, step: Interval, y0: Packed, memory: PyTree, choice: PyTree, reused: ReusedFactors
    ) -> ReusedFactors:
        (t, y, tau), system = (
            self.linearised_at(step, self.flat.ravel(y0), memory, choice),
            self.system.for_derivatives(),
        )
        is_outdated = reused.life <= 0

        def refactored(old: ReusedFactors) -> ReusedFactors:
            jacobian = when(is_outdated, lambda _: system.jacobian(t, y), old.jacobian)
            return old._replace(jacobian=jacobian, factors=self.factors(system, jacobian, tau), tau=tau)

        new = when(is_outdated | ~(abs(tau - reused.tau) <= _AID_SLACK * reused.tau), refactored, reused)
        life = jnp.where(step.after_jump, 0, jnp.where(is_outdated, _AID_LIFE, reused.life) - 1)
        return new._replace(life=cast(life, np.int32), reduction=self.reduction)

    def replay(self, step: Interval, y0: Packed, memory: PyTree, choice: PyTree) -> Trial:
        return self.replay_reusing(step, y0, memory, choice, None)

    @property
    def lifetime(self) -> float:  # type: ignore[override]
        cost = self.system.traits.pencil.cost
        return 1 if cost == 0 else 20 if cost < _CHEAP else 50

    def is_trapped(self, cache: Cache) -> Scalar:
        """Whether to suspect that a DAE has strayed from its constraints, where no shorter step can help."""
        return self.dynamics.is_constrained and cache.failures >= 2

    def trusts_predictor(self, step: Interval, cache: Cache) -> Scalar:
        """Otherwise the iteration starts from the step's first state.

        An extrapolation may be wild in a step that cannot be rejected, or in a first one that the spacing of floats
        kept from being shorter. One that has failed twice may lie where the field is NaN.
        """
        is_forced = (cache.length == 0) & (step.length <= 64 * eps(step.t0) * abs(step.t0))
        return self.is_adaptive and ~is_forced & (cache.failures < 2)

    def policy(self, cache: Cache, tolerance: Scalar, iterations: int, usual: int, solves: int) -> Policy:
        """For a method with this many `solves` of linear systems in a typical step."""
        cost = self.system.traits.pencil.cost
        slack = 0.0 if cost == 0 else 0.02 if cost < solves else 0.3 if cost < 30 * solves else 0.5
        persistent = not self.is_adaptive or self.is_trapped(cache)
        noise = NEGLIGIBLE if self.is_adaptive else self.constant_step_noise()
        return Policy(
            tolerance,
            noise,
            iterations,
            slack,
            usual,
            max(2 * cost, 10),
            persistent,
            not self.dynamics.counts_algebraic,
        )

    def constant_step_noise(self) -> Scalar:
        """Half the digits, in units of the tight tolerance: such a step has no shorter one to fall back on."""
        return self.flat.eps**-0.15

    def factors(self, system: System, jacobian: PyTree, tau: Array) -> PyTree:
        return system.factor(jacobian, tau)

    def equations(self, stage: Stage, y0: Array, latest: Array) -> Equations:
        """`latest` is the last state that has converged."""
        system, tau = stage.system, stage.gamma * stage.h
        return Equations(
            lambda z: system.jacobian(stage.t, stage.state(z)),
            lambda jacobian: system.factor(jacobian, tau),
            lambda factors, z: -system.solve(factors, stage.residual(z), self.effort(0.01)),
            lambda correction, z: self.newton_size(correction, y0, stage.state(z + correction)),
            tau,
            stage.reaching(latest),
            None if self.is_adaptive else lambda z: opposes(system.mass_times(z + stage.offset), stage.residual(z)),
        )

    def newton_size(self, v: Array, y0: Array, y1: Array) -> Scalar:
        return self.size(v, y0, y1)

    def rounding(self, y0: Array) -> Scalar:
        return self.newton_size(4 * self.flat.eps * y0, y0, y0)

    def concluded(self, trial: Trial, code: Scalar, choice: PyTree) -> Trial:
        """A step whose iteration failed has an infinite error, so a controller shortens it."""
        error = trial.error and [jnp.where(code == SUCCESS, x, np.array(np.inf, x.dtype)) for x in trial.error]
        return trial._replace(error=error, code=code, choice=choice)
