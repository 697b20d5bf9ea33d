"""What the methods that solve nonlinear equations share."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._core.results import SUCCESS
from ..._core.times import eps
from ..._core.types import PyTree, Scalar
from ..._linalg.implicit import root_of
from ..._linalg.newton import Equations, Policy
from ..._terms.system import System
from ..method import Interval, Trial
from .base import Cache, StiffMethod

# Below this cost, a Jacobian is renewed more often in any case.
_CHEAP = 8
# A correction of this fraction of the user's tolerance does no harm, whether or not the iteration converges.
NEGLIGIBLE = 0.03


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

    def differentiable(self, root: Array) -> Array:
        return root_of(_residual, _solve, root, self)


def _residual(z: Array, stage: Stage) -> Array:
    return stage.residual(z)


def _solve(z: Array, stage: Stage, b: Array) -> Array:
    return stage.system.solve_linearised(stage.t, stage.state(z), stage.gamma * stage.h, b)


class IteratingMethod(StiffMethod):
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
            tolerance, noise, iterations, slack, usual, max(2 * cost, 10), persistent, not self.dynamics.is_constrained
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
        )

    def newton_size(self, v: Array, y0: Array, y1: Array) -> Scalar:
        return self.size(v, y0, y1)

    def rounding(self, y0: Array) -> Scalar:
        return self.newton_size(4 * self.flat.eps * y0, y0, y0)

    def concluded(self, trial: Trial, code: Scalar, choice: PyTree) -> Trial:
        """A step whose iteration failed has an infinite error, so a controller shortens it."""
        error = trial.error and [jnp.where(code == SUCCESS, x, np.array(np.inf, x.dtype)) for x in trial.error]
        return trial._replace(error=error, code=code, choice=choice)
