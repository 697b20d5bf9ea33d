"""Newton's iteration with a Jacobian and factors that are kept for as long as they serve.

It stops on its estimated rate of convergence: Hairer and Wanner, Solving ODEs II (1996), section IV.8.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.results import RESULTS, SUCCESS, code_of
from .._core.trees import cast, select
from .._core.types import PyTree, Scalar
from .._tracing.flow import repeat, when

_MOST_PERSISTENT_ITERATIONS = 60


class Tally(NamedTuple):
    jacobians: Scalar = np.int32(0)
    factorisations: Scalar = np.int32(0)
    iterations: Scalar = np.int32(0)


class Reuse(NamedTuple):
    """What one solve leaves for the next."""

    jacobian: PyTree
    factors: PyTree
    tau: Scalar  # The factors are those of M − τJ.
    rate: Scalar  # Of the last iteration that measured one with these factors; 1 if none has.
    age: Scalar  # The Jacobian is renewed when this reaches 1.


class Equations(NamedTuple):
    jacobian: Callable[[Array], PyTree]  # At an iterate.
    factor: Callable[[PyTree], PyTree]  # From a Jacobian, for `tau`.
    correction: Callable[[PyTree, Array], Array]  # From factors and an iterate.
    size: Callable[[Array, Array], Scalar]  # Of a correction to an iterate, where 1 is the error tolerance.
    tau: Scalar
    # Where a Jacobian is first taken: at a state known to be good. One from a wild guess can be so large that every
    # correction is tiny, and the iteration seems to converge.
    anchor: Array
    # Whether an iterate is far from any root, whatever its corrections say. Only a step that cannot be rejected asks.
    is_false: Callable[[Array], Scalar] | None = None


@dataclass(frozen=True)
class Policy:
    """When to stop, and when to renew.

    Attributes:
        tolerance: The error that may remain, as a fraction of the error tolerance.
        noise: Corrections this small that a new Jacobian does not shrink are taken for rounding errors.
        iterations: The most that one Jacobian gets.
        slack: The relative change of τ that old factors may bridge.
        usual: The iterations that a solve takes with a new Jacobian.
        cost: What a new Jacobian costs, in iterations. It is bought once as many have been wasted.
        persistent: Whether to renew the Jacobian again and again, since a shorter step is no cure.
        trusting: Whether the last solve's rate may vouch for a first iteration.
    """

    tolerance: Scalar
    noise: Scalar
    iterations: int
    slack: float
    usual: int
    cost: float
    persistent: Scalar
    trusting: bool


class _Iteration(NamedTuple):
    z: Array
    reuse: Reuse
    tally: Tally
    k: Scalar  # Iterations since the start, or since the Jacobian was renewed.
    total: Scalar
    last_size: Scalar
    renewed: Scalar  # Whether the Jacobian comes from this solve.
    converged: Scalar
    running: Scalar


def refresh(equations: Equations, slack: float, z: Array, reuse: Reuse, tally: Tally) -> tuple[Reuse, Tally]:
    """Renew the Jacobian if it is outdated, and the factors if the Jacobian is new or τ has moved too far."""
    outdated, tau = reuse.age >= 1, equations.tau

    def refactor(old: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        jacobian = when(outdated, lambda _: equations.jacobian(z), old[0])
        return jacobian, equations.factor(jacobian)

    due = outdated | ~(abs(tau - reuse.tau) <= slack * reuse.tau)
    new = Reuse(
        *when(due, refactor, (reuse.jacobian, reuse.factors)),
        jnp.where(due, tau, reuse.tau),
        jnp.where(due, 1, reuse.rate),
        jnp.where(outdated, 0, reuse.age),
    )
    return new, Tally(
        tally.jacobians + cast(outdated, np.int32), tally.factorisations + cast(due, np.int32), tally.iterations
    )


def _iterate(equations: Equations, policy: Policy, guess: Array, floor: Scalar, state: _Iteration) -> _Iteration:
    renewed = state.renewed | (state.reuse.age >= 1)
    point = select(state.renewed, state.z, equations.anchor)
    reuse, tally = refresh(equations, policy.slack, point, state.reuse, state.tally)
    # Factors for another τ give corrections that are right if not stiff, and too large by τ / τ_old if stiff.
    drift = jnp.where(reuse.tau > 0, (reuse.tau - equations.tau) / (reuse.tau + equations.tau), 0)
    correction = (1 + drift) * equations.correction(reuse.factors, state.z)
    size = cast(equations.size(correction, state.z), drift.dtype)

    measured = state.k > 0
    rate = jnp.where(measured, size / state.last_size, jnp.maximum(reuse.rate, abs(drift)))
    remaining = size * jnp.where(measured | (rate < 0.5), rate / (1 - rate), 1)
    tolerance = jnp.maximum(policy.tolerance, floor)
    left = cast(policy.iterations - 1 - state.k, np.float32)
    hoped = remaining * cast(cast(rate, np.float32) ** left, rate.dtype)
    on_course = select(policy.persistent, rate < 0.25, (rate < 0.9) & (hoped <= tolerance))
    converged = ((remaining <= tolerance) & (~measured | (rate < 1))) | (size <= floor)
    converged |= renewed & measured & ~on_course & (size <= policy.noise)
    stuck = ~converged & ((measured & ~on_course) | ~(size < np.inf))

    retry = stuck & (~renewed | (measured & policy.persistent))
    z = select(retry, select(renewed, state.z, guess), state.z + correction)
    reuse = reuse._replace(rate=jnp.where(measured, rate, reuse.rate), age=jnp.where(stuck, 1, reuse.age))
    running = ~converged & (retry | ~stuck) & (state.total < _MOST_PERSISTENT_ITERATIONS)
    k, tally = jnp.where(retry, 0, state.k + 1), tally._replace(iterations=tally.iterations + 1)
    return _Iteration(z, reuse, tally, k, state.total + 1, size, renewed, converged, running)


def _outcome(end: _Iteration) -> Array:
    """A first correction that is not finite, even with a new Jacobian, is the field's fault. A later one diverged."""
    never_began = (end.total <= 2) & (end.k == 1) & ~(end.last_size < np.inf)
    failure = jnp.where(never_began, code_of(RESULTS.nonfinite), code_of(RESULTS.nonlinear_divergence))
    return jnp.where(end.converged, SUCCESS, failure)


def newton(
    equations: Equations, policy: Policy, guess: Array, floor: Scalar, reuse: Reuse, tally: Tally, wanted: Scalar = True
) -> tuple[Array, Scalar, Reuse, Tally]:
    """The root, a `RESULTS` code, and `reuse` and `tally` brought up to date. `floor` is the size of rounding.

    If an old Jacobian fails, it starts again with a new one. Unless `wanted`, it fails at once.
    """
    zero, no = jnp.int32(0), jnp.array(False)
    # Each solve trusts the old rate less, so that it is measured again before long.
    reuse = reuse._replace(rate=jnp.minimum(2 * reuse.rate + (0.002 if policy.trusting else 1), 1))
    start = _Iteration(guess, reuse, tally, zero, zero, jnp.ones_like(reuse.tau), no, no, jnp.asarray(wanted))
    end = repeat(lambda state: state.running, lambda state: _iterate(equations, policy, guess, floor, state), start)
    if equations.is_false is not None:  # Corrections also shrink slowly on the way to a minimum that is no root.
        is_slow = end.converged & (end.total > policy.iterations) & (end.reuse.rate > 0.1)
        end = end._replace(converged=when(is_slow, lambda _: ~equations.is_false(end.z), end.converged))  # type: ignore[misc]
    wasted = cast(jnp.maximum(end.k - policy.usual, 0), reuse.age.dtype)
    return end.z, _outcome(end), end.reuse._replace(age=end.reuse.age + wasted / policy.cost), end.tally
