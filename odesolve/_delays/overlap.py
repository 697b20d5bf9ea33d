"""Steps of a delay equation. One that is longer than a delay reads its own polynomial, until that settles.

Bellen and Zennaro, Numerical Methods for Delay Differential Equations (2003), call this overlapping.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from .._core.avals import vary, varying_axes, zeros_of
from .._core.results import RESULTS, SUCCESS, first_failure
from .._core.trees import cast, select
from .._core.types import Packed, PyTree, Scalar
from .._linalg.implicit import linear_solve, oriented, root_of
from .._loop.build import strong
from .._paths.sampled import fitted, samples_of, value_at
from .._solvers.method import EVALUATIONS, Accuracy, Dense, Interval, Method, Trial, Work, total
from .._tracing.closure import closure_convert
from .._tracing.flow import branch, repeat
from .lookup import OPEN, Lookup, Row, constant_row, reached

# The most repeats, if a step can be rejected and if it cannot; and those of a derivative's linear system.
_MOST_REPEATS, _MOST_FORCED_REPEATS, _MOST_LINEAR_REPEATS = 10, 100, 200
# A polynomial has settled if it moves by this share of the tolerance.
_SETTLED = 0.1
# Stages lie up to this share of a step beyond its end.
_OVERSHOOT = 0.25
# The last step's polynomial is the first guess for a step that is at most so many times as long.
_LONGEST_GUESS = 3

Take = Callable[[Interval, PyTree], Trial]
"""The inner method's step, given its recorded choice if there is one."""


class Stages(NamedTuple):
    own: PyTree  # The inner method's, completed.
    coefficients: Array


class _Choice(NamedTuple):
    own: PyTree
    of_samples: PyTree
    coefficients: Array  # Those that the step read.
    overlaps: Scalar


class _Repeat(NamedTuple):
    trial: Trial
    count: Scalar
    guess: Array
    change: Array  # Where 1 has settled.
    goes_on: Scalar


class _DelayDense(Dense):
    def __init__(self, inner: Dense) -> None:
        self.inner = inner

    def interpolant(self, step: Interval, y0: Packed, stages: Stages) -> PyTree:
        return self.inner.interpolant(step, y0, stages.own)

    def evaluate(self, step: Interval, interpolant: PyTree, t: Scalar) -> Packed:
        return self.inner.evaluate(step, interpolant, t)

    def info(self, step: Interval, y0: Packed, y1: Packed, stages: Stages) -> dict[str, PyTree]:
        return self.inner.info(step, y0, y1, stages.own)


def row_of(step: Interval, coefficients: Array, order: Scalar = np.int32(0)) -> Row:
    times = jnp.stack([step.t0, step.t1, step.t1 - step.t0, step.t0])
    return Row(times, jnp.asarray(order), coefficients, jnp.zeros_like(coefficients))


def _residual(coefficients: Array, take: Partial) -> Array:
    return coefficients - take(coefficients)[2].coefficients


def _solve(coefficients: Array, take: Partial, b: Array) -> Array:
    """By the iteration that found the root. It is NaN if that does not converge."""
    operator = jax.linearize(lambda x: _residual(x, take), coefficients)[1]

    def iterate(b: Array, transposed: bool) -> Array:
        def is_open(carry: tuple[Scalar, Array, Array]) -> Scalar:
            return carry[2] > float(jnp.finfo(b.dtype).eps) ** 0.7 * jnp.max(abs(carry[1]))

        def improved(carry: tuple[Scalar, Array, Array]) -> tuple[Scalar, Array, Array]:
            change = b - oriented(operator, b, transposed)(carry[1])
            return carry[0] + 1, carry[1] + change, jnp.max(abs(change))

        end = repeat(lambda x: is_open(x) & (x[0] < _MOST_LINEAR_REPEATS), improved, (jnp.int32(0), b, jnp.max(abs(b))))
        return jnp.where(is_open(end), np.nan, end[1])

    return linear_solve(operator, b, iterate)


class DelayMethod(Method):
    """If the inner method's interpolant would lower its order, it `resamples`: each sample is a step of its own."""

    def __init__(self, inner: Method, lookup: Lookup, accuracy: Accuracy, resamples: bool) -> None:
        self.inner, self.dynamics, self.is_stiff = inner, inner.dynamics, inner.is_stiff
        self.dense, self.samples, self.resamples = _DelayDense(inner.dense), samples_of(lookup.degree), resamples
        self.lookup, self.flat, self.accuracy = lookup, lookup.flat, accuracy
        self.explicit = inner.explicit

    def init(self, first: Interval, y0: Packed, solver_state: PyTree) -> tuple[PyTree, PyTree, Work]:
        return self.inner.init(first, y0, solver_state)

    def restart(self, t: Scalar, y: Packed, memory: PyTree) -> PyTree:
        return self.inner.restart(t, y, memory)

    def explicit_stages(self, stages: Stages) -> PyTree:
        return self.inner.explicit_stages(stages.own)

    def told(self, cache: PyTree, is_stiff: Scalar) -> PyTree:
        return self.inner.told(cache, is_stiff)

    def filtered(self, error: Packed, attempt: Trial) -> Packed:
        return self.inner.filtered(error, attempt._replace(choice=attempt.choice.own))

    def solver_state(self, t: Scalar, y: Packed, memory: PyTree) -> PyTree:
        return self.inner.solver_state(t, y, memory)

    def _interpolated(self, step: Interval, y0: Packed, stages: PyTree) -> Array:
        """The samples inside a step. They are taken in the time since its start, which rounds less."""
        dense, local = self.inner.dense, Interval.over(jnp.zeros_like(step.t0), step.t1 - step.t0, None)
        interpolant = dense.interpolant(local, y0, stages)
        inside = [dense.evaluate(local, interpolant, local.t1 * float(x)) for x in self.samples.fractions[1:-1]]
        return jnp.array([self.flat.ravel(list(y)) for y in inside], self.flat.dtype).reshape(
            len(inside), self.flat.size
        )

    def _stepped(self, step: Interval, take: Take, choices: PyTree) -> tuple[Array, PyTree, Work]:
        """The same samples by shorter steps, with their choices and their work."""

        def part(x: tuple[Array, PyTree]) -> tuple[Array, PyTree, Work]:
            trial = take(step.part(step.t0, step.t0 + x[0] * (step.t1 - step.t0)), x[1])
            return self.flat.ravel(list(trial.y1)), trial.choice, total(trial.work)

        inside, choices, work = lax.map(part, (cast(self.samples.fractions[1:-1], step.t0.dtype), choices))
        return inside, choices, jax.tree.map(jnp.sum, work)

    def _reading(self, step: Interval, y0: Packed, take: Take, choice: _Choice | None, coefficients: Array) -> Trial:
        """The step with its polynomial, if it reads these `coefficients` as its own."""

        def taken() -> Trial:
            trial = take(step, choice and choice.own)
            stages, others, work = self.inner.dense.completed(step, y0, trial.stages), None, total()
            if self.resamples:
                inside, others, work = self._stepped(step, take, choice and choice.of_samples)
            else:
                inside = self._interpolated(step, y0, stages)
            values = jnp.concatenate([self.flat.ravel(y0)[None], inside, self.flat.ravel(list(trial.y1))[None]])
            return trial._replace(
                y1=list(trial.y1),
                stages=Stages(stages, fitted(self.samples.through, values)),
                choice=_Choice(trial.choice, others, coefficients, jnp.array(False)),
                work=total(trial.work, work, {EVALUATIONS: self.inner.dense.evaluations}),
                near_stability_limit=None,
            )

        return self.lookup.within(row_of(step, coefficients), lambda: vary(strong(taken()), varying_axes(step.t0)))

    def _first_guess(self, step: Interval, y0: Packed) -> Array:
        view, y = self.lookup.view, self.flat.ravel(y0)
        last = jax.tree.map(lambda x: x[0], view.rows(view.pieces.count[None] - 1))
        (*_, length, start), h = last.times, step.t1 - step.t0
        thetas = (step.t0 - start + h * cast(self.samples.fractions, h.dtype)) / length
        onward = fitted(self.samples.through, jax.vmap(functools.partial(value_at, last.coefficients))(thetas))
        is_smooth = (view.pieces.count > 0) & (h < _LONGEST_GUESS * length) & jnp.logical_not(step.after_jump)
        return select(is_smooth, onward, constant_row(step.t0, y, self.lookup.degree, 0).coefficients)

    def _overlaps(self, step: Interval, coefficients: Array) -> Scalar:
        h = step.t1 - step.t0

        def read(theta: Array) -> Array:
            t = step.t0 + theta * h
            return reached(t, self.lookup.delays(t, self.flat.unravel_tree(value_at(coefficients, theta))))

        times = jax.vmap(read)(cast(self.samples.fractions[0 if self.lookup.varies else -1 :], h.dtype))
        return jnp.any((self.lookup.view.pieces.stop == OPEN)[None] & (times + _OVERSHOOT * h >= step.t0))

    def _change(self, y0: Packed, trial: Trial, guess: Array) -> Array:
        new = trial.stages.coefficients
        moved = jnp.max(abs(jax.vmap(functools.partial(value_at, new - guess))(self.samples.fractions)), 0)
        if self.accuracy.tolerances is None:
            return jnp.max(moved) / (self.flat.eps**0.75 * jnp.max(jnp.sum(abs(new), 0)) + jnp.finfo(new.dtype).tiny)
        return cast(self.accuracy.norm(self.flat.unravel(moved), y0, trial.y1), new.dtype) / _SETTLED

    def _is_hopeful(self, count: Scalar, change: Array, before: Array) -> Scalar:
        if self.accuracy.tolerances is None:
            return count < _MOST_FORCED_REPEATS
        return (count < _MOST_REPEATS) & ((count < 3) | (change < before))

    def attempt(self, step: Interval, y0: Packed, memory: PyTree, cache: PyTree) -> Trial:
        def take(step: Interval, _: None) -> Trial:
            return self.inner.attempt(step, y0, memory, cache)

        def again(old: _Repeat) -> _Repeat:
            trial, count = reading(constants, old.guess), old.count + 1
            overlaps = self._overlaps(step, trial.stages.coefficients)
            change = jnp.where(overlaps, self._change(y0, trial, old.guess), 0)
            trial = trial._replace(
                work=total(old.trial.work, trial.work), choice=trial.choice._replace(overlaps=overlaps)
            )
            goes_on = (change > 1) & self._is_hopeful(count, change, old.change)
            return _Repeat(trial, count, trial.stages.coefficients, change, goes_on)

        guess = self._first_guess(step, y0)
        reading, constants = closure_convert(functools.partial(self._reading, step, y0, take, None), guess)
        start = _Repeat(zeros_of(reading.out_avals), jnp.int32(0), guess, jnp.zeros_like(guess[0, 0]), jnp.array(True))
        trial, _, _, change, _ = repeat(lambda x: x.goes_on, again, start)
        code = SUCCESS if trial.code is None else trial.code
        error = trial.error and [jnp.where(change > 1, np.array(np.inf, x.dtype), x) for x in trial.error]
        return trial._replace(error=error, code=first_failure(code, change > 1, RESULTS.delay_iteration_diverged))

    def replay(self, step: Interval, y0: Packed, memory: PyTree, choice: _Choice) -> Trial:
        def take(step: Interval, own: PyTree) -> Trial:
            return self.inner.replay(step, y0, memory, own)

        given = lax.stop_gradient(choice.coefficients)
        taken = Partial(*closure_convert(lambda x: self._reading(step, y0, take, choice, x)[:4], given))
        return Trial(*taken(branch(choice.overlaps, lambda: root_of(_residual, _solve, given, taken), lambda: given)))
