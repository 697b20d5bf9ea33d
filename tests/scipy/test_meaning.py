"""A function means in a solve what it means in Python, outside a transform and under one."""

import dataclasses
import random
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.sparse
from numpy.lib.stride_tricks import sliding_window_view

import odesolve as ode
from odesolve import odeint, solve_ivp
from odesolve._numpy.lowering.elementwise import ELEMENTWISE
from odesolve._scipy import stretches
from tests.common import close, run_in_child
from tests.scipy.test_solve_ivp import TIGHT, untraceable

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error", "ignore:the matrix subclass")
WAYS = [pytest.param(lambda f: f, id="eager"), pytest.param(jax.jit, id="jit")]
MATRIX = np.array([[0.0, 1], [-2, -0.3]]).view(np.matrix)


def final(fun, y0, t1=3, **options):
    return solve_ivp(fun, (0, t1), y0, "RK45", [t1], **TIGHT | options).y[:, 0]


def by_scipy(fun, y0, t1=3):
    """From one whole time to the next, as the functions here jump only at those."""
    for t in range(t1):
        y0 = scipy.integrate.solve_ivp(fun, (t + 1e-13, t + 1 - 1e-13), y0, rtol=1e-11, atol=1e-12).y[:, -1]
    return y0


def clipped_in_place(t, y):
    a = 1.5 - y
    np.clip(a, 0, 1, a)
    return a


def written_through_a_row(t, y):
    change = np.zeros((2, 1))
    change[int(t) % 2][0] = 1
    return change.ravel()


@dataclasses.dataclass
class Tanks:
    area: float = 2.0

    def __call__(self, t, y):
        self.flow = 0.5 * (y[0] - y[1])
        self.flow /= self.area
        return [-self.flow, self.flow]


DOSES = {"1": 2.0}
COMPILED = {
    "a matrix": lambda t, y: np.asarray(MATRIX * y.reshape(2, 1)).ravel(),
    "a negative power": lambda t, y: [2 ** -int(t), 3 ** (int(t) - 1)],
    "a wide integer": lambda t, y: [10 ** (9 * int(t) + 9) / 1e27, (int(t) * 2**40 * 2**40) / 2.0**80],
    "clip's out": clipped_in_place,
    "a key of text": lambda t, y: [DOSES.get(str(int(t)), 0.0), {"day 2": 5}.get(f"day {int(t)}", 1)],
    "a row": written_through_a_row,
    "max of NaN": lambda t, y: [max(0, np.sqrt(1 - t)) * y[1], min(0.0, np.log(2 - t) ** 0 - 1)],
    "a list": lambda t, y: [[3, 1, 4, 1][int(t)], sum(k * y[0] for k in range(int(t) + 1)) / 9],
    "scratch": Tanks(),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x in ("a row", "a matrix") else slow) for x in COMPILED])
def test_what_compiles_has_pythons_values_and_gradients(name):
    fun, y0 = COMPILED[name], np.array([0.2, 0.7])
    with np.errstate(invalid="ignore"):
        expected, nudged = (by_scipy(fun, x) for x in (y0, y0 + 1e-5))
    value, slope = jax.jit(jax.value_and_grad(lambda x: final(fun, y0 + x).sum()))(0.0)
    close([*final(fun, y0), value], [*expected, expected.sum()], 1e-7)
    close(slope, (nudged - expected).sum() / 1e-5, 1e-4)


def with_a_stale_view(t, y):
    a = np.zeros(3)
    windows = sliding_window_view(a, 2)
    a[1] = 1
    return windows[0] - y


CALLED_BACK = {
    "a view that we cannot follow": with_a_stale_view,
    "a masked array": lambda t, y: (np.ma.array([1, 2], mask=[0, 1]) * y).filled(3),
    "text": lambda t, y: [len(f"{y[0] + 1:.0f}"), 0],
    "an integer of many digits": lambda t, y: [((int(t) + 12345678) * 6364136223846793 + 1) % 7, 0],
    "an option": lambda t, y: [np.max(y, initial=5), 0],
}


@pytest.mark.parametrize("wrap", WAYS)
@pytest.mark.parametrize("name", CALLED_BACK)
def test_what_is_not_modelled_is_called_back(name, wrap):
    fun, y0 = CALLED_BACK[name], np.array([0.2, 0.7])
    with untraceable():
        close(wrap(lambda y0: final(fun, y0))(y0), by_scipy(fun, y0), 1e-7)


class Counter:
    calls = 0

    def __call__(self, t, y):
        self.calls += 1
        return -y


def on_jax(y):
    return jax.lax.cond(y[0] > 0, lambda: -y, lambda: y)


@pytest.mark.parametrize("wrap", WAYS)
@pytest.mark.parametrize("decay", [np.negative, pytest.param(on_jax, marks=slow)])
def test_a_counter_sees_every_call_and_no_tracer(wrap, decay):
    seen = {"calls": 0}

    def field(t, y):
        rate = decay(y)
        seen["calls"] += 1
        seen["last"] = y
        return rate

    with untraceable():
        result = wrap(lambda y0: solve_ivp(field, (0, 1), y0, "RK45", [1], **TIGHT))(np.ones(1))
    close(result.y, np.exp(-1))
    assert seen["calls"] >= result.nfev and type(seen["last"]) is np.ndarray


@pytest.mark.parametrize("wrap", WAYS)
def test_an_attribute_that_is_read_and_then_set_is_no_scratch(wrap):
    with pytest.warns(UserWarning, match="changes the attribute `calls`"):
        result = wrap(lambda y0: solve_ivp(counter, (0, 1), y0, "RK45", [1]))((counter := Counter()) and np.ones(1))
    assert counter.calls >= result.nfev


class Noise:
    def __init__(self):
        self.value = np.random.normal()


DRAWS = {
    "np.random": lambda: np.random.normal(),
    "a new generator": lambda: np.random.default_rng().normal(),
    "random": lambda: random.gauss(0, 1),
    "a constructor": lambda: Noise().value,
    "a sparse matrix": lambda: scipy.sparse.random(1, 1, 1).sum(),
    "the clock": lambda: time.time_ns() % 1000 / 300,
}


@pytest.mark.parametrize("decay", [np.negative, on_jax], ids=["NumPy", "JAX"])
@pytest.mark.parametrize("name", DRAWS)
def test_a_random_draw_is_never_frozen(name, decay):
    def solve(y0):
        return solve_ivp(lambda t, y: decay(y) + DRAWS[name](), (0, 1), y0, "RK23", [1]).y

    with untraceable():
        assert "callback" in str(jax.make_jaxpr(solve)(np.ones(1)))


def test_a_scratch_attribute_is_left_as_at_the_end_and_is_shared_with_an_event():
    class Watched(Tanks):
        def slack(self, t, y):
            return self.flow - 0.1

    result = solve_ivp(tanks := Tanks(), (0, 3), [1, 0], "RK45", **TIGHT)
    close(tanks.flow, 0.25 * np.exp(-1.5))
    close(result.y[0, -1], 0.5 + 0.5 * np.exp(-1.5))
    (tanks := Watched())(0, [1, 0])
    with pytest.warns(UserWarning, match=r"sets the attribute `flow`, which `events\[0\]` reads"):
        result = solve_ivp(tanks, (0, 3), [1, 0], "RK45", events=tanks.slack, max_step=0.01)
    close(result.t_events[0][0], 2 * np.log(2.5), 0.01)


def test_a_wrong_trace_is_noticed_on_one_day_of_many(monkeypatch):
    monkeypatch.setitem(ELEMENTWISE, "arctanh", jnp.sin)
    levels = np.where(np.arange(201) == 100, 0.9, 0)
    with pytest.warns(UserWarning, match=r"another value.* at t = 100\."):
        close(final(lambda t, y: [np.arctanh(levels[int(t)])], [0], 200, max_step=0.5), np.arctanh(0.9), 1e-6)


@pytest.mark.parametrize("is_in_args", [True, False])
def test_a_wrong_trace_is_noticed_under_a_transform(is_in_args, monkeypatch):
    def solve(k):
        if is_in_args:
            return final(lambda t, y, k: [np.arccosh(2 + k)], [0], 1, args=(k,))
        return final(lambda t, y: [np.arccosh(3 * k)], [0], 1)

    monkeypatch.setitem(ELEMENTWISE, "arccosh", jnp.sin)
    if is_in_args:
        with pytest.warns(UserWarning, match="another value"):
            close(jax.jit(solve)(1.0), np.arccosh(3))
    else:
        with pytest.raises(ValueError, match=r"another value.*Pass that value in `args`"):
            jax.jit(solve)(1.0)


@slow
def test_two_custom_derivatives_from_one_factory():
    def scaled(scale):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda x, dx: (x[0], scale * dx[0]))
        return lambda k: final(lambda t, y: identity(k) + 0 * y, [0], 1)[0]

    close([jax.grad(scaled(scale))(1.0) for scale in (1.0, 3.0)], [1, 3])


def test_the_warning_names_the_call_a_cure_and_what_is_lost():
    def field(t, y):
        return -y * len(y[y > 0])

    words = r"in `return -y \* len\(y\[y > 0\]\)`, it needs.*Use `np.where`.*gradients are unavailable.*short pulse"
    with pytest.warns(UserWarning, match=words):
        final(field, [1])
    with untraceable(), pytest.raises(ValueError, match=r"`fun` has no derivative.*Use `np.where`"):
        jax.grad(lambda y0: final(field, y0)[0])(np.ones(1))


@slow
def test_a_front_with_tiny_values_ahead_of_it_is_no_mismatch(monkeypatch):
    """Where a solve is sampled depends on the clock. Here each of its first steps is, and then ever fewer."""

    def porous(u, t):
        change, flux = np.zeros_like(u), (0.5 * (u[1:] + u[:-1])) ** 2.5 * (u[1:] - u[:-1]) * 200
        change[1:-1] = (flux[1:] - flux[:-1]) * 200
        return change

    u0 = 4.0 * (np.arange(201) == 200)
    for most in (2**24, 2**24, 1, 7, 50):
        monkeypatch.setattr(stretches, "_MOST_STEPS", most)
        close(odeint(porous, u0, [0, 5])[-1, 100], 4 * 0.5 ** (1 / 3.5), 2e-3)


@slow
def test_float32_gives_the_right_answer_or_fails_with_that_cause():
    printed = run_in_child("""
        import jax, numpy as np
        from odesolve import solve_ivp

        def quarter_orbit(radius, gm=1.327e20):
            def gravity(t, y):
                return np.concatenate([y[2:], -gm * y[:2] / np.linalg.norm(y[:2]) ** 3])

            t1, y0 = np.pi / 2 * (radius**3 / gm) ** 0.5, np.array([[radius, 0, 0, (gm / radius) ** 0.5]])
            result = jax.vmap(lambda y0: solve_ivp(gravity, (0, t1), y0, "RK45", [t1], rtol=1e-5))(y0)
            return result, result.y[0, :2, 0] / radius

        for radius, gm in (1e13, 1.327e20), (1e-14, 1e-42):
            result, end = quarter_orbit(radius, gm)
            assert not result.success[0] and np.isnan(end).all() and "range of float32" in result.message[0]
        np.testing.assert_allclose(quarter_orbit(1.5e11)[1], [0, 1], atol=1e-3)

        def gate(t, y):
            return 1 / (1 + np.exp(200 * y)) - y + 1e-100 + np.exp(-300 * y)

        result = jax.jit(lambda y0: solve_ivp(gate, (0, 0.5), y0, "RK45", [0.5], rtol=1e-5))(np.ones(1))
        print(result.success, round(float(result.y[0, 0]), 3))
    """)
    assert printed.split() == ["True", "0.607"]


@pytest.mark.parametrize("mu", [1.0, pytest.param(100.0, marks=slow)])
def test_the_same_steps_and_estimate_outside_a_transform_and_under_one(mu):
    def solve(mu):
        return solve_ivp(
            lambda t, y: [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]], (0, 200), [2, 0], t_eval=[200], estimate_error=True
        )

    eager, traced = solve(mu), jax.jit(solve)(mu)
    assert (eager.nfev, eager.njev, eager.njev > 0) == (traced.nfev, traced.njev, mu > 1)
    close([eager.y, eager.y_error], [traced.y, traced.y_error], 1e-7)


@slow
@pytest.mark.parametrize("wrap", WAYS)
@pytest.mark.parametrize("direction", [-1, 1])
def test_an_event_that_leaves_zero_only_in_third_order(wrap, direction):
    def place(t, y):
        return y[0]

    place.direction, options = direction, {"t_eval": [1], "events": place}
    expected = scipy.integrate.solve_ivp(lambda t, y: [y[1], y[2], 1], (0, 1), np.zeros(3), **options).t_events[0]
    found = wrap(lambda y0: solve_ivp(lambda t, y: [y[1], y[2], 1], (0, 1), y0, "RK45", **options).t_events[0])
    np.testing.assert_array_equal((ts := found(np.zeros(3)))[np.isfinite(ts)], expected)


def test_empty_and_odd_arguments_as_in_scipy():
    ours, theirs = (x(lambda t, y: y, (0, 1), [], t_eval=[0, 1]) for x in (solve_ivp, scipy.integrate.solve_ivp))
    assert ours.success and ours.y.shape == theirs.y.shape == (0, 2)
    assert solve_ivp(lambda t, y: y, (0, 1), []).t[-1] == 1
    assert odeint(lambda y, t: -y, [1, 2], []).shape == (0, 2)
    close(odeint(lambda y, t: -y, 1, [0, 1], h0=5)[-1], np.exp(-1), 1e-6)
    events = np.array([lambda t, y: t - 0.25, lambda t, y: t - 0.5])
    close(solve_ivp(lambda t, y: -y, (0, 1), [1], "RK45", events=events).t_events, [[0.25], [0.5]])


@pytest.mark.parametrize("cls", [ode.BDF, ode.DOP853])
def test_a_solver_that_is_called_as_scipys_class_names_solve_ivp(cls):
    with pytest.raises(ValueError, match="solve_ivp"):
        cls(lambda t, y: -y, 0, [1.0], 10)
