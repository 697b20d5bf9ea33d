"""Paths through data with missing values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import CubicHermiteSpline

import odesolve as ode
from tests.common import close

TS = np.array([0, 0.5, 1.1, 2, 2.2, 3, 4.5, 5])
FULL = np.stack([np.sin(TS), TS**2], axis=1)
GAPS = np.where(np.array([[0, 0], [1, 0], [0, 1], [0, 1], [1, 1], [0, 0], [0, 1], [0, 0]]), np.nan, FULL)
GRID = np.linspace(0, 5, 41)


def test_linear_is_numpys():
    path = ode.LinearInterpolation(TS, {"x": ode.linear_interpolation(TS, GAPS)})
    expected = np.stack([np.interp(GRID, TS[~np.isnan(y)], y[~np.isnan(y)]) for y in GAPS.T], axis=1)
    close(path.evaluate(GRID)["x"], expected, 1e-14)
    close(path.evaluate(GRID[3], GRID[30])["x"], expected[30] - expected[3], 1e-14)
    close([path.derivative(3, left)["x"][1] for left in (True, False)], [3.5, 8], 1e-14)


@pytest.mark.parametrize("knots", [8, 300])
def test_cubic_is_scipys_with_backward_differences(knots):
    ts = np.linspace(0, 1, knots) ** 2 * 5
    ys = np.sin(ts)
    exact = CubicHermiteSpline(ts, ys, np.r_[0.3, np.diff(ys) / np.diff(ts)])
    path = ode.CubicInterpolation(ts, ode.backward_hermite_coefficients(ts, ys, deriv0=0.3))
    close([path.evaluate(GRID), path.derivative(GRID)], [exact(GRID), exact(GRID, 1)], 1e-11)


def test_cubic_is_continuous_across_long_gaps_and_meets_the_data():
    path = ode.CubicInterpolation(TS, ode.backward_hermite_coefficients(TS, GAPS))
    close(path.evaluate(TS, left=True), path.evaluate(TS, left=False), 1e-13)
    close(np.where(np.isnan(GAPS), FULL, path.evaluate(TS)), FULL, 1e-13)


def test_missing_ends():
    ts, ys, nan = np.arange(5.0), np.array([np.nan, 2, np.nan, 6, np.nan]), np.nan
    options = {"fill_forward_nans_at_end": True, "replace_nans_at_start": 1.0}
    np.testing.assert_array_equal(ode.linear_interpolation(ts, ys), [nan, 2, 4, 6, nan])
    np.testing.assert_array_equal(ode.linear_interpolation(ts, ys, **options), [1, 2, 4, 6, 6])
    np.testing.assert_array_equal(ode.linear_interpolation(ts, nan * ys, **options), np.ones(5))
    np.testing.assert_array_equal(ode.rectilinear_interpolation(ts, ys)[1], [nan, nan, 2, 2, 2, 2, 6, 6, 6])
    np.testing.assert_array_equal(ode.backward_hermite_coefficients(ts, ys)[3], [nan, 2, 4, nan])
    close(ode.CubicInterpolation(ts, ode.backward_hermite_coefficients(ts, ys, **options)).evaluate(0, 4), 5)
    assert ode.backward_hermite_coefficients(ts, ts + 7, **options)[3][0] == 7


def test_a_staircase_has_no_nan_at_its_steps():
    path = ode.LinearInterpolation(*ode.rectilinear_interpolation([0, 1, 2], np.array([5, 6, 7])))
    close([[path.evaluate(t, left=left) for t in (0, 1, 2)] for left in (True, False)], [[5, 5, 6], [5, 6, 7]])


@pytest.mark.parametrize("fit", [ode.linear_interpolation, ode.backward_hermite_coefficients])
def test_gradients_ignore_missing_values(fit):
    def loss(ts, ys):
        return sum(jnp.sum(x**2) for x in jax.tree.leaves(fit(ts, ys)))

    of_ts, of_ys = jax.grad(loss, (0, 1))(TS, GAPS)
    dt, dy = 1e-6 * np.cos(TS), 1e-6 * np.cos(FULL)
    assert not of_ys[np.isnan(GAPS)].any()
    close((of_ts @ dt + np.sum(of_ys * dy)) * 1e6, (loss(TS + dt, GAPS + dy) - loss(TS - dt, GAPS - dy)) * 5e5, 1e-6)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: ode.linear_interpolation(TS[::-1], FULL), "strictly increasing"),
        (lambda: jax.jit(ode.linear_interpolation)(TS[::-1], FULL).block_until_ready(), "strictly increasing"),
        (lambda: ode.backward_hermite_coefficients(TS[:1], FULL[:1]), "at least two"),
        (lambda: ode.linear_interpolation(TS, FULL, replace_nans_at_start=np.ones(3)), "replace_nans_at_start"),
        (lambda: ode.LinearInterpolation(TS, FULL[1:]), "8 rows"),
        (lambda: ode.LinearInterpolation(TS[::-1], FULL), "sorted"),
        (lambda: ode.LinearInterpolation(FULL, FULL), "one-dimensional"),
        (lambda: ode.CubicInterpolation(TS, FULL), "backward_hermite_coefficients"),
    ],
)
def test_bad_input(call, text):
    with pytest.raises((ValueError, RuntimeError), match=text):
        call()
