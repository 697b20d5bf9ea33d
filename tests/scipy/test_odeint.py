"""`odeint` beside SciPy's."""

import inspect

import jax
import numpy as np
import pytest
import scipy.integrate

from odesolve import odeint
from tests.common import close
from tests.scipy.test_solve_ivp import opaque, robertson, untraceable

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error")


def pendulum(y, t, damping):
    return np.array([y[1], -damping * y[1] - np.sin(y[0])])


def test_the_signature_is_scipys():
    ours, theirs = (
        {x.name: x.default for x in inspect.signature(fn).parameters.values()}
        for fn in (odeint, scipy.integrate.odeint)
    )
    assert list(ours.items()) == list(theirs.items())


@pytest.mark.parametrize("t", [[0, 1, 5], [0, 0, 1, 1, 2], [3, 2, 2, -1], [2], [1, 1], range(4)], ids=str)
def test_times(t):
    ours, theirs = (fn(pendulum, [1, 0], t, (0.1,)) for fn in (odeint, scipy.integrate.odeint))
    assert type(ours) is np.ndarray and ours.shape == theirs.shape
    close(ours, theirs, 1e-6)


def test_a_scalar_with_the_time_first():
    close(odeint(lambda t, y: -2 * t * y[0], 3, [0, 1], tfirst=True), [[3], [3 / np.e]], 1e-6)


def test_full_output_and_the_limits_of_steps():
    options = {"args": (0.1,), "full_output": True, "hmax": 0.05, "h0": 1e-3, "tcrit": [1.0, 2.0]}
    (ours, report), (theirs, expected) = (
        fn(pendulum, [1, 0], [0, 1, 2], **options) for fn in (odeint, scipy.integrate.odeint)
    )
    close(ours, theirs, 1e-6)
    assert {name: np.shape(x) for name, x in report.items()} == {name: np.shape(x) for name, x in expected.items()}
    assert report["message"] == expected["message"] and report["mused"].tolist() == [1, 1]
    assert (report["hu"] <= 0.05 + 1e-12).all() and 20 <= report["nst"][0] < report["nst"][1] < report["nfe"][1]
    close(report["tcur"], [1, 2], 1e-12)


@slow
@pytest.mark.parametrize("options", [{}, {"ml": 2, "mu": 2}, {"col_deriv": True}], ids=str)
def test_a_stiff_function_that_is_called_back(options):
    calls = []

    def jacobian(y, t):
        calls.append(t)
        first, last = np.array([-0.04, 1e4 * y[2], 1e4 * y[1]]), np.array([0, 6e7 * y[1], 0])
        return np.array([first, -first - last, last]).transpose((1, 0) if "col_deriv" in options else (0, 1))

    t = [0, 40, 4e5]
    with untraceable():
        ours, report = odeint(
            lambda y, t: opaque(robertson(t, y)), [1, 0, 0], t, Dfun=jacobian, full_output=1, **options
        )
    assert (len(calls) > 3) == ("ml" not in options) and report["mused"][-1] == 2 and report["nfe"][-1] < 3000
    close(ours, scipy.integrate.odeint(robertson, [1, 0, 0], t, tfirst=True), 1e-6)


def test_a_failure_warns_and_leaves_nan():
    with pytest.warns(scipy.integrate.ODEintWarning, match="maximum number") as caught:
        ys = odeint(pendulum, [1, 0], [0, 0.01, 1000], (0.1,), mxstep=10)
    assert caught[0].filename == __file__ and np.isfinite(ys[:2]).all() and np.isnan(ys[2]).all()


@pytest.mark.native
@slow
def test_under_transforms():
    def final(rate, t1):
        return odeint(lambda y, t: -np.exp(rate) * y, 2.0, [0, t1])[1, 0]

    rates = np.array([0.0, 0.5])
    close(jax.jit(jax.vmap(final, (0, None)))(rates, 1.0), 2 * np.exp(-np.exp(rates)), 1e-6)
    close(jax.grad(final, (0, 1))(0.0, 1.0), -2 / np.e, 1e-6)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"y0": np.ones((2, 2))}, "`y0` must be a number or a vector"),
        ({"t": [0, 2, 1]}, "all rise or all fall"),
        ({"t": 1.0}, "`t` must be a vector"),
        ({"args": 0.1}, r"args=\(value,\)"),
        ({"func": lambda y, t, k: [1, 2, 3]}, r"`func` must return shape \(2,\)"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises(ValueError, match=words):
        odeint(**{"func": pendulum, "y0": [1, 0], "t": [0, 1], "args": (0.1,)} | options)


def test_the_time_is_pythons_float():
    def stairs(y, t):
        return [(t > 1) + (t > 2) + np.exp(-1 / (3 - t) ** 2) * 0]

    close(odeint(stairs, 0, [0, 3])[1], 3)


@slow
def test_the_gradient_of_a_tank_that_runs_dry():
    def total(inflow):
        return odeint(lambda y, t: (inflow if t < 3 else 0) - np.sqrt(max(y[0], 0)), 1, [0, 3, 6]).sum()

    close(jax.grad(total)(1.0), 2 * (1 - np.exp(-1.5)), 1e-4)
