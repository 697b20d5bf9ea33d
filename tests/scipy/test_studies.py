"""Each study gives SciPy's answer outside a transform and under `jit`, and the slope of SciPy's under `grad`."""

import functools
import types

import jax
import numpy as np
import pytest
import scipy.integrate

import odesolve
from tests.scipy.studies import STUDIES

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error", "ignore:the matrix subclass")]


def library(module, tolerance, longest_step=np.inf):
    options = {"rtol": tolerance, "atol": tolerance}
    return types.SimpleNamespace(
        solve_ivp=functools.partial(module.solve_ivp, max_step=longest_step, **options),
        odeint=functools.partial(module.odeint, mxstep=10**5, **options),
    )


@pytest.mark.parametrize("name", STUDIES)
def test_a_study(name):
    script, parameter, longest_step = STUDIES[name]
    theirs = functools.partial(script, library(scipy.integrate, 1e-11, longest_step))
    ours, h = functools.partial(script, library(odesolve, 1e-9)), 2e-4 * parameter
    expected, slope = theirs(parameter), (theirs(parameter + h) - theirs(parameter - h)) / (2 * h)
    np.testing.assert_allclose(ours(parameter), expected, 2e-6)
    value, found = jax.jit(jax.value_and_grad(ours))(parameter)
    np.testing.assert_allclose(value, expected, 2e-6)
    np.testing.assert_allclose(found, slope, 2e-4)
