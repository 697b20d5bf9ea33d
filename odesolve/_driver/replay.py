"""Taking an attempt again between fixed times, with no regard to what ended it."""

from typing import NamedTuple

from jax import Array

from .._core.trees import stop_gradient
from .._core.types import Packed, PyTree
from .._loop.program import Recalled
from .._solvers.method import Interval, Method, Point
from .carry import Attempt, Record
from .step import Driver


class Replayed(NamedTuple):
    end: Point
    error: Packed
    error_of_integrals: Packed
    coefficients: Array | None  # Of its row in the past of a delay equation.
    stages: PyTree = None  # Those of an explicit method that may give way to a stiff one.


def _begun(driver: Driver, method: Method, point: Point, attempt: Attempt) -> tuple[Point, Interval]:
    start, _ = driver.locator.start(method, point._replace(t=stop_gradient(point.t)), attempt.pending, attempt.modes)
    horizon = driver.locator.horizon(attempt.modes)
    step = Interval(start.t, attempt.t_end, attempt.pending.after_jump, horizon, lag=attempt.lag)
    return start, stop_gradient(step)


def replay_attempt(driver: Driver, method: Method, point: Point, recalled: Recalled) -> Replayed:
    """For the error of the derivative. The choice that it recalls is an `Attempt`."""
    attempt, reused, past = recalled
    point = point._replace(t=stop_gradient(point.t))

    def again() -> Replayed:
        start, step = _begun(driver, method, point, attempt)
        trial = method.replay_reusing(step, start.y, start.memory, attempt.choice, reused)
        taken = driver.taken(method, start, step, trial)
        trial, quadrature = taken.trial, taken.quadrature
        end = Point(point.t, list(trial.y1), trial.memory, driver.integrals.at(step, quadrature, step.t1))
        of_integrals = quadrature.error if quadrature else []
        row = past and driver.locator.named["delays"].row(attempt.modes["delays"], taken, step.t1, None)
        stages = method.explicit_stages(trial.stages)
        return Replayed(end, list(trial.error or []), of_integrals, row and row.coefficients, stages)

    return driver.locator.in_context(attempt.modes, point, past, again)


def renewed_factors(driver: Driver, point: Point, record: Record, reused: PyTree) -> PyTree:
    """What a replay reuses, from that of the step after."""
    if not reused:
        return reused
    start, step = _begun(driver, driver.method, point, record.attempt)
    return driver.method.renewed(step, start.y, start.memory, record.attempt.choice, reused)
