"""What is recorded of a NumPy function, against the function itself. Derivatives are against its differences."""

import cmath
import collections
import dataclasses
import enum
import functools
import itertools
import logging
import math
import operator
import random
import time
import types
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.sparse
import scipy.special
from scipy import interpolate

from odesolve import solve_ivp
from odesolve._numpy.form import function_of
from odesolve._numpy.record import record
from odesolve._numpy.refusals import SideEffectError, UntraceableError
from odesolve._scipy import callers
from tests.common import close
from tests.scipy import helpers
from tests.scipy.programs import program

RANDOM = np.random.default_rng(0)
TS, YS = RANDOM.uniform(0, 4, 12), RANDOM.uniform(-2, 2, (12, 4))
A, GRID = RANDOM.normal(size=(4, 4)), np.linspace(0, 4, 9)
TABLE = np.cos(GRID)


def recorded(fn, *args, y0=YS[0]):
    return function_of(record(callers.field, fn, args, y0, (0, 4)).result)


def agree(fn, *args, ts=TS, ys=YS, has_slopes=True):
    function = recorded(fn, *args, y0=ys[0])

    def own(step):
        return np.array([callers.field(fn, t + step, y + step * direction, args) for t, y in zip(ts, ys, strict=True)])

    def with_slope(t, y):
        value, pull = jax.vjp(function.bound(), t, y)
        in_t, in_y = pull(jnp.ones_like(value))
        return value, in_t + in_y @ direction

    direction = np.cos(np.arange(ys.shape[1]))
    values, slopes = jax.jit(lambda *x: jax.lax.map(lambda x: with_slope(*x), x))(ts, ys)
    close(values, own(0), 1e-11)
    if has_slopes:
        close(slopes, (own(1e-6) - own(-1e-6)).sum(1) / 2e-6, 1e-5)


def filled_in(t, y):
    out = np.empty_like(y)
    out[0], out[1:3] = y[1], y[2:] * t
    out[-1] = 7
    out[[0, 2]] += y[:2]
    out[np.array([True, False, False, True])] *= 2
    return out


def through_views(t, y):
    out = -y
    tail, square = out[1:], out.reshape(2, 2)
    tail += (t > 2) * y[:-1]
    square.T[0] *= y[3]
    square[1][1] = tail[0]
    np.flip(out)[0] += square.ravel()[1]
    first, second = np.split(out, 2)
    second -= first
    copy = square.T.ravel()
    copy[0] = 99
    return out + tail[-1]


def aliases(t, y):
    old, element = y.copy(), y[0]
    same = np.asarray(y)
    same[0] = 5
    other = np.array(y)
    other[1] = 6
    np.add(old, y, out=old)
    np.add.at(old, [0, 0, 1], y[1:])
    return old + other + element + np.divide(1, y, out=np.zeros(4), where=y > 0)


def masked(t, y):
    out = np.zeros(4)
    out[y > 0] = np.sqrt(y[y > 0]) * TABLE[:4][y > 0]
    low = y < -1
    out[low] += t
    y[y < 0] = 0
    return out + y + y[low].sum() + np.sum(out[low] ** 2)


def loops(t, y):
    force = np.zeros((2, 2))
    for i in range(2):
        for j, x in enumerate(y[:2]):
            if i != j:
                force[i, j] += x * y[2 + i]
    np.fill_diagonal(force, t)
    source = TABLE[:4].copy()
    source[0] += y[0]
    return force.flatten() + source + [sum(y), sum(x**2 for x in y), len(y), y.size]


def branches(t, y):
    if t < 1:
        return -y
    if 1 <= t < 2 and y[0] > 0:
        k = math.sqrt(y[0])
    elif y[1] > 0 or not y[2] < 1:
        k = np.log(y[1]) if y[1] > 0 else 2
    else:
        k = y[3]
    return [k * y[0], 1 if any(x > 1.5 for x in y) else t, y[2] if np.all(y < 1.9) else 0, k]


def incomplete(t, y):
    """Paths that cannot be taken leave `k` unbound."""
    if t < 2:
        k = 1
    if t >= 2:
        k = 3
    if y[0] > 9:
        raise ValueError(f"{y[0]:.2f} is too large.")
    return k * y


def local_import(t, y):
    import math as m

    from numpy import array

    return array([m.sin(x) for x in y], dtype=float)


def by_type(t, y):
    assert (
        isinstance(y, np.ndarray)
        and type(y) is np.ndarray
        and isinstance(t, float | int)
        and np.isscalar(t)
        and y.dtype == float
    )
    try:
        with np.errstate(divide="ignore"):
            return math.cos(y[0]) * np.ones(np.shape(y))
    except TypeError:
        return 0 * y


def python_numbers(t, y):
    wave = math.sin(3 * t)
    count = (wave > 0) + (float(y[0]) > 0.2) + (y[1].item() > 0) + ~(math.cos(t) > 0)
    return [count, (wave > 0) - (wave < 0), (y[0] > 0) + (wave > 0), isinstance(round(t), int) + (type(wave) is float)]


def with_handlers(t, y):
    try:
        return math.sqrt(y[0]) / math.floor(t) * TABLE[int(3 * t)] * INTERPOLANTS["linear"](t + 1) * y
    except ValueError:
        return -y
    except (IndexError, ZeroDivisionError):
        return 2 * y


class Mode(enum.Enum):
    ON = 1


class Base:
    offset = 0.5

    def __call__(self, t, y):
        return np.array([*y[1:], math.tanh(y[0])]) + self.offset


@dataclasses.dataclass
class Model(Base):
    matrix: typing.Any
    mode: Mode = Mode.ON

    @property
    def gain(self):
        return np.zeros(4) + self.twice(3)

    @staticmethod
    def twice(x):
        return 2 * math.exp(x / 9)

    def __call__(self, t, y):
        return super().__call__(t, y) * self.gain + self.matrix @ y * (self.mode is Mode.ON) + Model.twice(t)


class Pair(typing.NamedTuple):
    a: float
    b: typing.Any


@dataclasses.dataclass(frozen=True)
class Rates:
    up: float = 1.5
    down: int = 2


@functools.lru_cache
def cached(x):
    return math.cos(x)


SPARSE, SCATTERED = scipy.sparse.diags([1.0, -2, 1], [-1, 0, 1], (4, 4)), scipy.sparse.coo_array(A * (A > 0.3))
VECTORISED = np.vectorize(lambda x: x if x > 0 else math.sin(x))
FUNCTIONS = {
    **{x.__name__: x for x in (filled_in, through_views, aliases, masked, loops, branches, incomplete)},
    **{x.__name__: x for x in (local_import, by_type, python_numbers, with_handlers)},
    "arithmetic": lambda t, y: (2 - y) / (3 + t) * +(y**2) - 2**y + abs(y) ** 1.5 + y % 0.7 + y // 0.9 - 1 / (y + 9),
    "ufuncs": lambda t, y: np.tanh(y) + np.arctan2(y, t) + np.hypot(y, 1) + np.maximum(y, 0) + np.heaviside(y, 0.5),
    "math": lambda t, y: [math.log(t, 2), math.atan2(*y[:2]), math.erf(y[2]) + math.gamma(t), math.floor(t) * math.pi],
    "more math": lambda t, y: [math.hypot(*y), math.pow(t, y[0]), math.fsum(y), cmath.exp(1j * y[3]).real],
    "builtins": lambda t, y: [max(y[0], 0, t), min(y) + round(t), float(y[2]) * int(t), max(y, key=abs)],
    "helpers": lambda t, y: helpers.rotated(y) * helpers.rate(t) + cached(t),
    "method": Model(A),
    "products": lambda t, y: np.dot(A, y) + y @ A + A.dot(y) + np.outer(y, y).sum(0) + np.einsum("ij,j", A, y),
    "lists": lambda t, y: np.dot([[1, 2]] * 4, [t, y[0]]) + np.linalg.norm([y[0], t]) + np.sin([*y]) + np.r_[0, y[1:]],
    "linalg": lambda t, y: np.linalg.solve(A + np.diag(y + 9), y) + np.linalg.norm(y, np.inf) * scipy.linalg.inv(A) @ y,
    "stencils": lambda t, y: np.roll(y, 1) + np.diff(y, prepend=0) + np.gradient(y, 0.1) + np.pad(y, 1, "edge")[2:],
    "more stencils": lambda t, y: np.convolve(y, [1, -2, 1], "same") + np.cumsum(y[::-1]) + np.sort(y) + y.mean(),
    "joins": lambda t, y: (
        np.concatenate(([t], np.cross(y[:3], [0, 1, t]))) + np.hstack([y[2:], 1, t]) + np.append(y[1:], 2)
    ),
    "choices": lambda t, y: np.where(y > 0, y, t) + np.clip(y, -1, t) + np.select([y < -1, y < 1], [y, 2], t),
    "pieces": lambda t, y: np.piecewise(y, [y < 0], [np.sin, 2]) + VECTORISED(y) + np.polyval([1, 2, 3], y),
    "outer": lambda t, y: np.subtract.outer(y, y).max(1) + np.add.reduce(y) + np.full(4, t) + np.full_like(y, y[0]),
    "fft": lambda t, y: np.fft.ifft(1j * np.fft.fftfreq(4) * np.fft.fft(y)).real + np.fft.irfft(np.fft.rfft(y) ** 2),
    "lookups": lambda t, y: np.interp(t, GRID, TABLE) * y + TABLE[int(2 * t)] + TABLE[np.searchsorted(GRID, t)],
    "special": lambda t, y: (
        scipy.special.expit(y) + scipy.special.exprel(y) + scipy.special.softmax(y) * scipy.special.i0(t)
    ),
    "sparse": lambda t, y: (
        SPARSE @ y + SCATTERED.dot(y) + y @ SCATTERED + (2 * SPARSE.T + SCATTERED) @ y + t * SPARSE @ y
    ),
    "sparse matrix": lambda t, y: (SPARSE.tocsc() * np.stack([y, t * y], 1)).sum(1),
    "jax": lambda t, y: jnp.array([jnp.sin(t), np.cos(t), *jax.nn.softplus(y[2:])]).at[1].add(1 if t > 2 else y[0]),
    "operator": lambda t, y: functools.reduce(operator.mul, y) * np.ones(4) + list(map(math.exp, y)),
    "doses": lambda t, y: sum(math.exp(d - t) for d in np.linspace(0.1, 3.9, 12) if t >= d) * y,
    "floors": lambda t, y: np.sqrt(2 * np.maximum(y, 0)) + max(y[0], 0) ** 0.3 + np.poly1d([1, 2, 3])(t),
    "one number": lambda t, y: t * y[0],
}


QUICK = (
    "filled_in",
    "through_views",
    "masked",
    "branches",
    "python_numbers",
    "helpers",
    "method",
    "fft",
    "sparse",
    "jax",
)


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in FUNCTIONS])
def test_a_function(name):
    agree(FUNCTIONS[name])


ROWS = np.stack([TABLE, GRID], 1)
INTERPOLANTS = {
    **{kind: interpolate.interp1d(GRID, TABLE, kind) for kind in ("linear", "cubic", "zero", "nearest", "next")},
    "filled": interpolate.interp1d(GRID[2:-2], TABLE[2:-2], "previous", bounds_error=False, fill_value=(3, 4)),
    "extrapolated": interpolate.interp1d(GRID[2:-2], ROWS[2:-2].T, fill_value="extrapolate"),
    "quadratic rows": interpolate.interp1d(GRID[2:], ROWS[2:], "quadratic", 0, bounds_error=False, fill_value=0),
    "CubicSpline": interpolate.CubicSpline(GRID[1:-1], ROWS[1:-1]),
    "periodic": interpolate.CubicSpline([0, 0.4, 1.1], [1, 2, 1], bc_type="periodic"),
    "derivative": functools.partial(interpolate.CubicSpline(GRID, TABLE), nu=1),
    "PchipInterpolator": interpolate.PchipInterpolator(GRID, ROWS.T, axis=1),
    "BSpline": interpolate.make_interp_spline(GRID, TABLE, 5),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in ("linear", "CubicSpline") else pytest.mark.slow) for x in INTERPOLANTS]
)
def test_an_interpolant(name):
    agree(lambda t, y, table: y * np.sum(table(t)) + np.ravel(table(abs(y)))[-4:], INTERPOLANTS[name])


def test_parameters():
    def field(t, y, table, space, pair, rates, ordered, *, power):
        (up, down), (a, b) = dataclasses.astuple(rates), pair
        first = next(iter(ordered.values())) if isinstance(table["k"], float) and table["k"] > 0 else 0
        return table["k"] * table.get("f")(space.matrix @ y) + a * b[1] + pair.b * up / down + first * abs(y) ** power

    space, ordered = types.SimpleNamespace(matrix=SPARSE), collections.OrderedDict(z=2.0, a=1.0)
    agree(functools.partial(field, power=1.3), {"k": 0.3, "f": np.sin}, space, Pair(2, A[0]), Rates(), ordered)


@pytest.mark.slow
@pytest.mark.parametrize("modules", [None, "numpy", "math"])
def test_lambdify(modules):
    sympy = pytest.importorskip("sympy")
    t, *y = sympy.symbols("t a b c d")
    rates = [sympy.sin(y[0]) / 3, sympy.Piecewise((y[1], t < 2), (t**2, True)), sympy.Max(y[2], 0), sympy.exp(y[3] * t)]
    agree(sympy.lambdify((t, y), rates, modules, cse=True))
    matrix = sympy.lambdify((t, y), sympy.Matrix(rates))
    agree(lambda t, y: matrix(t, y).flatten())


def test_complex_numbers():
    agree(
        lambda t, y: -1j * (A + 1j * A.T) @ y * abs(y[0]) + y.conj() * np.exp(1j * t),
        ys=YS + 1j * YS[::-1],
        has_slopes=False,
    )


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(i, marks=pytest.mark.slow) for i in range(2, 24))])
def test_a_random_function(seed):
    agree(program(seed))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:odesolve cannot trace")
@pytest.mark.filterwarnings("ignore:For `fun`.*writes to its")
@pytest.mark.parametrize("seed", range(100, 104))
def test_a_random_function_in_a_solve_under_jit_and_grad(seed):
    """The function sees a state that goes round a circle, and drives four more. So no solution slides on a switch."""

    def field(t, y, speed):
        inner = np.array([y[0], y[1], 0.6 - y[0], 0.5 * y[1] - 0.2])
        return np.concatenate([[-speed * y[1], speed * y[0]], np.tanh(fn(t, inner) / 9) - y[2:]])

    def total(solve, speed, **options):
        y0 = [1.0, 0.1, 0, 0, 0, 0]
        return solve(field, (0.05, 3.9), y0, "RK45", [3.9], args=(speed,), rtol=1e-10, atol=1e-11, **options).y.sum()

    fn = program(seed, 6)
    with np.errstate(invalid="ignore"):
        more, less = (total(scipy.integrate.solve_ivp, 1 + h, max_step=0.02) for h in (1e-3, -1e-3))
    value, slope = jax.jit(jax.value_and_grad(functools.partial(total, solve_ivp)))(1.0)
    close(value, (more + less) / 2, 2e-5)
    close(slope, (more - less) / 2e-3, 1e-3)


def test_new_numbers_keep_the_program():
    def field(t, y, k, p, weights):
        return k * y**p * weights + [k, 1, 2.5, np.maximum(t, k)] if t > k else SPARSE * k @ y

    programs = {recorded(field, *x).program for x in ((3, 4, A[0]), (0.7, 1.5, A[1]), (5.5, 0.5, A[2]))}
    assert len(programs) == 1


def test_independent_branches_are_merged_where_they_differ():
    def field(t, y):
        return np.sin(A @ [x if x > 0 else 2 * x for x in y]) + (1 if t > 2 else y[0])

    agree(field)
    assert str(jax.make_jaxpr(recorded(field).bound())(1.0, YS[0])).count("dot_general") == 1


def test_drag_at_rest_has_a_derivative():
    field = recorded(lambda t, y: np.linalg.norm(y) * y + y).bound()
    close(jax.jacfwd(field, 1)(0.0, np.zeros(4)), np.eye(4))


LOG, BUFFER, MEMO, COUNT, GENERATOR = [], np.zeros(4), {}, 0, np.random.default_rng(0)


def counting(t, y):
    global COUNT
    COUNT += 1


def with_a_cell():
    last = 0

    def field(t, y):
        nonlocal last
        last = t

    return field


EFFECTS = {
    "a log": lambda t, y: LOG.append(t),
    "a log, at times": lambda t, y: t > 3 and LOG.append(t),
    "a dict": lambda t, y: MEMO.update(last=t),
    "a buffer": lambda t, y: np.sin(y, out=BUFFER),
    "a view of a buffer": lambda t, y: BUFFER[1:].fill(t),
    "a global": counting,
    "a cell": with_a_cell(),
    "an attribute": lambda t, y, model=Model(A): setattr(model, "offset", model.offset + t),
    "a print": lambda t, y: print(t),
    "logging": lambda t, y: logging.getLogger("model").warning("called"),
    "an iterator": lambda t, y, numbers=itertools.count(): next(numbers),
    "the clock": lambda t, y: time.time(),
    "random": lambda t, y: random.random(),
    "np.random": lambda t, y: np.random.rand(),
    "a generator": lambda t, y: GENERATOR.normal(),
}


@pytest.mark.parametrize("effect", EFFECTS.values(), ids=EFFECTS)
def test_a_side_effect_is_refused_and_does_not_happen(effect, capsys):
    with pytest.raises(SideEffectError):
        recorded(lambda t, y: (effect(t, y), y)[1])
    assert not (LOG or MEMO or COUNT or BUFFER.any() or capsys.readouterr().out)


def halved(t, y):
    while y @ y > 1:
        y = y / 2
    return t * y


def caught(t, y):
    try:
        return scipy.special.jv(0, y)
    except Exception:
        return y


@pytest.mark.parametrize(
    ("fn", "line", "words"),
    [
        (halved, 1, "more than 128 ways"),
        (caught, 2, "calls `jv`"),
        (lambda t, y: [1, 2, 3, 4, 5][int(y[0])] * y, 0, "indexes with"),
        (lambda t, y: np.linalg.eigvals(np.diag(y)), 0, "calls `eigvals`"),
        (lambda t, y: {0: 1, 1: 2}[int(y[0])] * y, 0, "looks up in a dictionary"),
        (lambda t, y: y * len(y[y > 0]), 0, "length of an array"),
        (lambda t, y: np.pad(y[1:], (0, 1), lambda *_: None) + np.unique(y), 0, "`unique`"),
    ],
)
def test_a_refusal_names_the_line_and_the_operation(fn, line, words):
    with pytest.raises(UntraceableError, match=f"test_recording.py:{fn.__code__.co_firstlineno + line} .*{words}"):
        recorded(fn)
