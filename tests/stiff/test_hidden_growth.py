"""Instabilities that set in slowly, which long implicit steps would damp."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate

import odesolve as ode
from odesolve._linalg.spectrum import least_stable_mode
from tests.common import close, solve

slow = pytest.mark.slow
LATE = np.linspace(350, 400, 1001)


def reactor(t, y, xp=jnp):
    """Cooling takes it through a Hopf bifurcation."""
    c, temperature = y[0], y[1]
    reaction = 7.2e10 * xp.exp(-8750 / temperature) * c
    cooling = 2.092 * (xp.maximum(312 - t / 20, 304.5) - temperature)
    return xp.array([1 - c - reaction, 350 - temperature + 209.2 * reaction + cooling])


@pytest.fixture(scope="module")
def swing():
    result = scipy.integrate.solve_ivp(reactor, (0, 400), [0.08, 386], t_eval=LATE, args=(np,), rtol=1e-6)
    return np.ptp(result.y[1])


@pytest.mark.parametrize("transform", [lambda fn: fn, pytest.param(jax.jit, marks=slow)], ids=["eager", "jit"])
def test_a_reactor_that_begins_to_oscillate(transform, swing):
    temperatures = transform(lambda: ode.solve_ivp(reactor, (0, 400), [0.08, 386], t_eval=LATE).y[1])()
    assert swing > 60
    close(np.ptp(temperatures), swing, 0.05)


@pytest.mark.parametrize("cells", [1, pytest.param(30, marks=slow), 400])
def test_the_reactor_among_faster_and_slower_modes(cells, swing):
    """It heats a wall, whose modes are on both sides of its own. No explicit step could be taken."""

    def field(t, y):
        wall = jnp.concatenate([y[1:2], y[3:], jnp.full(1, 300.0)])
        return jnp.concatenate([reactor(t, y), 1e6 * (y[1:2] - y[2:3]), 0.001 * cells**2 * jnp.diff(wall, 2)])

    result = ode.solve_ivp(field, (0, 400), np.r_[0.08, 386, np.full(1 + cells, 300.0)], t_eval=LATE, rtol=1e-5)
    close(np.ptp(result.y[1]), swing, 0.05)


@slow
def test_the_reactor_as_a_dae(swing):
    def field(t, y):
        return jnp.append(reactor(t, jnp.stack([y[0], y[2]])), y[2] - y[1])

    result = ode.solve_ivp(field, (0, 400), [0.08, 386, 386], t_eval=LATE, mass_matrix=[1, 1, 0])
    close(np.ptp(result.y[1]), swing, 0.05)


@pytest.mark.parametrize("cells", [pytest.param(24, marks=slow), 200])
def test_a_turing_pattern(cells):
    def field(t, y, xp=jnp):
        (u, v), b = y.reshape(2, cells), 2 + 1.4 * xp.minimum(t / 300, 1)
        spread = [(cells / 20) ** 2 * xp.diff(xp.pad(x, 1, "edge"), 2) for x in (u, v)]
        return xp.concatenate([spread[0] + 2 - (b + 1) * u + u**2 * v, 8 * spread[1] + b * u - u**2 * v])

    y0 = np.repeat([2.0, 1.0], cells) + 0.01 * np.random.default_rng(0).normal(size=2 * cells)
    settled = scipy.integrate.solve_ivp(field, (300, 500), y0, "LSODA", args=(np,), rtol=1e-6, max_step=1)
    assert np.ptp(settled.y[:cells, -1]) > 1
    close(np.ptp(ode.solve_ivp(field, (0, 800), y0).y[:cells, -1]), np.ptp(settled.y[:cells, -1]), 0.15)


@pytest.mark.parametrize("size", [8, pytest.param(40, marks=slow)])
def test_an_oscillator_in_random_networks(size):
    """It dies out until t = 40, and then grows into a circle of radius √(1/8)."""

    def field(t, y, args):
        (first, second, third), rates, frequency, growth = args
        z, network = (y[0] - 1) + 1j * (y[1] - 1), y[2:]
        turning = z * (growth * (jnp.minimum(t / 40, 1.5) - 1 - 4 * abs(z) ** 2) + 1j * frequency)
        flux = rates * network[first] * network[second]
        reacting = (1 - network).at[first].add(-flux).at[second].add(-flux).at[third].add(2 * flux)
        return jnp.concatenate([jnp.stack([turning.real, turning.imag]), reacting])

    for seed in range(10):
        random = np.random.default_rng(seed)
        frequency, y0 = 10 ** random.uniform(0.5, 1.7), np.r_[1.1, 1.1, random.uniform(0, 2, size)]
        args = random.integers(0, size, (3, size)), 10 ** random.uniform(-2, 6, size), *np.array([frequency, 0.8])
        controller = ode.PIDController(1e-5, 1e-8)
        y = solve(field, 0, 200, y0, args, solver=ode.AutoSwitch(), controller=controller, max_steps=10**5).ys[0]
        close(np.hypot(*(y[:2] - 1)), 8**-0.5, 0.03)


def test_a_mode_that_the_solution_lacks_costs_no_steps():
    """The second species is absent, and would grow a thousand times in each unit of time."""

    def field(t, y, _):
        return jnp.stack([1e6 * (jnp.cos(t) - y[0]), 1e3 * y[1] * (1 + y[0] ** 2)])

    sol = solve(field, 0, 10, np.zeros(2), solver=ode.AutoSwitch(), controller=ode.PIDController(1e-4, 1e-6))
    close(sol.ys[0], [np.cos(10), 0], 1e-3)
    assert sol.stats["num_steps"] < 150


@pytest.mark.xla
def test_a_fast_oscillation_that_decays_costs_no_steps():
    def field(t, y, _):
        return jnp.stack([y[1], 1e8 * (jnp.cos(t) - y[0]) - 100 * y[1]])

    sol = solve(field, 0, 10, np.array([1.0, 0]), solver=ode.AutoSwitch(), controller=ode.PIDController(1e-4, 1e-4))
    close(sol.ys[0, 0], np.cos(10), 1e-3)
    assert sol.stats["num_steps"] < 300


def test_stiffness_in_a_tiny_component_beside_huge_ones():
    def field(t, y, _):
        return jnp.stack([y[1], -y[0], 1e5 * (1e-20 * y[0] - y[2])])

    controller = ode.PIDController(1e-8, 1e-20)
    sol = solve(field, 0, 10, np.array([1e8, 0, 1e-12]), solver=ode.AutoSwitch(), controller=controller)
    close(sol.ys[0, 0], 1e8 * np.cos(10), 1e-6)
    assert sol.stats["num_steps"] < 500


@pytest.mark.parametrize("size", [5, 40])
def test_the_least_stable_mode_of_random_matrices(size):
    @jax.jit
    def found(matrix, start):
        inverse = jnp.linalg.inv(np.eye(size) - 0.5 * matrix)
        return least_stable_mode(lambda v: inverse @ v, start)

    for seed in range(20):
        random = np.random.default_rng(seed)
        growth, frequency = random.uniform(0.01, 0.3), random.choice([0, 1, 2, 4])
        matrix, basis = np.diag(-(10 ** random.uniform(-3, 4, size))), np.linalg.qr(random.normal(size=(size, size)))[0]
        matrix[:2, :2] = [[growth, frequency], [-frequency, growth]]
        mode, eigenvalue = found(basis @ matrix @ basis.T, random.normal(size=size)), growth + 1j * frequency
        close(2 * mode.modulus * np.array([1, mode.growth]), [abs(eigenvalue), growth], 0.01)
