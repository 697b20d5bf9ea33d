"""Repeated scalar code as array code: against the code as it was written, and in solves against SciPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg

import odesolve as ode
from odesolve._field import grouping
from odesolve._field.field import Field
from odesolve._field.grouping import formulas
from odesolve._tracing.closure import closure_convert
from odesolve._tracing.jaxprs import walk
from tests.common import close

slow = pytest.mark.slow


def length(jaxpr):
    return len(list(walk(jaxpr.eqns)))


def always_grouped(monkeypatch, fn, *args, cut=None):
    """However short it is, and however little that gains."""
    monkeypatch.setattr(grouping, "_FEWEST_EQUATIONS", 0)
    monkeypatch.setattr(formulas, "_LEAST_GAIN", 0)
    if cut is not None:
        monkeypatch.setattr(formulas, "_CUTS", [cut])
    written, constants = closure_convert(fn, *args)
    found = grouping.with_repeats_grouped(written, constants)
    assert found[0] is not written
    return functools.partial(*found)


@jax.jit
def hill(x, k):
    return x**2 / (k**2 + x**2)


@jax.jit
def both(x, k):
    return x * k, x - k


SIZE = 12
LAWS = [
    lambda a, b, c: a * b * c,
    lambda a, b, c: a * b / (1.5 + c * c) - 2 * a,
    lambda a, b, c: jnp.where(a > b, jnp.sin(c), 0),
    lambda a, b, c: hill(a, 1 + b * b) + (-c),
    lambda a, b, c: both(a, b)[1] * both(b, c)[0],
    lambda a, b, c: jnp.maximum(a, 0.7) - (b - (c + a)) + abs(b) ** 1.5,
    lambda a, b, c: jax.nn.softplus(a) * jax.lax.stop_gradient(b) + jnp.floor(3 * c),
    lambda a, b, c: jnp.linalg.norm(jnp.array([a, b + 3, c])) + jnp.stack([a, c]) @ jnp.stack([b, b]),
    lambda a, b, c: jax.lax.cond(a > 0.5, lambda: b * c, lambda: b + c),
    lambda a, b, c: (jnp.exp(1j * a) * b).imag + jnp.float32(2) * c,
    lambda a, b, c: jnp.interp(a, np.array([0, 1, 2.0]), np.array([1, 3, 2.0])) + b,
]


def random_field(seed):
    """Of `(p, t, y)`. It reads, combines and writes elements in many ways, and the same on each call."""

    def field(p, t, y):
        random = np.random.default_rng(seed)
        laws = [LAWS[i] for i in random.choice(len(LAWS), 3)]
        pool, grid, change = [t, *y], y.reshape(3, 4), jnp.zeros(SIZE)

        def place():
            return int(random.integers(-SIZE, SIZE))

        def operand():
            readers = [
                lambda: pool[random.integers(len(pool))], lambda: y[place()], lambda: p[place()],
                lambda: grid[place() % 3][place() % 4], lambda: grid.T[::-1][place() % 4, place() % 3],
                lambda: change[place()], lambda: jnp.asarray(random.random()), lambda: grid[place() % 3].sum(),
            ]  # fmt: skip
            return readers[random.choice(8, p=[0.3, 0.3, 0.15, 0.05, 0.05, 0.05, 0.05, 0.05])]()

        for _ in range(30):
            pool.append(value := jnp.tanh(laws[random.integers(3)](operand(), operand(), operand())))
            before, way = change, random.integers(8)
            if way < 3:
                change = change.at[place()].add(value)
            elif way == 3:
                change = change.at[place()].set(value)
            elif way == 4:
                change = change.at[2:6].add(value * grid[place() % 3])
                change = change.at[2:6].add(grid[0] - grid[1] + grid[2] - value * grid[1])
            elif way == 5:
                grid = grid.at[place() % 3, place() % 4].set(value)
            elif way == 6:
                change = change.at[SIZE + 1].set(value).at[np.array([1, 1])].add(value)
            pool.append(before[place()])
        sums = [
            sum((operand() * sign for sign in random.choice([1, 2], random.integers(1, 15)).tolist()), -t) for _ in y
        ]
        return change + jnp.array([x - operand() for x in sums]), grid

    return field


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(x, marks=slow) for x in range(2, 8))])
def test_a_random_field_keeps_its_values_and_derivatives(seed, monkeypatch):
    field, random = random_field(seed), np.random.default_rng(seed)
    point, tangents = ((random.random(SIZE), np.array(random.random()), random.random(SIZE)) for _ in range(2))
    grouped = always_grouped(monkeypatch, field, *point, cut=formulas._CUTS[seed % len(formulas._CUTS)])

    def everything(fn):
        value, pullback = jax.vjp(fn, *point)
        return jax.tree.leaves((value, pullback(value), jax.jvp(fn, point, tangents)[1]))

    for found, expected in zip(*(jax.jit(everything, static_argnums=0)(x) for x in (grouped, field)), strict=True):
        close(found, expected, 1e-11, 1e-12)


def test_a_sum_is_added_in_the_order_in_which_it_is_written(monkeypatch):
    def field(t, y):
        return jnp.array([sum([y[1], y[2], *[y[3]] * i], y[0]) for i in range(1, 20)])

    y = np.array([1.0, 1e17, -1e17, 0.25])
    close(always_grouped(monkeypatch, field, 0.0, y, cut=formulas._CUTS[2])(0.0, y), 0.25 * np.arange(1, 20), 0, 0)


def test_an_infinite_slope_that_is_not_asked_for_spoils_no_derivative(monkeypatch):
    def field(fixed, rates, t, y):
        roots = [jnp.sqrt(2 * x) for x in (*fixed, *rates, *y[:4])]
        flags = [jnp.sqrt(2 * x) > 1 for x in y[4:]]
        return jnp.array([x * y[0] for x in roots]) * jnp.array(flags).sum()

    fixed, rates, y = np.zeros(4), np.arange(1, 5.0), np.array([1, 2, 3, 4, 0, 0, 0, 5.0])
    grouped = always_grouped(monkeypatch, field, fixed, rates, 0.0, y)
    for derivative in jax.jacfwd, jax.jacrev:
        found, expected = (jax.jit(derivative(fn, (1, 3)))(fixed, rates, 0.0, y) for fn in (grouped, field))
        close(np.hstack(found), np.hstack(expected))
        assert np.isfinite(np.hstack(found)).all()


def network(species=60, reactions=240):
    """First-order reactions, as a generator writes them, and their matrix."""
    random = np.random.default_rng(0)
    pairs = [random.choice(species, 2, replace=False).tolist() for _ in range(reactions)]

    def field(t, y, k):
        y, terms = list(y), [[] for _ in range(species)]
        for rate, (a, b) in zip(k, pairs, strict=True):
            flux = rate * y[a]
            terms[a].append(-flux)
            terms[b].append(flux)
        return [sum(x, 0 * y[0]) for x in terms]

    def matrix(k):
        sources, targets = np.transpose(pairs)
        return jnp.zeros((species, species)).at[targets, sources].add(k).at[sources, sources].add(-k)

    return field, matrix, random.uniform(0.1, 2, reactions), random.random(species)


@pytest.mark.parametrize("solver", [ode.Tsit5(), pytest.param(ode.BDF(), marks=slow)], ids=["Tsit5", "BDF"])
def test_a_generated_network_is_short_and_has_its_gradient(solver):
    field, matrix, k, y0 = network()
    term = ode.ODETerm(lambda t, y, k: jnp.array(field(t, y, k)))
    assert length(Field.of(lambda t, y: [term.vf(t, y[0], k + 0 * t)], 0.0, [y0]).jaxpr) < 100

    def final(k):
        controller = ode.PIDController(1e-9, 1e-11)
        return ode.diffeqsolve(term, solver, 0, 1, None, y0, k, stepsize_controller=controller).ys[0, 0]

    expected = jax.jit(jax.value_and_grad(lambda k: (jax.scipy.linalg.expm(matrix(k)) @ y0)[0]))(k)
    for found, exact in zip(jax.value_and_grad(final)(k), expected, strict=True):
        close(found, exact, 1e-5, 1e-7)


def rod(t, u, heat, start):
    change = np.zeros(len(u))
    for i in range(1, len(u) - 1):
        source = heat * np.where(t > start + i / 100, 1.0, 0.0)
        change[i] = 3 * (u[i - 1] - 2 * u[i] + u[i + 1]) - 0.1 * max(u[i], 0.5) + source
    return change


@slow
def test_a_loop_over_nodes_keeps_its_switches(monkeypatch):
    lengths, of = [], Field.of.__func__
    monkeypatch.setattr(Field, "of", classmethod(lambda *x: (lengths.append(length((f := of(*x)).jaxpr)), f)[1]))

    def total(library, start, **options):
        return library.solve_ivp(rod, (0, 3), np.zeros(100), t_eval=[3], args=(2.0, start), **options).y.sum()

    ours = functools.partial(total, ode, rtol=1e-9, atol=1e-11)
    low, expected, high = (total(scipy.integrate, x, rtol=1e-9, atol=1e-11) for x in (0.99, 1.0, 1.01))
    close(ours(1.0), expected, 1e-6)
    close(jax.grad(ours)(1.0), (high - low) / 0.02, 1e-4)
    assert 0 < max(lengths) < 200


@slow
def test_a_spike_in_a_table_that_a_long_field_reads():
    field, _, k, y0 = network()
    ts, dose = np.linspace(0, 10, 3001), 300.0 * (np.arange(3001) == 2400)

    def dosed(t, y, _):
        return jnp.array(field(t, y, k)).at[0].add(jnp.interp(t, ts, dose) + jnp.where(t < 1, 2, 0))

    controller = ode.PIDController(1e-6, 1e-9)
    solution = ode.diffeqsolve(ode.ODETerm(dosed), ode.Tsit5(), 0, 10, None, y0, stepsize_controller=controller)
    close(solution.ys.sum(), y0.sum() + 3, 1e-6)


@slow
def test_a_table_that_each_node_reads_at_its_state():
    """The rate is 1 up to 2, and y - 1 beyond."""
    xs, y0 = np.linspace(0, 100, 2001), np.linspace(0, 1, 40)
    rates = np.maximum(xs - 1, 1)

    def field(t, y, k):
        return jnp.array([k * jnp.interp(y[i], xs, rates) for i in range(40)])

    def final(k):
        controller = ode.PIDController(1e-10, 1e-10)
        return ode.diffeqsolve(ode.ODETerm(field), ode.Tsit5(), 0, 3, None, y0, k, stepsize_controller=controller).ys[0]

    assert length(Field.of(lambda t, y: [field(t, y[0], 1.0)], 0.0, [y0]).jaxpr) < 200
    value, slope = jax.jvp(final, (jnp.array(1.0),), (jnp.array(1.0),))
    close([value, slope], [1 + np.exp(1 + y0), 3 * np.exp(1 + y0)], 1e-5)


def test_pairs_of_bodies_are_one_formula():
    def gravity(t, state):
        x, pulls = state[0].reshape(-1, 3), jnp.zeros((12, 3))
        for i, j in np.transpose(np.triu_indices(12, 1)).tolist():
            apart = x[j] - x[i]
            pull = apart / jnp.sqrt(apart @ apart) ** 3
            pulls = pulls.at[i].add(pull).at[j].add(-pull)
        return [pulls.ravel()]

    x = np.random.default_rng(0).normal(size=(12, 3))
    field, apart = Field.of(gravity, 0.0, [x.ravel()]), x[None] - x[:, None]
    expected = np.sum(apart / (np.sum(apart**2, -1) + np.eye(12))[..., None] ** 1.5, 1)
    close(field.function(field.constants, 0.0, [x.ravel()])[0], expected.ravel())
    assert length(field.jaxpr) < 150
