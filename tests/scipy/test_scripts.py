"""SciPy programs as they are typed: they compile, and keep their meaning."""

import functools
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
from scipy.interpolate import interp1d

import odesolve as ode
from benchmarks.scripts import SCRIPTS
from odesolve import solve_ivp
from odesolve._core.results import code_of
from odesolve._numpy.lowering.elementwise import ELEMENTWISE
from odesolve._scipy import steppers, stretches
from odesolve._solvers.stiff.switch import TURNED_STIFF, UntilStiff
from tests.common import close
from tests.scipy.test_solve_ivp import TIGHT, opaque, untraceable

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.native
@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x == "SIR" else slow) for x in SCRIPTS])
def test_a_script_compiles_and_agrees_with_scipy(name):
    def tightly(solve, method=None):
        return lambda *x, **options: solve(*x, **options | TIGHT | ({"method": method} if method else {}))

    ours = SCRIPTS[name](tightly(solve_ivp), 1.0)
    with warnings.catch_warnings(action="ignore"):
        theirs = SCRIPTS[name](tightly(scipy.integrate.solve_ivp, "LSODA"), 1.0)
    assert ours.status == theirs.status
    close(ours.y, theirs.y, 0, atol=1e-5 * abs(theirs.y).max())


def test_a_pulse_through_a_view_is_located():
    def field(t, y):
        change = -y
        tail = change[1:]
        tail += (t > 6) * 1.0
        return change

    def final(y0):
        return solve_ivp(field, (0, 10), y0, "RK45", [10], **TIGHT).y[1, 0]

    close([final(np.ones(2)), jax.jit(final)(np.ones(2))], 1 - np.exp(-4) + np.exp(-10))


def dosed(t, y, start, rate):
    if t < start:
        return [0.0]
    return [math.sqrt(t - start) * rate if y[0] > -1 else math.log(-y[0])]


@pytest.mark.native
def test_an_if_is_a_switch_whose_other_branch_spoils_no_gradient(caplog):
    def final(start, rate):
        return solve_ivp(
            lambda t, y: 1 + np.array(dosed(t + 1, y, start, rate)) if t > start else 0 * y,
            (0, 3),
            [0],
            t_eval=[3],
            **TIGHT,
        ).y[0, 0]

    def exact(start, rate):
        return 3 - start + rate * 2 / 3 * ((4 - start) ** 1.5 - 1)

    close(jax.grad(final, (0, 1))(1.0, 2.0), jax.grad(exact, (0, 1))(1.0, 2.0), 1e-6)
    with jax.log_compiles():
        found = jax.grad(final, (0, 1))(0.5, 3.0)
    assert "Compiling" not in caplog.text
    close(found, jax.grad(exact, (0, 1))(0.5, 3.0), 1e-6)


def test_a_new_exponent_does_not_compile(caplog):
    def final(p):
        return solve_ivp(lambda t, y: -(y**p), (0, 1), [1], "RK45", **TIGHT).y[0, -1]

    final(1.5)
    with jax.log_compiles():
        close([final(p) for p in (2, 2.7, 3.0)], [p ** (1 / (1 - p)) for p in (2, 2.7, 3)])
    assert "Compiling" not in caplog.text


def test_a_field_that_reads_what_an_event_changes_is_called_back():
    heater = {"power": 5}

    def thermostat(t, y):
        if y[0] >= 3:
            heater["power"] = 0
        return 1

    with pytest.warns(UserWarning, match=r"events\[0\].*changes a variable.*`fun`: .* it reads what"):
        result = solve_ivp(
            lambda t, y: [heater["power"] - y[0]], (0, 2), [0], "RK45", events=thermostat, max_step=0.005
        )
    close(result.y[0, -1], 3 * np.exp(np.log(2.5) - 2), 1e-2)


@pytest.mark.parametrize("is_called_back", [False, True])
def test_the_time_is_numpys_float(is_called_back):
    def field(t, y):
        return np.array([np.exp(-1 / (1 - t) ** 2) * (opaque(y[0]) if is_called_back else y[0])])

    with warnings.catch_warnings(action="ignore"):
        close(solve_ivp(field, (0, 1), [1], "RK45", **TIGHT).y[0, -1], 1.0933, 1e-4)


def test_a_trace_that_differs_within_one_pulse_is_replaced(monkeypatch):
    """Only a point between the two switches can show it."""

    def field(t, y):
        return np.cbrt(y) * 0 + (np.arcsinh(8 + 0 * y) if 7 < t < 7.01 else 0 * y)

    monkeypatch.setitem(ELEMENTWISE, "arcsinh", jnp.sqrt)
    with pytest.warns(UserWarning, match=r"another value.* at t = 7\.0"):
        result = solve_ivp(field, (0, 10), [1], "RK45", [10], max_step=0.004, **TIGHT)
    close(result.y[0, 0], 1 + 0.01 * np.arcsinh(8))


def test_a_function_that_tells_placeholders_apart_is_called_back():
    with untraceable():
        result = solve_ivp(lambda t, y: -y if y.__class__ is np.ndarray else y, (0, 1), [1], "RK45", **TIGHT)
    close(result.y[0, -1], np.exp(-1))


def test_what_only_a_first_call_does_is_no_side_effect():
    class Lazy:
        matrix = None

        def __call__(self, t, y):
            if self.matrix is None:
                self.matrix = -np.eye(1)
            return self.matrix @ y

    close(solve_ivp(Lazy(), (0, 1), [1], "RK45", **TIGHT).y[0, -1], np.exp(-1))


def test_jaxs_control_flow_is_left_to_jax():
    def field(t, y, k):
        return jax.lax.cond(t < 1, lambda: -k * y, lambda: jax.grad(lambda y: -jnp.sum(y**2) / 2)(y))

    def final(k):
        return solve_ivp(field, (0, 2), [1], "RK45", [2], args=(k,), **TIGHT).y[0, 0]

    close([final(2.0), final(3), jax.jit(final)(2.0)], np.exp([-3, -4, -3]))


@slow
def test_a_table_that_is_left_raises_scipys_error():
    table = interp1d([0, 1], [1, 2])
    close(solve_ivp(lambda t, y: [table(t)], (0, 1), [0], "RK45").y[0, -1], 1.5)
    with pytest.raises(ValueError, match="above the interpolation range"):
        solve_ivp(lambda t, y: [table(t)], (0, 2), [0], "RK45")


@slow
@pytest.mark.parametrize("is_terminal", [False, True])
def test_an_event_at_the_start_under_jit(is_terminal):
    def height(t, y):
        return y[0]

    def solve(y0):
        return solve_ivp(lambda t, y: np.array([y[1], -y[0]]), (0, 4), y0, "RK45", [0, 1], events=height, **TIGHT)

    height.terminal = is_terminal
    eager, traced = solve(np.array([0.0, 1])), jax.jit(solve)(np.array([0.0, 1]))
    for result in (eager, traced):
        close(result.t_events[0][np.isfinite(result.t_events[0])], [0] if is_terminal else [0, np.pi])
        assert result.status == is_terminal and np.isfinite(result.t).sum() == 2 - is_terminal


def stiffening(t, y):
    """Solved by cos t, and stiff after t = 2."""
    return -(1e5 if t > 2 else 1) * (y - np.cos(t)) - np.sin(t)


def test_turning_stiff_is_told_apart_from_running_out_of_steps():
    def code(rate):
        term, controller = ode.ODETerm(lambda t, y, rate: rate * (jnp.cos(t) - y)), ode.PIDController(1e-3, 1e-3)
        options = {"stepsize_controller": controller, "max_steps": 100, "throw": False}
        return code_of(ode.diffeqsolve(term, UntilStiff(), 0, 1e3, None, 1.0, jnp.array(rate), **options).result)

    assert code(1e5) == TURNED_STIFF != code(0.1) == code_of(ode.RESULTS.max_steps_reached)


def test_a_solve_that_turns_stiff_just_as_its_steps_end_says_that_they_ran_out():
    for max_steps in range(1, 40):
        result = solve_ivp(stiffening, (3, 900), [np.cos(3)], max_steps=max_steps, rtol=1e-6)
        assert result.status == -1 and "maximum number of solver steps" in result.message
    assert result.njev > 0


def test_the_stiff_half_is_compiled_only_when_it_is_needed():
    def solvers():
        return {key[0].name for key in steppers._steppers}

    steppers._steppers.clear()
    options = {"events": lambda t, y: y[0], "dense_output": True, "rtol": 1e-8, "atol": 1e-8}
    assert solve_ivp(stiffening, (0, 1.9), [1], t_eval=[1], **options).njev == 0
    assert solvers() == {"UNTIL_STIFF"}
    result = solve_ivp(stiffening, (0, 9), [1], t_eval=(ts := np.linspace(0, 9, 50)), **options)
    assert solvers() == {"UNTIL_STIFF", "LSODA"} and result.nfev < 20_000
    close([result.y[0], result.sol(ts)[0]], [np.cos(ts)] * 2, 1e-5)
    close(result.t_events[0], np.pi * np.array([0.5, 1.5, 2.5]), 1e-5)


@slow
def test_a_gradient_that_turns_stiff():
    close(
        jax.grad(
            lambda a: solve_ivp(lambda t, y: a * stiffening(t, y / a), (0, 3), [a], t_eval=[3], rtol=1e-7).y[0, 0]
        )(2.0),
        np.cos(3),
        1e-4,
    )


@pytest.mark.parametrize("max_step", [np.inf, 0.01])
def test_times_that_take_several_windows(max_step, monkeypatch):
    """A long step passes more of them than one window holds."""
    monkeypatch.setattr(stretches, "_NUMBERS_AT_TIMES", 1)
    ts = np.linspace(3, 0, 1000)
    result = solve_ivp(lambda t, y: [2 * t], (3, 0), [9], "RK45", ts, max_step=max_step)
    close(result.y[0], ts**2, 1e-12)


@slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_mass_matrix_and_jump_ts(wrap):
    def field(t, y):
        return [y[1] - y[0], opaque_step(t) - y[1]]

    def opaque_step(t):
        return np.interp(t + 0, [1, 1 + 1e-15], [0, 1])

    options = {"mass_matrix": np.diag([2, 0]), "t_eval": [3], **TIGHT}
    final = wrap(lambda y0, jump: solve_ivp(field, (0, 3), y0, jump_ts=[jump], **options).y[:, 0])
    close(final(np.zeros(2), 1.0), [1 - np.exp(-1), 1])
    assert 0.77 in solve_ivp(lambda t, y: -y, (1, 0), [1], "RK45", jump_ts=0.77).t.round(14)
    with pytest.raises(ValueError, match="cannot take a `mass_matrix`"):
        solve_ivp(field, (0, 3), [0, 0], "RK45", **options)


@pytest.mark.parametrize("wrap", [lambda f: f, pytest.param(jax.jit, marks=slow)])
def test_progress(wrap, capfd):
    solve = functools.partial(solve_ivp, lambda t, y: -y, (0, 1), method="RK45", t_eval=[1], progress=True, **TIGHT)
    close(wrap(lambda y0: solve(y0).y)(np.ones(1)), np.exp(-1))
    jax.effects_barrier()
    assert capfd.readouterr().err.endswith("100%\n")


def test_a_function_that_writes_to_the_state_is_told_that_it_changes_nothing():
    def clamped(t, y):
        y[0] = min(y[0], 1)
        return [y[0]]

    with pytest.warns(UserWarning, match=r"test_scripts.py:\d+ it writes to its `y`"):
        close(solve_ivp(clamped, (0, 2), [1], "RK45").y[0, -1], 3)


@slow
def test_two_events_at_the_end_and_a_huge_integer():
    first, second = (lambda t, y: t - 1), (lambda t, y: 1 - t)
    second.terminal = True
    result = solve_ivp(lambda t, y: -y, (0, 1), [10**24], "RK45", events=[first, second], **TIGHT)
    assert result.status == 1
    close([*np.ravel(result.t_events), result.y[0, -1]], [1, 1, 1e24 / np.e])


@pytest.mark.parametrize("table", [np.interp, pytest.param(lambda t, *x: interp1d(*x)(t), marks=slow)])
def test_steps_end_at_the_kinks_of_a_table(table):
    """Between them a loose solve is exact."""
    ts, ys = np.arange(40.0), np.random.default_rng(0).normal(size=40)
    close(solve_ivp(lambda t, y: [table(t, ts, ys)], (39, 0), [0], "RK45").y[0, -1], -np.trapezoid(ys), 1e-12)
