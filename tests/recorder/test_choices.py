"""Masks and choices whose values or derivatives need more than NumPy's own rule."""

import math

import numpy as np
import pytest

from odesolve._numpy.graph import GATE, in_order
from odesolve._numpy.refusals import UntraceableError
from tests.recorder.test_libraries import TS, agree, recorded

TIMES = np.array([0, 0.5, 2, np.nan, 1, 4, 2])


def test_a_choice_that_is_not_taken_leaves_the_derivative_finite():
    agree(
        [
            lambda t, y: np.where(t > 1, y * np.sqrt(t - 1), 0),
            lambda t, y: np.where(y <= 0, 2, t * np.log(y) * y**1.5),
            lambda t, y: np.where(t < 1, y, np.where(t < 3, (t - 1) ** y[0], 1)),
            lambda t, y: np.where(y > 0, t / np.maximum(y, 0), 0),
            lambda t, y: np.where(t >= 1000 * TIMES[:3], np.exp(1000 * TIMES[:3] - t), 0),
            lambda t, y: np.select([t < 1, t < 3], [t, t * np.sqrt(t - 1)], 2),
        ],
        TS[:-1] + 1e-3,
    )


def test_a_choice_that_is_always_finite_has_no_gate():
    assert all(x.op is not GATE for x in in_order(recorded(lambda t, y: np.where(y > t, y**2 / 3, np.sin(t)))))


def test_the_elements_that_the_time_selects():
    agree(
        [
            lambda t, y: t - TIMES[t >= TIMES][-1],
            lambda t, y: y[(TIMES[:6] < t) | (TIMES[:6] > 2 * t + 0.1)][0],
            lambda t, y: len(TIMES[int(t) != TIMES]) + 10 * (t * TIMES)[t // 1 == TIMES].size,
            lambda t, y: sum(x * x for x in y[TIMES[:6] > t]) + t,
            lambda t, y: np.where(t > TIMES)[0].sum() + 20 * len(np.flatnonzero(t <= TIMES)),
            lambda t, y: np.nonzero(t > TIMES)[0].sum() + 20 * np.argwhere(t <= TIMES).sum(),
        ],
        TS[:-1],
    )


@pytest.mark.parametrize("fn", [lambda t, y: y[y > t][0], lambda t, y: TIMES[t > TIMES][1:].sum()])
def test_other_selections_have_no_length(fn):
    with pytest.raises(UntraceableError, match="length"):
        recorded(fn)


def test_masks_that_differ_between_the_ways():
    odd, square = np.arange(6) % 2 == 1, np.eye(2, 3, dtype=bool)

    def written(t, y):
        change = t * y
        change[odd if t < 1 else ~odd] = y[:3]
        np.add.at(change, odd if t < 2 else ~odd, t)
        return change

    agree(
        [written, lambda t, y: y[odd if t < 1 else ~odd], lambda t, y: y.reshape(2, 3)[square[:: 1 if t < 1 else -1]]]
    )


def test_joined_conditions_and_closeness():
    agree(
        [
            lambda t, y: y if (t < 1) | (t > 2) else -y,
            lambda t, y: y if (t >= 1) & ~((t > 2) & (t < 4)) else -y,
            lambda t, y: y if (t != 1) & (np.floor(t) != 2) else -y,
            lambda t, y: [math.isclose(1, t, abs_tol=0.5), math.isclose(t, 2, rel_tol=0.4, abs_tol=0.1)],
            lambda t, y: [np.isclose(t, 2, rtol=0.25, atol=0.5), np.isclose(t, 1, atol=-1), np.isclose(t, np.inf)],
        ]
    )


def test_a_value_that_rests_at_zero_among_many_thresholds():
    agree([lambda t, y: sum(1 for level in range(12) if max(t - 1, 0) > level) * y], TS[:-1])


def test_shifts_of_an_integer():
    agree([lambda t, y: [(int(t) >> 1) & 1, 0b10110 >> abs(int(t)), int(t) << 2, 1 << abs(int(t))]], TS[:-1])
