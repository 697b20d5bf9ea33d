"""Each model of a library against the library itself, on awkward input. Derivatives are against its differences."""

import dataclasses
import functools
import gc
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy import fft, fftpack, integrate, interpolate, signal, stats

import odesolve
from odesolve._numpy.form import function_of
from odesolve._numpy.libraries import catalogue, linalg, scalar_math, solutions
from odesolve._numpy.record import as_array_like, record
from odesolve._numpy.refusals import SideEffectError, UntraceableError
from tests.common import close

slow = pytest.mark.slow
RANDOM = np.random.default_rng(0)
# Every function is smooth at the first times. The others are knots, ends and NaN.
SMOOTH = np.array([0.31, 1.13, 1.77, 2.61, 3.43, -0.83, 4.57, 7.9])
TS = np.r_[SMOOTH, 0, 0.25, 0.5, 1, 1.5, 2, 3, 4, np.nan]
YS = RANDOM.uniform(-2, 2, (len(TS), 6))
DIRECTION = np.cos(np.arange(6))
X = np.array([0, 0.5, 1, 2, 3, 3.25, 4])
V, W = np.cos(2 * X), RANDOM.normal(size=(2, 7, 3))
TIGHT = {"rtol": 1e-10, "atol": 1e-12}


def as_real(fn, t, y, args):
    value = as_array_like(fn(t, y), y, np.asarray)
    return value.real + 0.7 * value.imag if value.dtype.kind == "c" else value.astype(float)


def recorded(fn, span=(-1, 8)):
    return record(as_real, fn, (), YS[0], span).result


def own(fn, ts, ys):
    """NaN where it raises."""

    def at(t, y):
        try:
            return as_real(fn, t, y.copy(), ())
        except (IndexError, KeyError, ValueError):
            return None

    with warnings.catch_warnings(action="ignore"):
        values = list(map(at, ts, ys))
    like = next(x for x in values if x is not None)
    return np.array([np.full(like.shape, np.nan) if x is None else x for x in values], float)


def agree(fns, ts=TS, tolerance=1e-11):
    """All in one compiled program. The derivatives are those at the first times, where the values are finite."""
    functions, ys, count = [function_of(recorded(fn)) for fn in fns], YS[: len(ts)], len(SMOOTH)

    def with_slope(function, t, y):
        value, pull = jax.vjp(function.bound(), t, y)
        in_t, in_y = pull(jnp.ones_like(value))
        return value, in_t + in_y @ DIRECTION

    found = jax.jit(lambda *x: jax.lax.map(lambda x: [with_slope(f, *x) for f in functions], x))(ts, ys)
    for i, (fn, (values, slopes)) in enumerate(zip(fns, found, strict=True)):
        place, expected = f"Function {i}, at line {fn.__code__.co_firstlineno}.", own(fn, ts, ys)
        assert values.shape == expected.shape, place
        np.testing.assert_allclose(values, expected, tolerance, tolerance, err_msg=place)
        above, below = (own(fn, ts[:count] + h, ys[:count] + h * DIRECTION) for h in (1e-6, -1e-6))
        with np.errstate(invalid="ignore"):
            differences = (above - below).reshape(count, -1).sum(1) / 2e-6
        is_finite = np.isfinite(differences)
        np.testing.assert_allclose(slopes[:count][is_finite], differences[is_finite], 1e-5, 1e-5, err_msg=place)


def check_entries(cases, monkeypatch, **options):
    """The `cases` are lists of functions, by the entry of the catalogue that they must reach."""
    reached = set()

    def spy(name, entry, *args, **options):
        reached.add(name)
        return entry(*args, **options)

    for table in catalogue.FUNCTIONS, catalogue.OBJECTS:
        for name in cases.keys() & table.keys():
            monkeypatch.setitem(table, name, functools.partial(spy, name, table[name]))
    agree([fn for fns in cases.values() for fn in fns], **options)
    assert reached == cases.keys()


def called(fn, *args, **options):
    return lambda t, y: fn(t, *args, **options)


def on_array(fn, *args, **options):
    return lambda t, y: fn(t + np.array([[0, 0.5], [-0.25, 0]]), *args, **options)


def on_state(fn, shape, *args, **options):
    return lambda t, y: fn(np.reshape(y, shape), *args, **options)


def fourier():
    cases = {}
    for name in ("fft", "ifft", "rfft", "irfft"):
        one, two, many = (getattr(fft, name + x) for x in ("", "2", "n"))
        cases[f"scipy.fft.{name}"] = [on_state(one, (3, 2), 5, 0, "ortho", False, workers=-1), on_state(one, 6)]
        cases[f"scipy.fft.{name}2"] = [on_state(two, (1, 2, 3), s=(-1, 4), norm="forward")]
        cases[f"scipy.fft.{name}n"] = [on_state(many, (2, 1, 3)), on_state(many, (2, 3), 4)]
    cases["scipy.fft.fftn"].append(lambda t, y: fft.fftn(y.reshape(2, 3) * (1 + 2j), axes=0))
    for name in ("fft", "ifft"):
        cases[f"scipy.fftpack.{name}"] = [on_state(getattr(fftpack, name), (2, 3), 4, 0)]
        shifts = (getattr(module, f"{name}shift") for module in (fft, fftpack))
        cases[f"scipy.fft.{name}shift"] = [on_state(fn, (2, 3), 1) for fn in shifts]
    return cases


def trigonometric():
    def cases(fn):
        def variants(t, y):
            norms = (None, None), ("ortho", None), ("forward", None), ("ortho", False), ("backward", True)
            found = [fn(y, kind, norm=x, orthogonalize=flag) for kind in (1, 2, 3, 4) for x, flag in norms]
            return np.concatenate(found)

        return [
            variants,
            lambda t, y: [fn(y, kind, 70, norm="ortho") for kind in (1, 2, 3, 4)],
            lambda t, y: fn(y.reshape(3, 2) * (1 + 2j), n=2, axis=0),
        ]

    return {f"scipy.fft.{name}": cases(getattr(fft, name)) for name in ("dct", "dst", "idct", "idst")}


def grids():
    grid = interpolate.RegularGridInterpolator
    line, falling = grid((X,), V), grid((X[::-1], [2, 0, -1]), W[0], bounds_error=False)
    box = grid(([-2, 2], X, [-1, 0, 1]), W, bounds_error=False, fill_value=None)
    vectors = grid(([-2, 1], X), W * (1 + 1j), bounds_error=False, fill_value=3)
    nearest = grid((X[::-1], [1, 0, -1]), W[0], "nearest", False, 5)
    whole = grid((np.arange(5), np.arange(2)), np.arange(10).reshape(5, 2) ** 2, bounds_error=False, fill_value=-1)
    return {
        "scipy.interpolate.RegularGridInterpolator": [
            lambda t, y: line([t, 1]),
            lambda t, y: line((np.array([t]),), method="nearest"),
            lambda t, y: falling((t, y[0])),
            lambda t, y: box([y[0], t, y[1]]),
            lambda t, y: box((y[:2, None], t, y[3:])),
            lambda t, y: vectors(np.array([[y[0], t], [0, 1]])),
            lambda t, y: vectors((y[0], t)),
            lambda t, y: nearest((t, y)),
            lambda t, y: whole((t, 0.5)),
        ],
        "scipy.interpolate.interpn": [
            lambda t, y: interpolate.interpn((X, [-2, 0, 2]), W[0], (t, y[0])),
            lambda t, y: interpolate.interpn(([4, 1, 0], [0, 1]), y.reshape(3, 2), [[t, 0.3]], "linear", False, None),
        ],
    }


def interp1ds():
    make, fill = interpolate.interp1d, {"bounds_error": False, "fill_value": ([1, 2, 3], 7)}
    kinds = "linear", "nearest", "nearest-up", "previous", "next", "zero", "slinear", "quadratic", "cubic"
    twice, gap = np.array([0, 1, 1, 2, 3, 3, 4.0]), np.where(X == 3, np.nan, V)
    return {
        "scipy.interpolate.interp1d": [
            *(called(make(X, V, kind, fill_value="extrapolate")) for kind in kinds),
            *(called(make(X[::-1], W[0], kind, axis=0, **fill)) for kind in kinds),
            *(called(make(X, V, kind, bounds_error=True, fill_value=0)) for kind in ("linear", "previous", "cubic")),
            *(on_array(make(X, W, kind, axis=1, bounds_error=False)) for kind in ("linear", "next", "cubic")),
            *(called(make(x, y, fill_value=z)) for x, y in ((twice, V), (X, gap)) for z in (np.nan, "extrapolate")),
            called(make(np.arange(5, dtype=np.uint8), np.array([9, 2, 200, 0, 1], np.uint8))),
            called(make(X, V * (1 + 1j), bounds_error=False, fill_value=2j)),
        ]
    }


def splines():
    cubic, periodic = interpolate.CubicSpline(X, W, axis=1), np.r_[V[:-1], V[0]]
    smooth, broken = interpolate.make_interp_spline(X, W, axis=1), RANDOM.normal(size=(3, 6, 2))
    repeated = interpolate.BSpline([0, 0, 1, 1, 3, 4, 4], [1, 2, 5, 3, 0], 1)
    return {
        "scipy.interpolate.Akima1DInterpolator": [called(interpolate.Akima1DInterpolator(X, V))],
        "scipy.interpolate.CubicHermiteSpline": [called(interpolate.CubicHermiteSpline(X, V, X), 2)],
        "scipy.interpolate.CubicSpline": [
            on_array(cubic),
            *(called(cubic, nu, False) for nu in (1, 3, 4)),
            called(interpolate.CubicSpline(X, periodic, bc_type="periodic"), nu=1),
        ],
        "scipy.interpolate.PchipInterpolator": [called(interpolate.PchipInterpolator(np.arange(5), [3, 1, 4, 1, 5]))],
        "scipy.interpolate.PPoly": [on_array(interpolate.PPoly(broken, X, x)) for x in (True, False, "periodic")],
        "scipy.interpolate.BSpline": [
            on_array(smooth),
            *(called(smooth, nu, extrapolate=False) for nu in (3, 4)),
            called(repeated),
            called(smooth, extrapolate="periodic"),
        ],
    }


def fitpack():
    smoothed, through = interpolate.UnivariateSpline(X, V, s=10), interpolate.InterpolatedUnivariateSpline(X, V, ext=3)
    fitted, tck = interpolate.LSQUnivariateSpline(X, V, [1, 2], k=2), interpolate.splrep(X, V)
    curve, spline = interpolate.splprep([V, X], u=X, s=0)[0], interpolate.BSpline(*tck)
    return {
        "scipy.interpolate.UnivariateSpline": [called(smoothed), lambda t, y: through.derivative()(t)],
        "scipy.interpolate.InterpolatedUnivariateSpline": [on_array(through), called(through, 3, "extrapolate")],
        "scipy.interpolate.LSQUnivariateSpline": [called(fitted, 1, ext) for ext in (0, "zeros", 2)],
        "scipy.interpolate.splev": [
            *(called(interpolate.splev, x, 1) for x in (tck, curve, spline)),
            on_array(interpolate.splev, tck, ext=3),
        ],
    }


def distributions():
    def cases(method):
        normal, logarithmic, gamma = (getattr(x, method) for x in (stats.norm, stats.lognorm, stats.gamma))
        frozen = stats.gamma([0.5, 1, 2.5], scale=2)
        return {
            f"scipy.stats.norm_gen.{method}": [lambda t, y: normal(t, y[0], scale=y[1])],
            f"scipy.stats.lognorm_gen.{method}": [lambda t, y: logarithmic(t, y[0] + 1, 0.5, scale=y[1] + 2)],
            f"scipy.stats.gamma_gen.{method}": [lambda t, y: gamma([t, 1], a=y[0] + 1.5)],
            f"scipy.stats.rv_continuous_frozen.{method}": [called(getattr(frozen, method))],
        }

    return {
        **{name: x for method in ("cdf", "logpdf", "pdf", "sf") for name, x in cases(method).items()},
        "scipy.stats.norm_gen": [lambda t, y: stats.norm(y[0], 2).pdf(t) + stats.norm(1, scale=3).cdf(t)],
        "scipy.stats.lognorm_gen": [lambda t, y: stats.lognorm(s=0.5, scale=np.exp(y)).sf(t)],
        "scipy.stats.gamma_gen": [lambda t, y: stats.gamma(2, loc=y[0]).pdf(x=1)],
    }


def waves():
    def cases(fn):
        fixed = [lambda t, y, x=x: fn(2 * np.pi * t, x) for x in (0, 0.25, 1)]
        return [on_array(fn), lambda t, y: fn(3 * y[1], y[0]), lambda t, y: fn(y, [[0.3], [1]]), *fixed]

    return {"scipy.signal.sawtooth": cases(signal.sawtooth), "scipy.signal.square": cases(signal.square)}


def quadrature():
    simpson, cumulative = integrate.simpson, integrate.cumulative_trapezoid
    return {
        "scipy.integrate.simpson": [
            lambda t, y: [simpson(y[:n], dx=t) for n in range(2, 7)],
            lambda t, y: [simpson(y[:n], x=X[:n] ** 2) for n in range(1, 7)],
            lambda t, y: simpson(y, x=t * X[:0:-1]),
            lambda t, y: simpson(y, x=[0, 1, 1, 2, 2, 3]),
            lambda t, y: simpson(np.outer(y, [1, 1j]), x=W[0, :6, :2].cumsum(0), axis=0),
        ],
        "scipy.integrate.cumulative_trapezoid": [
            lambda t, y: cumulative(y, dx=t),
            lambda t, y: cumulative(y.reshape(3, 2), X[2:5], axis=0, initial=0),
            lambda t, y: cumulative(np.arange(6).reshape(2, 3), y.reshape(2, 3)),
        ],
    }


def matrices():
    with warnings.catch_warnings(action="ignore"):
        outside = np.matrix(RANDOM.normal(size=(6, 6)))
    cases = {
        "numpy.matrix": [
            lambda t, y: (outside**2 * np.matrix(y).T).A1 + (y * outside.I).tolist()[0],
            lambda t, y: np.multiply(outside, y)[1].sum(0) + np.matrix([[t, 1], [2, y[0]]]).T[0, 1],
            lambda t, y: np.clip(outside * np.matrix(y).T, a_min=-1, a_max=t).T * outside,
        ],
        "numpy.asmatrix": [lambda t, y: np.asmatrix(y.reshape(2, 3)).ravel() * (outside + t)[:, :2]],
    }
    for name in (x for x in catalogue.OBJECTS if x.startswith("scipy.sparse.")):
        a = getattr(scipy.sparse, name.rpartition(".")[2])(np.triu(np.asarray(outside)[:4], 1))
        cases[name] = [lambda t, y, a=a: y[:4] @ a + (y[0] * a).dot(y).sum() + (a @ y.reshape(6, 1))[1]]
    cases["scipy.sparse.csr_matrix"].append(lambda t, y, a=scipy.sparse.csr_matrix(outside): a * y)
    return cases


@dataclasses.dataclass
class Rates:
    gain: float = 1.0
    loss: float = 2.0

    def __post_init__(self):
        self.net = self.gain - self.loss


@dataclasses.dataclass(frozen=True)
class Sizes:
    area: float
    depth: float = 3.0


def instances():
    rates, sizes = Rates(loss=5.0), Sizes(2.0, 7.0)
    return {
        "dataclasses.replace": [
            lambda t, y: [dataclasses.replace(rates, gain=t).net, rates.net],
            lambda t, y: (own := dataclasses.replace(sizes, area=y)).area * own.depth,
        ]
    }


def oscillator(t, y):
    return [y[1], np.cos(t) - y[0]]


def earlier_solves():
    def theirs(method, span):
        return integrate.solve_ivp(oscillator, span, [1, 0], method, dense_output=True, rtol=1e-6)

    result, methods = theirs("RK45", (0, 4)), ("RK23", "DOP853", "Radau", "BDF", "LSODA")
    sols = [theirs(method, span).sol for method in methods for span in ((0, 4), (4, 0))]
    return {
        "scipy.integrate.OdeSolution": [*map(called, sols), lambda t, y: result.sol(np.array([t, 1, 2 + y[0]]))],
        "scipy.integrate.OdeResult": [lambda t, y: result.sol(t)[0] + result.sol(1) + result["y"][:, 1] * result.t[1]],
    }


def our_earlier_solves():
    def ours(span, **options):
        return odesolve.solve_ivp(oscillator, span, [1.0, 0.0], dense_output=True, **options)

    result, clipped = ours((0, 4)), ours((0, 4), nonnegative=[False, True]).sol
    traced = jax.jit(lambda: ours((0, 4), t_eval=[4]))()
    return {
        "odesolve.OdeSolution": [called(ours((4, 0)).sol), called(clipped), lambda t, y: result.sol([t, 1])],
        "odesolve.OdeResult": [lambda t, y: result.sol(t)[0] + result.sol(1) + result["y"][:, 1] * result.t[1]],
        "odesolve.TracedSolution": [lambda t, y: traced.sol(t) + traced.sol(np.array([t, 1.0]))[0] + traced.sol(1.0)],
    }


QUICK = waves, fitpack, trigonometric
GROUPS = *QUICK, fourier, quadrature, grids, interp1ds, splines, distributions, instances, matrices
SOLVES = {
    earlier_solves: {"scipy.integrate.OdeResult", "scipy.integrate.OdeSolution"},
    our_earlier_solves: {"odesolve.OdeResult", "odesolve.OdeSolution", "odesolve.TracedSolution"},
}


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("group", [pytest.param(x, marks=() if x in QUICK else slow) for x in GROUPS])
def test_models(group, monkeypatch):
    check_entries(group(), monkeypatch)


@slow
@pytest.mark.parametrize("group", SOLVES)
def test_earlier_solves(group, monkeypatch):
    """Far beyond its ends, a solution's own rounding errors are large."""
    cases = group()
    assert cases.keys() == SOLVES[group]
    check_entries(cases, monkeypatch, ts=np.r_[SMOOTH[:5], -1e-3, 4.001, 4.01, TS[len(SMOOTH) :]])


def test_every_entry_has_a_case():
    """Those of pandas are in a file of their own."""
    elsewhere = {name for x in (linalg, scalar_math) for name in x.FUNCTIONS | x.OBJECTS}
    names = {x for x in catalogue.FUNCTIONS | catalogue.OBJECTS if not x.startswith("pandas.")} - elsewhere
    assert names == {name for cases in (*(group() for group in GROUPS), *SOLVES.values()) for name in cases}


@pytest.mark.parametrize("method", ["RK45", "DOP853", "LSODA"])
def test_a_solution_is_continued_far_beyond_its_ends(method):
    sol = integrate.solve_ivp(oscillator, (0, 4), [1, 0], method, dense_output=True, **TIGHT).sol
    ts, table = np.r_[-1e4, -3, np.linspace(0, 4, 99), 5, 50, 1e4], interpolate.PPoly(*solutions._pieces(sol)[::-1])
    close(table(ts), sol(ts).T, 1e-9, 1e-12)
    close(table(ts[2:-3]), sol(ts[2:-3]).T, 1e-12)


def test_a_solution_is_sampled_once_and_is_not_kept_alive(monkeypatch):
    calls, sampled = [], solutions.sampled
    monkeypatch.setattr(solutions, "sampled", lambda *args: calls.append(1) or sampled(*args))
    monkeypatch.setattr(solutions, "_sampled", type(solutions._sampled)())
    sol = integrate.solve_ivp(oscillator, (0, 4), [1, 0], dense_output=True).sol
    recorded(called(sol)), recorded(called(sol))
    assert len(calls) == 1
    sol.interpolants[-1] = sol.interpolants[0]
    recorded(called(sol))
    assert len(calls) == 2
    del sol
    gc.collect()
    assert not solutions._sampled


@slow
def test_the_tails_of_a_gamma_distribution():
    shapes = np.array([1e-3, 0.1, 0.5, 1, 2, 7.5, 30, 399])[:, None]
    spreads = np.array([0, 1, 1.99, 2.01, 3, 10, 30])

    def tails(t, y):
        a = shapes + t
        z = np.hstack([a * [1e-9, 0.1, 0.7, np.inf], a + 2 + spreads * np.sqrt(a)])
        return [stats.gamma.cdf(z, a), stats.gamma.sf(z, a), stats.gamma.sf(z + 900, 1000)]

    close(jax.jit(function_of(recorded(tails)).bound())(0.0, YS[0]), tails(0.0, YS[0]), 1e-10, 1e-300)


CUBIC_GRID = interpolate.RegularGridInterpolator((X,), V, "cubic")
SPLINE, FROZEN = interpolate.UnivariateSpline(X, V, s=0, ext=3), stats.norm(1, 2)
WITH_NAN = interpolate.interp1d(X, np.where(X == 3, np.nan, V), "cubic")
RESULT = integrate.solve_ivp(oscillator, (0, 1), [1, 0])


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda t, y: fft.hfft(y), "calls `hfft` on"),
        (lambda t, y: fft.fft(y, plan=None), "calls `fft` with `plan`"),
        (lambda t, y: fft.dct(y, overwrite_x=True), "overwrite"),
        (lambda t, y: fft.fft(y.astype(np.float32)), "float32"),
        (lambda t, y: fftpack.rfft(y), "calls `rfft` on"),
        (lambda t, y: CUBIC_GRID([t]), "'cubic'"),
        (lambda t, y: SPLINE(t, 1), "ext=3"),
        (lambda t, y: SPLINE(1j * t), "complex"),
        (lambda t, y: SPLINE(t, int(t)), "`nu`"),
        (lambda t, y: WITH_NAN(t), "not finite"),
        (lambda t, y: stats.gamma.cdf(t, 1e5), "above 1000"),
        (lambda t, y: stats.beta.pdf(t, 1, 2), "calls `pdf` on"),
        (lambda t, y: stats.expon().cdf(t), "calls `cdf` on"),
        (lambda t, y: stats.norm(t).ppf(0.5), "`.ppf`"),
        (lambda t, y: integrate.simpson(y, dx=y), "`dx`"),
    ],
)
def test_refusals(fn, reason):
    with pytest.raises(UntraceableError) as caught:
        recorded(fn)
    assert reason in caught.value.reason and "test_libraries.py" in caught.value.place


@pytest.mark.parametrize(
    "fn",
    [
        lambda t, y: stats.norm.rvs(),
        lambda t, y: stats.gamma.rvs(2, t),
        lambda t, y: stats.norm(t).rvs(),
        lambda t, y: FROZEN.rvs(),
        lambda t, y: RESULT["y"].fill(0),
        lambda t, y: RESULT.update(t=None),
        lambda t, y: RESULT.clear(),
    ],
)
def test_side_effects(fn):
    with pytest.raises(SideEffectError):
        recorded(fn)
    assert RESULT.t is not None and RESULT.y.any()


@slow
@pytest.mark.filterwarnings("error")
def test_the_derivative_in_the_frequency_of_a_square_wave():
    """The integral is a triangular wave, which at 2.3 periods has risen for 0.3 of one."""

    def end(frequency):
        def field(t, y):
            return signal.square(2 * np.pi * frequency * t)

        return odesolve.solve_ivp(field, (0, 1), [0.0], t_eval=[1], **TIGHT).y[0, 0]

    close(end(2.3), 0.3 / 2.3, 1e-9)
    close(jax.jit(jax.grad(end))(2.3), 2 / 2.3**2)


@slow
@pytest.mark.filterwarnings("error")
def test_a_narrow_jump_in_a_spline_is_located():
    pulse = interpolate.PPoly([[0, 0, 0], [0, 0, 0], [0, 1, 0]], [0, 50, 50.5, 100])
    close(odesolve.solve_ivp(lambda t, y: pulse(t - 1), (1, 100), [0.0], **TIGHT).y[0, -1], 0.5, 1e-9)


@slow
@pytest.mark.filterwarnings("error")
def test_a_solve_driven_by_another():
    def total(rate, solve=odesolve.solve_ivp):
        first = solve(lambda t, y: -rate * y, (0, 2), [1.0], t_eval=[2], dense_output=True, **TIGHT)
        return odesolve.solve_ivp(lambda t, y: np.sqrt(first.sol(t)[0]), (0, 2), [0.0], t_eval=[2], **TIGHT).y[0, 0]

    def exact(rate):
        return 2 * (1 - jnp.exp(-rate)) / rate

    close([total(0.7), total(0.7, integrate.solve_ivp)], exact(0.7), 1e-8)
    close(jax.jit(jax.value_and_grad(total))(0.7), jax.value_and_grad(exact)(0.7))
