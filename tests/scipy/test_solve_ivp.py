"""`solve_ivp` beside SciPy's, and what it adds."""

import math
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.sparse

import odesolve as ode
from odesolve import solve_ivp
from odesolve._scipy import stretches
from odesolve._scipy.with_jax import stepper
from tests.common import close, decay, run_in_child

TIGHT = {"rtol": 1e-10, "atol": 1e-10}
SLOW = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error")


def swing(t, y, omega):
    return [y[1], -(omega**2) * y[0]]


def opaque(x):
    """`x`, by way of a function that cannot be traced."""
    return np.frombuffer(np.asarray(x, float).tobytes()).reshape(np.shape(x))


def swing_on_host(t, y, omega):
    return opaque(swing(t, y, omega))


def swung(t, omega=2):
    return np.array([np.cos(omega * t), -omega * np.sin(omega * t)])


def swing_with(solve=solve_ivp, span=(0, 5), fun=swing, **options):
    return solve(fun, span, swung(span[0]), **{"method": "RK45", "args": (2.0,), **TIGHT, **options})


def height(**attributes):
    def event(t, y, omega):
        return y[0]

    vars(event).update(attributes)
    return event


def robertson(t, y):
    a, b, c = 0.04 * y[0], 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
    return [b - a, a - b - c, c]


def untraceable():
    return pytest.warns(UserWarning, match="cannot trace.*calls back")


@pytest.mark.parametrize(
    "method",
    [
        None,
        "RK45",
        *(pytest.param(x, marks=SLOW) for x in ("RK23", "DOP853", "Radau", "BDF", "LSODA", "Vern7", ode.Tsit5())),
        *(pytest.param(x, marks=SLOW) for x in (scipy.integrate.RK45, ode.Rodas5P, ode.KenCarp4(), ode.Midpoint())),
    ],
    ids=lambda x: str(x)[:12],
)
def test_methods(method):
    result = swing_with(method=method)
    assert (result.success, result.status, result.t[0], result.t[-1]) == (True, 0, 0, 5)
    assert result.nfev >= len(result.t) > 10
    close(result.y, swung(result.t), 1e-6)


@pytest.mark.parametrize("span", [(0, 5), (5, 0), (1, 1)])
@pytest.mark.parametrize("times", [None, 0, 7])
def test_result_has_scipys_fields_and_shapes(span, times):
    t_eval = None if times is None else np.unique(np.linspace(*span, times))[:: -1 if span[0] > span[1] else 1]
    ours, theirs = (swing_with(x, span, t_eval=t_eval) for x in (solve_ivp, scipy.integrate.solve_ivp))
    assert set(ours) == set(theirs)
    for name in ("message", "success", "status", "sol", "t_events", "y_events", "njev", "nlu"):
        assert ours[name] == theirs[name] and type(ours[name]) is type(theirs[name]), name
    assert type(ours.t) is type(ours.y) is np.ndarray and ours.y.flags.writeable
    assert ours.y.shape == (2, len(ours.t))
    close(ours.y, swung(ours.t))
    if t_eval is not None:
        np.testing.assert_array_equal(ours.t, t_eval)
    elif span[0] == span[1]:
        np.testing.assert_array_equal(ours.t, theirs.t)


@pytest.mark.xla
@pytest.mark.native
def test_default_method_solves_a_stiff_problem():
    options = {"t_eval": [0.4, 40, 4e5], "rtol": 1e-9, "atol": [1e-12, 1e-16, 1e-12]}
    ours = solve_ivp(robertson, (0, 4e5), [1, 0, 0], **options)
    theirs = scipy.integrate.solve_ivp(robertson, (0, 4e5), [1, 0, 0], "Radau", **options)
    np.testing.assert_allclose(ours.y, theirs.y, rtol=1e-6)
    assert ours.nfev < 20_000 and ours.njev > 0 and ours.nlu > 0


def test_there_is_no_limit_on_steps_unless_one_is_given():
    result = swing_with(max_step=1e-4, first_step=1e-6)
    assert len(result.t) > 50_000 and result.t[1] == 1e-6 and np.diff(result.t).max() < 1.0001e-4
    close(result.y, swung(result.t))
    limited = swing_with(max_steps=10)
    assert limited.status == -1 and "maximum number" in limited.message and len(limited.t) <= 11


@pytest.mark.parametrize("span", [(0, 5), (5, 0)])
def test_dense_output(span):
    sol, ts = swing_with(span=span, dense_output=True).sol, np.linspace(0, 5, 77)
    assert (sol.t_min, sol.t_max, sol(1).shape, sol([1]).shape) == (0, 5, (2,), (2, 1))
    close(sol(ts), swung(ts))
    close(sol(5.001), swung(5.001))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(sol))(ts), sol(ts))


@pytest.mark.parametrize("span", [(0, 5), (5, 0)])
@pytest.mark.parametrize(
    "attributes",
    [{}, {"terminal": True}, pytest.param({"direction": 1}, marks=SLOW), {"terminal": 2, "direction": -1}],
    ids=str,
)
def test_events_match_scipy(span, attributes):
    events = [height(**attributes), lambda t, y, omega: y[0] - 2]
    ours, theirs = (
        swing_with(x, span, events=events, t_eval=np.linspace(*span, 11), dense_output=True)
        for x in (solve_ivp, scipy.integrate.solve_ivp)
    )
    assert (ours.status, ours.message) == (theirs.status, theirs.message)
    pairs = zip(*([x.t, x.y, *x.t_events, *x.y_events, x.sol.t_min, x.sol.t_max] for x in (ours, theirs)), strict=True)
    for got, expected in pairs:
        assert np.shape(got) == np.shape(expected)
        close(got, expected)


def test_terminal_event_ends_the_steps_and_many_events_are_all_found():
    stopped = swing_with(events=height(terminal=True))
    close([stopped.t[-1], *stopped.t_events[0]], np.pi / 4)
    close(swing_with(span=(0, 500), events=height()).t_events[0], np.pi / 4 + np.pi / 2 * np.arange(318))


@SLOW
@pytest.mark.parametrize("direction", [-1, 0, 1])
def test_event_that_starts_at_zero(direction):
    def speed(t, y, omega):
        return y[1]

    speed.direction = direction
    ours, theirs = (swing_with(x, events=speed).t_events[0] for x in (solve_ivp, scipy.integrate.solve_ivp))
    close(ours, theirs)


def test_failure_keeps_the_solution_so_far():
    result = solve_ivp(lambda t, y: y**2, (0, 2), [1], "RK45", [0.5, 0.9, 1.5], **TIGHT)
    assert (result.success, result.status) == (False, -1)
    assert re.search(r"collapsed.* t = (0\.9999|1\.0000)", result.message)
    close(result.y, [[2, 10]])


@SLOW
def test_complex_and_vectorized():
    def rotate(t, y):
        assert y.shape == (2, 1)
        return 1j * y

    close(solve_ivp(rotate, (0, 1), [1j, 2], vectorized=True, **TIGHT).y[:, -1], np.array([1j, 2]) * np.exp(1j))


@SLOW
@pytest.mark.parametrize("structure", ["jac_sparsity", "band", "jac"])
def test_heat_equation(structure):
    size = 60
    matrix, y0 = scipy.sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], (size, size)), np.sin(np.arange(1, 61) * np.pi / 61)
    options = {"band": {"lband": 1, "uband": 1}}.get(structure, {structure: matrix})
    result = solve_ivp(lambda t, y: jnp.diff(y, 2, prepend=0, append=0), (0, 500), y0, "BDF", **options, **TIGHT)
    close(result.y[:, -1], y0 * np.exp(500 * (2 * np.cos(np.pi / 61) - 2)))


@SLOW
def test_pattern_that_leaves_entries_out_and_a_packed_jacobian():
    y0, band = np.cos(np.arange(20) * np.pi / 10), {"lband": 1, "uband": 1}
    exact = y0 * np.exp(2 * np.cos(np.pi / 10) - 2)
    close(solve_ivp(lambda t, y: jnp.roll(y, 1) + jnp.roll(y, -1) - 2 * y, (0, 1), y0, **band, **TIGHT).y[:, -1], exact)
    with untraceable():
        result = solve_ivp(lambda t, y: -opaque(y), (0, 1), y0, jac=lambda t, y: np.ones((3, 20)), **band, **TIGHT)
    close(result.y[:, -1], y0 / np.e)


def test_new_numbers_do_not_recompile_and_are_not_stale(caplog):
    rates, box = np.array([1.0, 2.0]), {"scale": 1.0}

    def solve(y0, t1, factor, tolerance, count):
        def field(t, y, factor):
            return -box["scale"] * factor * rates * y

        ts = np.linspace(0, t1, count)
        result = solve_ivp(field, (0, t1), y0, "RK45", ts, args=(factor,), rtol=tolerance, atol=tolerance)
        close(result.y.T, y0 * np.exp(-box["scale"] * factor * np.outer(ts, rates)))

    solve([1, 2], 1, 1, 1e-9, 5)
    with jax.log_compiles():
        solve([3.5, 2], 2.5, 0.7, 1e-10, 9)
        rates[0] = 3
        solve([1, 2], 1, 1, 1e-9, 5)
        box["scale"] = 0.25
        solve([1, 2], -1, 1, 1e-9, 5)
    assert "Compiling" not in caplog.text


def test_attributes_and_integer_arguments_are_not_stale():
    class Model:
        rate = 1.0

        def __call__(self, t, y, index):
            return -self.rate * y[:index].sum() * jnp.ones(2)

    model = Model()
    for model.rate, index in ((1.0, 1), (2.0, 1), (2.0, 2)):
        result = solve_ivp(model, (0, 1), [1, 1], "RK45", args=(index,), **TIGHT)
        close(result.y[:, -1], np.exp(-model.rate * index))


def test_untraceable_functions_solve_with_one_warning():
    with untraceable() as caught:
        result = swing_with(fun=swing_on_host, events=lambda t, y, omega: math.sin(opaque(y[0])))
    assert len(caught) == 1 and caught[0].filename == __file__
    close(result.y, swung(result.t))
    close(result.t_events[0], np.pi / 4 * np.array([1, 3, 5]))
    with untraceable():
        result = swing_with(fun=lambda t, y, omega: [1 if opaque(t) < 2 else -1, 0])
    close(result.y[:, -1], [0, 0])


@SLOW
@pytest.mark.parametrize("method", [None, "BDF"])
@pytest.mark.parametrize("has_jacobian", [False, True])
def test_untraceable_stiff_function(method, has_jacobian):
    calls = []

    def jacobian(t, y):
        calls.append(t)
        first, last = np.array([-0.04, 1e4 * y[2], 1e4 * y[1]]), np.array([0, 6e7 * y[1], 0])
        return np.array([first, -first - last, last])

    options = {"t_eval": [40, 4e5], "rtol": 1e-8, "atol": 1e-14, "jac": jacobian if has_jacobian else None}
    with untraceable():
        ours = solve_ivp(lambda t, y: opaque(robertson(t, y)), (0, 4e5), [1, 0, 0], method, **options)
    assert (len(calls) > 3) == has_jacobian
    theirs = scipy.integrate.solve_ivp(robertson, (0, 4e5), [1, 0, 0], "Radau", **options)
    np.testing.assert_allclose(ours.y, theirs.y, rtol=1e-5)


def test_untraceable_stiff_function_with_a_jacobian_free_of_side_effects():
    def jacobian(t, y):
        first, last = np.array([-0.04, 1e4 * y[2], 1e4 * y[1]]), np.array([0, 6e7 * y[1], 0])
        return np.array([first, -first - last, last])

    options = {"t_eval": [40, 4e5], "rtol": 1e-8, "atol": 1e-14, "jac": jacobian}
    with untraceable():
        ours = solve_ivp(lambda t, y: opaque(robertson(t, y)), (0, 4e5), [1, 0, 0], "BDF", **options)
    theirs = scipy.integrate.solve_ivp(robertson, (0, 4e5), [1, 0, 0], "Radau", **options)
    np.testing.assert_allclose(ours.y, theirs.y, rtol=1e-5)


def test_a_log_gets_every_call_and_no_tracer():
    log = []
    with untraceable():
        result = swing_with(fun=lambda t, y, log: log.append(t) or -y, args=(log,))
    assert len(log) >= result.nfev and {type(t) for t in log} == {np.float64}


@pytest.mark.parametrize(
    ("fun", "argument"),
    [
        (lambda t, y, p: [next(iter(p["rates"].values())), 0], {"rates": {"b": 2.0, "a": 1.0}}),
        (lambda t, y, k: [k if isinstance(k, float) else 0, 0], 2.0),
        (lambda t, y, k: [k[0] / k[1] * 1e6, 0], np.int32([3, 7])),
    ],
)
def test_arguments_keep_their_meaning_without_a_callback(fun, argument):
    close(swing_with(span=(0, 1), fun=fun, args=(argument,)).y[0, -1], 1 + fun(0, None, argument)[0], 1e-12)


def test_error_in_a_function_is_raised_as_it_was():
    def fails_later(t, y, omega):
        if t > 1:
            raise KeyError("later")
        return -y

    with pytest.raises(KeyError, match="later"):
        swing_with(fun=fails_later)
    close(swing_with(span=(0, 1), fun=fails_later).y[0, -1], np.exp(-1))
    with pytest.raises(IndexError):
        swing_with(fun=lambda t, y, omega: [y[1], y[2]])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"y0": 1.0}, "`y0` must be one-dimensional"),
        ({"y0": [np.nan]}, "`y0` must be finite"),
        ({"t_span": [0, 1, 2]}, "`t_span`"),
        ({"t_eval": [0.5, 2]}, "`t_eval` must lie within"),
        ({"t_eval": [0.5, 0.2]}, "`t_eval` must be sorted"),
        ({"method": "rk45"}, "`method` must be one of"),
        ({"atol": [1, 2]}, "`atol`"),
        ({"rtol": -1}, "`rtol` must not be negative"),
        ({"first_step": 2}, "`first_step`"),
        ({"max_step": 0}, "`max_step`"),
        ({"args": 3.0}, r"args=\(value,\)"),
        ({"jac": np.eye(3)}, "`jac`"),
        ({"jac_sparsity": np.eye(3)}, "`jac_sparsity`"),
        ({"fun": lambda t, y: None}, "`return` missing"),
        ({"fun": lambda t, y: [1, 2]}, r"`fun` must return shape \(1,\)"),
        ({"fun": lambda t, y: 1j * y}, "Make `y0` complex"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises(ValueError, match=words):
        solve_ivp(**{"fun": lambda t, y: -y, "t_span": (0, 1), "y0": [1.0]} | options)


def test_warnings_of_unknown_options_and_of_a_tolerance_beyond_float64():
    with pytest.warns(UserWarning, match="ignores.*rtoll"):
        swing_with(rtoll=1)
    with pytest.warns(UserWarning, match="beyond the precision"):
        assert swing_with(rtol=1e-18).success


@SLOW
@pytest.mark.parametrize(
    ("platform", "size", "stays"), [("gpu", 2, False), ("gpu", 20_000, True), ("tpu", 20_000, False)]
)
def test_only_a_large_problem_stays_on_a_gpu(platform, size, stays, monkeypatch):
    accelerator, used, read = jax.devices()[-1], set(), stretches.Stretches._read

    def watched(self, results):
        used.update(results[0].devices())
        return read(self, results)

    monkeypatch.setattr(stepper, "default_platform", lambda: platform)
    monkeypatch.setattr(stretches.Stretches, "_read", watched)
    rates = np.linspace(1, 2, size)
    with jax.default_device(accelerator), ode.backend("xla"):
        result = solve_ivp(decay, (0, 1), np.ones(size), "RK45", args=(jax.device_put(rates, accelerator),), **TIGHT)
    close(result.y[:, -1], np.exp(-rates))
    assert used == {accelerator if stays else jax.devices("cpu")[0]}


@SLOW
@pytest.mark.parametrize(("platform", "dtype"), [("gpu", "float64"), ("tpu", "float32")])
def test_without_a_cpu_platform(platform, dtype):
    """On a machine with a GPU that is so. Elsewhere the CPU poses as the accelerator."""
    printed = run_in_child(
        f"""
        import jax, jax.numpy as jnp, numpy as np, warnings
        from unittest import mock
        from odesolve import solve_ivp

        def no_cpu(*_, backend=None, local_devices=jax.local_devices):
            if backend == "cpu":
                raise RuntimeError("Unknown backend cpu")
            return local_devices()

        if {jax.default_backend() == "gpu"}:
            jax.config.update("jax_platforms", "cuda")
        else:
            jax.local_devices = no_cpu
            mock.patch("odesolve._core.platform.has_cpu", bool).start()
            mock.patch("odesolve._scipy.with_jax.stepper.has_cpu", bool).start()
        jax.default_backend = lambda: "{platform}"
        warnings.filterwarnings("ignore", "odesolve cannot trace")
        traced, called_back = lambda t, y, w: [w * y[1], -w * y[0]], lambda t, y, w: y.tobytes() and traced(t, y, w)
        expected = [*np.cos(1.1 * np.array([2.2, 0.6, 0, 0.6, 2.2])), 0.1 + np.pi / 2.2]
        for fun, method in (traced, None), (called_back, "RK45"):
            options = dict(args=(1.1,), rtol=1e-5, atol=1e-6, events=lambda t, y, w: y[0])
            steps = solve_ivp(fun, (0.1, 2.3), [1, 0], method, dense_output=True, **options)
            times = solve_ivp(fun, (0.1, 2.3), [1, 0], method, t_eval=[0.1, 0.7, 2.3], **options)
            assert steps.success and times.success
            found = steps.y[0, -1], steps.sol(0.7)[0], *times.y[0], steps.t_events[0][0]
            np.testing.assert_allclose(found, expected, 1e-4)
            print(steps.y.dtype, times.y.dtype, steps.sol(0.7).dtype)
    """,
        300,
    )
    assert printed.split() == [dtype] * 6


@pytest.mark.xla
@pytest.mark.native
def test_under_transforms():
    ts, rates = np.array([0.5, 1]), np.array([1.0, 2.0])

    def solve(rate):
        return solve_ivp(decay, (0, 1), [3.0], "RK45", ts, args=(rate,), **TIGHT)

    batch = jax.jit(jax.vmap(solve))(rates)
    assert isinstance(batch.y, jax.Array) and batch.success.all() and "reached the end" in batch.message[1]
    close(batch.y[:, 0], 3 * np.exp(-np.outer(rates, ts)))
    close(jax.grad(lambda rate: solve(rate).y[0, -1])(2.0), -3 * np.exp(-2))
    with pytest.raises(ValueError, match="needs `t_eval`"):
        jax.jit(lambda rate: solve_ivp(decay, (0, 1), [3.0], args=(rate,)))(1.0)


@pytest.mark.native
@SLOW
def test_events_and_dense_output_under_transforms():
    def solve(omega):
        events = [lambda t, y, omega: y[0] - 0.5, height(terminal=True, direction=1)]
        return swing_with(args=(omega,), t_eval=[1, 4], events=events, dense_output=True)

    result = jax.jit(solve)(2.0)
    assert result.status == 1 and np.isinf(result.y[:, 1]).all()
    close(result.t_events[0][:2], [np.pi / 6, np.inf])
    close(result.sol(np.array([0.3, 2])), swung(np.array([0.3, 2])))
    close(jax.grad(lambda omega: solve(omega).t_events[1][0])(2.0), -3 * np.pi / 8)


@SLOW
def test_untraceable_function_under_transforms():
    def solve(omega):
        return swing_with(fun=swing_on_host, args=(omega,), t_eval=[1]).y[0, 0]

    with untraceable():
        close(jax.vmap(solve)(np.array([1.0, 3.0])), np.cos([1, 3]))
    with untraceable(), pytest.raises(ValueError, match="has no derivative"):
        jax.grad(solve)(1.0)


def test_float64_without_the_global_switch_and_ctrl_c():
    run_in_child("""
        import os, signal, threading, time, warnings
        import jax, jax.numpy as jnp, numpy as np
        from odesolve import solve_ivp

        warnings.simplefilter("ignore")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for fun in (lambda t, y: [y[1], -y[0]], lambda t, y: y.tobytes() and [y[1], -y[0]]):
            def solve(t1):
                return solve_ivp(fun, (0, t1), [1, 0], "DOP853", [t1], rtol=1e-13, atol=1e-13)

            assert abs(solve(1).y[0, 0] - np.cos(1)) < 1e-12
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                solve(1e12)
            except KeyboardInterrupt:
                assert abs(solve(2).y[0, 0] - np.cos(2)) < 1e-12
            else:
                raise AssertionError
        assert jnp.ones(1).dtype == np.float32
        assert jax.jit(lambda y0: solve_ivp(lambda t, y: -y, (0, 1), y0, "RK23", [1]).y)(np.ones(1)).dtype == np.float32
    """)
