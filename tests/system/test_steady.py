"""`steady_state`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.special

import odesolve as ode
from benchmarks.constrained import pendulum
from tests.common import close, paired

slow = pytest.mark.slow
WELLS = ode.ODETerm(lambda t, y, k: k * y - y**3)
PLANAR = ode.ODETerm(lambda t, y, p: jnp.stack([y[1], (p[0] - p[1] * y[0] ** 2) * y[1] - y[0] + p[2]]))


def level(term, y0, args=None, **options):
    return jax.tree.map(lambda x: x[0], ode.steady_state(term, y0, args, **options).ys)


def same_derivatives(found, exact, *point, mode=jax.jacrev, tolerance=1e-7):
    got, expected = (
        mode(lambda *x, fn=fn: (fn(*x),) * 2, range(len(point)), has_aux=True)(*point) for fn in (found, exact)
    )
    for pair in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        close(*pair, tolerance)


def test_it_never_stops_at_an_unstable_root_nearby_unless_it_starts_there():
    starts = np.array([1e-15, -1e-9, 0.0, 30.0])
    close(jax.vmap(lambda y: level(WELLS, y, 4.0))(starts), [2, -2, 0, 2], 1e-14)


@pytest.mark.parametrize(
    ("y0", "p"),
    [([1e-6, 0], [1, 1, 0]), ([1, 0], [0, 0, 0]), ([5 + 1e-5, 0], [0, 0, 5])],
    ids=["a limit cycle", "a centre", "a small orbit"],
)
def test_a_solution_that_does_not_settle_says_so(y0, p):
    with pytest.raises(Exception, match="No steady state was found"):
        level(PLANAR, np.array(y0, float), np.array(p, float), max_steps=3000)


def test_a_conserved_total_has_its_derivative_also_from_a_steady_start():
    exchange = ode.ODETerm(lambda t, y, k: (3 * y[1] - k * y[0]) * np.array([1, -1]))

    def both(fn):
        return lambda y, k: jax.vmap(fn, (0, None))(y, k)

    found, exact = both(lambda y, k: level(exchange, y, k)), both(lambda y, k: y.sum() * jnp.array([3, k]) / (3 + k))
    same_derivatives(found, exact, np.array([[0.75, 0.25], [0, 2]]), 1.0, tolerance=1e-10)


@paired(quick=0, seed=range(4), size=[4, 9, 30, 200], mode=[jax.jacrev, jax.jacfwd])
def test_random_stiff_networks_in_two_closed_parts(seed, size, mode):
    """Detailed balance gives the steady state. The rates span eight decades."""
    random, first = np.random.default_rng(seed), np.arange(size) < size // 2
    sources = np.flatnonzero(np.arange(size) % (size // 2) > 0)[: size - 2]
    targets = np.array([random.integers(0 if first[i] else size // 2, i) for i in sources])
    rates, y0, weights = 10 ** random.uniform(-4, 4, len(sources)), random.uniform(size=size), random.normal(size=size)
    first = jax.tree.map(np.asarray, _parts(size, sources, targets))

    def field(t, y, scale):
        activity = y * jnp.exp(scale * weights)
        flows = rates * (activity[sources] - activity[targets])
        return jnp.zeros(size).at[sources].add(-flows).at[targets].add(flows)

    def exact(a, scale):
        shares = jnp.exp(-scale * weights)
        return weights @ (shares * (first @ y0**a) / (first @ shares))

    same_derivatives(lambda a, scale: weights @ level(ode.ODETerm(field), y0**a, scale), exact, 1.5, 0.7, mode=mode)


def _parts(size, sources, targets):
    """Flags the pairs of species that are connected."""
    links = scipy.sparse.coo_array((np.ones(len(sources)), (sources, targets)), (size, size))
    labels = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
    return 1.0 * (labels[:, None] == labels)


@slow
def test_the_final_size_of_an_epidemic_depends_on_its_path():
    def left(s, i, beta):
        term = ode.ODETerm(lambda t, y, beta: jnp.stack([-beta * y[0] * y[1], (beta * y[0] - 1) * y[1], y[1]]))
        return level(term, jnp.stack([s, i, 0]), beta)[0]

    def exact(s, i, beta):
        return jax.lax.fori_loop(0, 200, lambda _, x: s * jnp.exp(beta * (x - s - i)), 0.0)

    same_derivatives(left, exact, 0.99, 0.01, 2.0, tolerance=1e-6)


@slow
@pytest.mark.parametrize("in_mass", [False, True])
def test_a_total_whose_weights_are_parameters_at_two_orders(in_mass):
    """The second species has a compartment of this volume."""

    def found(volume):
        def field(t, y, volume):
            return (y[1] ** 3 - y[0] ** 3) * jnp.stack([1, -1 if in_mass else -1 / volume])

        term = ode.ODETerm(field, mass_matrix=jnp.stack([1, volume]) if in_mass else None)
        return level(term, np.array([1.0, 0]), volume)[0]

    close([jax.grad(found)(2.0), *jax.jvp(jax.grad(found), (2.0,), (1.0,))], (-1 / 9, -1 / 9, 2 / 27), 1e-6)


@slow
def test_an_input_that_is_still_to_come_is_waited_for():
    term = ode.ODETerm(lambda t, y, push: y - y**3 + jnp.where((t > 1000) & (t < 1005), push, 0))
    close(jax.vmap(lambda push: level(term, -1.0, push))(np.array([2.0, 0.1, 0.0])), [1, -1, -1], 1e-12)


@slow
def test_a_state_that_is_approached_only_by_a_power_of_the_time():
    def robertson(t, y, _):
        first, second = 0.04 * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
        return jnp.stack([-first, first - second, second])

    close(level(ode.ODETerm(robertson), np.array([1.0, 0, 0])), [0, 0, 1], 1e-10)


@slow
def test_a_saddle_that_a_symmetry_holds_is_named():
    toggle = ode.ODETerm(lambda t, y, _: 10 / (1 + y[::-1] ** 2) - y)
    sol = ode.steady_state(toggle, np.ones(2), solver=ode.Tsit5(), throw=False)
    assert sol.result == ode.RESULTS.unstable_steady_state


@slow
def test_a_damped_pendulum_of_index_3_comes_to_hang():
    def hanging(p):
        term = ode.ODETerm(
            lambda t, y, p: pendulum(t, y, p) - y * np.array([0, 0, 2, 2, 0]), mass_matrix=[1, 1, 1, 1, 0]
        )
        return level(term, np.array([1.0, 0, 0, 0, 0]), p)

    same_derivatives(hanging, lambda p: jnp.array([0, -p[1], 0, 0, p[0] / p[1]]), np.array([9.81, 2.0]))


@slow
def test_a_sparse_system_that_conserves_its_heat():
    x = np.linspace(0, 1, 2000)
    term = ode.ODETerm(lambda t, u, k: 2000**2 * jnp.diff(jnp.pad((1 + u[1:] ** 2) * k * jnp.diff(u), 1)))
    same_derivatives(lambda a, k: level(term, x**a, k)[7], lambda a, k: jnp.mean(x**a), 2.0, 0.5)


@paired(quick=0, mode=[jax.jacrev, jax.jacfwd])
def test_the_trough_under_repeated_doses_of_a_drug_that_lasts_a_hundred_of_them(mode):
    def trough(rate, dose, period):
        doses = ode.Impulses([0.0], lambda i, t, y, _: y + dose)
        return level(ode.ODETerm(lambda t, y, rate: -rate * y), 0.0, rate, period=period, impulses=doses)

    same_derivatives(trough, lambda rate, dose, period: dose / jnp.expm1(rate * period), 1e-3, 2.0, 12.0, mode=mode)


@slow
def test_a_forced_oscillator_with_two_responses_finds_that_of_its_start():
    def duffing(t, y, xp=jnp):
        return xp.stack([y[1], 0.3 * xp.cos(1.4 * t) - 0.1 * y[1] - y[0] - y[0] ** 3])

    starts, period = np.array([[0.0, 0], [1, 1], [-1, 0.5], [0.5, 1.5]]), 2 * np.pi / 1.4
    options = {"method": "DOP853", "args": (np,), "rtol": 1e-10, "atol": 1e-10}
    ends = [scipy.integrate.solve_ivp(duffing, (0, 120 * period), y0, **options).y[:, -1] for y0 in starts]
    assert np.ptp(ends, axis=0).max() > 1
    term = ode.ODETerm(lambda t, y, _: duffing(t, y))
    close(jax.vmap(lambda y0: level(term, y0, period=period))(starts), ends, 1e-6)


@slow
def test_a_running_total_has_no_periodic_state_and_its_failure_has_no_derivative():
    def total(k):
        sol = ode.steady_state(
            ode.ODETerm(lambda t, y, k: k + jnp.sin(t)), 0.0, k, period=2 * np.pi, throw=False, max_steps=2000
        )
        return sol.ys[0], sol.result

    slope, result = jax.grad(total, has_aux=True)(0.1)
    assert np.isnan(slope)
    assert result == ode.RESULTS.no_steady_state


@pytest.mark.parametrize(
    ("term", "options", "named"),
    [
        (WELLS.vector_field, {}, r"ODETerm\(vector_field\)"),
        (WELLS, {"period": -1}, "`period`"),
        (WELLS, {"period": 1, "impulses": ode.Impulses([1.0], lambda i, t, y, _: y)}, "`impulses` must lie"),
        (WELLS, {"solver": ode.Euler()}, "`solver`"),
        (WELLS, {"max_steps": None}, "`max_steps`"),
    ],
)
def test_bad_input_is_named(term, options, named):
    with pytest.raises(ValueError, match=named):
        ode.steady_state(term, 1.0, 1.0, **options)


def test_a_start_at_which_the_jacobian_vanishes():
    close(level(ode.ODETerm(lambda t, y, _: 1 - y**2), 0.0), 1, 1e-14)


def test_a_steady_start_has_a_derivative_although_an_absent_species_would_grow():
    term = ode.ODETerm(lambda t, y, _: jnp.stack([-50 * y[0] * y[1], 50 * y[0] * y[1], -0.01 * y[2]]))
    y0 = np.array([2.0, 0, 0])
    close(jax.jvp(lambda y0: level(term, y0), (y0,), (y0,))[1], y0, 1e-12)


def test_a_total_is_weighted_by_the_mass_matrix():
    def first(c):
        return level(ode.ODETerm(lambda t, y, _: y[::-1] - y, mass_matrix=jnp.stack([c, 3])), np.array([4.0, 0]))[0]

    same_derivatives(first, lambda c: 4 * c / (c + 3), 1.0)
