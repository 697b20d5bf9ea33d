"""A failed solve ends, says why and when, and keeps what it saved."""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from odesolve import RESULTS
from tests.common import close, decay, name_of, solve

CONSTANT = {"dt0": 0.1, "controller": ode.ConstantStepSize()}


def square(t, y, args):
    return y**2


def relaxation(t, y, args):
    return -1e7 * (y - jnp.cos(t))


@pytest.mark.parametrize(
    ("arguments", "options", "result", "words"),
    [
        ((decay, 0, np.nan, 1.0, 1.0), {}, RESULTS.nonfinite_time, "`t1`"),
        ((decay, 0, np.nan, 1.0, 1.0), CONSTANT, RESULTS.nonfinite_time, "`t1`"),
        ((decay, -np.inf, 0, 1.0, 1.0), {}, RESULTS.nonfinite_time, "`t0`"),
        ((decay, 0, 1, np.nan, 1.0), CONSTANT, RESULTS.nonfinite_input, "`y0`"),
        ((square, 0, 3, 1.0), CONSTANT, RESULTS.nonfinite, r"NaN or infinity.* t = 1\.\d"),
        ((square, 0, 2, 1.0), {"max_steps": None}, RESULTS.step_size_collapsed, r"collapsed.* t = (0\.99999|1\.00000)"),
        ((square, 0, -2, -1.0), {"max_steps": None}, RESULTS.step_size_collapsed, r"t = -(0\.99999|1\.00000)"),
        ((decay, 0, 1, 1.0, np.float64("nan")), {"max_steps": None}, RESULTS.step_size_collapsed, r"t = 0\.0\."),
        ((decay, 5, 6, 1.0, np.float64("nan")), {"max_steps": None}, RESULTS.step_size_collapsed, r"t = 5\.0\."),
        (
            (lambda t, y, _: jnp.sqrt(1 - t), 0, 2, 0.0),
            {"max_steps": None},
            RESULTS.step_size_collapsed,
            r"t = (0\.9999|1\.0)",
        ),
        (
            (lambda t, y, _: 1e307, 0, 100, 0.0),
            {"max_steps": None, "dt0": 50},
            RESULTS.step_size_collapsed,
            r"t = 17\.97",
        ),
        ((decay, 1e17, 2e17, 1.0, 1.0), CONSTANT, RESULTS.step_size_collapsed, "precision"),
        ((square, 0, 2, 1.0), {"controller": ode.PIDController(1e-9, 1e-9, dtmin=0.01)}, RESULTS.nonfinite, "blew up"),
        ((decay, 0, 100, 1.0, 1.0), {"max_steps": 20}, RESULTS.max_steps_reached, "increasing `max_steps`"),
        ((decay, 0, np.inf, 1.0, 1.0), CONSTANT, RESULTS.max_steps_reached, r"t = 409\.6"),
        ((relaxation, 0, 1, 1.0), {}, RESULTS.max_steps_reached, "looks stiff.*Kvaerno5"),
    ],
)
def test_failures(arguments, options, result, words):
    sol = solve(*arguments, **options, throw=False)
    assert sol.result == result
    assert not ode.is_okay(sol.result)
    with pytest.raises(eqx.EquinoxRuntimeError, match=words) as raised:
        solve(*arguments, **options)
    assert sol.message == str(raised.value)


def stiff_or_busy(t, y, stiff):
    return jnp.where(stiff, relaxation(t, y, None), 1e4 * jnp.array([y[1], -y[0]]))


@pytest.mark.parametrize(
    "solver",
    [ode.Heun(), ode.Bosh3(), ode.Tsit5(), ode.DOP853(), ode.Vern9(), ode.HalfSolver(ode.Dopri5())],
    ids=name_of,
)
def test_stiffness_is_told_from_mere_length(solver):
    def looks_stiff(stiff, tolerance):
        controller = ode.PIDController(tolerance, tolerance)
        sol = solve(stiff_or_busy, 0, 9, np.ones(2), stiff, solver=solver, controller=controller, throw=False)
        assert sol.result == RESULTS.max_steps_reached
        return sol.looks_stiff

    for tolerance in np.array([1e-4, 1e-8]):
        assert looks_stiff(np.True_, tolerance)
        assert not looks_stiff(np.False_, tolerance)


def test_what_was_saved_is_kept():
    sol = solve(square, 0, 2, 1.0, saveat=ode.SaveAt(ts=[0, 0.5, 0.9, 1.5], t1=True), throw=False)
    close(sol.ys[:3], [1, 2, 10])
    close(sol.ts, [0, 0.5, 0.9, 1, np.inf])
    assert np.isfinite(sol.ys[3])


def blow_up(y0):
    return solve(square, 0, 2, y0).ys[0]


@pytest.mark.parametrize(
    "transform",
    [jax.jit, jax.grad, lambda f: jax.jit(jax.grad(f)), lambda f: jax.jit(jax.jacfwd(f))],
    ids=["jit", "grad", "jit of grad", "jit of jacfwd"],
)
def test_failure_is_raised_under_transformations(transform):
    transformed = transform(blow_up)
    assert np.isfinite(transformed(0.1))
    with pytest.raises((RuntimeError, ValueError), match=r"collapsed.* t = (0\.99999|1\.00000)"):
        jax.block_until_ready(transformed(1.0))


@pytest.mark.parametrize("wrap", [lambda f: f, eqx.filter_jit], ids=["eager", "filter_jit"])
def test_the_failed_member_of_a_batch_is_named(wrap):
    with pytest.raises(eqx.EquinoxRuntimeError, match=r"member 1; 2 of 3 failed"):
        wrap(jax.vmap(blow_up))(jnp.array([0.1, 1.0, 2.0]))


def test_a_failure_is_explained_without_equinoxs_private_module(monkeypatch):
    wrapped = eqx.filter_jit(jax.vmap(blow_up))
    monkeypatch.setattr(sys.modules["equinox._jit"], "last_error_info", None)
    monkeypatch.delitem(sys.modules, "equinox._jit")
    with pytest.raises((RuntimeError, ValueError), match=r"collapsed.*member 1; 2 of 3 failed"):
        wrapped(jnp.array([0.1, 1.0, 2.0]))


def test_messages_of_a_batch():
    good, bad = jax.vmap(lambda y0: solve(square, 0, 2, y0, throw=False))(jnp.array([0.1, 1.0])).message
    assert good == "The solve reached t = 2.0."
    assert "collapsed" in bad


def test_equinox_error_modes(monkeypatch):
    monkeypatch.setenv("EQX_ON_ERROR", "nan")
    assert np.isnan(blow_up(1.0))
    close(blow_up(0.1), 0.125)


def test_traced_bad_values_give_results():
    @jax.jit
    def result(dt0=0.1, ts=(0.2, 0.4), rtol=1e-3, t1=1.0):
        controller, saveat = ode.PIDController(rtol, 0.0), ode.SaveAt(ts=ts)
        return solve(
            decay, 0, t1, 1.0, 1.0, dt0=dt0, controller=controller, saveat=saveat, max_steps=None, throw=False
        ).result

    good = {"dt0": 0.1, "ts": (0.2, 0.4), "rtol": 1e-3, "t1": 1.0}
    assert result(**good) == RESULTS.successful
    for name, values, expected in [
        ("dt0", [0.0, np.nan, -0.1], RESULTS.invalid_dt0),
        ("ts", [(0.4, 0.2), (0.2, 1.1), (-0.1, 0.2), (np.nan, 0.2), (0.2, np.nan)], RESULTS.invalid_ts),
        ("rtol", [0.0, -1.0, np.nan], RESULTS.invalid_tolerances),
        ("t1", [np.inf], RESULTS.invalid_t1),
        ("t1", [np.nan], RESULTS.nonfinite_time),
    ]:
        for value in values:
            assert result(**good | {name: value}) == expected, (name, value)
