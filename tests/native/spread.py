"""A solve of each kind, as a function of a number, for compilers and machines on which few tests can run."""

import jax
import jax.numpy as jnp
import numpy as np

import odesolve as ode

KNOTS = np.linspace(0, 1, 12, dtype=np.float32)
WEIGHTS = np.cos(np.arange(2 * 32 * 32, dtype=np.float32)).reshape(2, 32, 32) / 6


def _end(terms, solver, y0, k, dt0=None, **options):
    terms = ode.ODETerm(terms) if not isinstance(terms, ode.AbstractTerm | tuple) else terms
    controller = ode.PIDController(1e-4, 1e-4) if dt0 is None else ode.ConstantStepSize()
    y0 = jnp.asarray(y0) * jnp.ones((), k.dtype)
    solution = ode.diffeqsolve(terms, solver, 0, 1, dt0, y0, k, stepsize_controller=controller, throw=False, **options)
    return abs(solution.ys).sum()


def _oscillator(t, y, k):
    return jnp.stack([y[1], k * (1 - y[0] ** 2) * y[1] - jnp.sin(y[0])])


def _noisy(k):
    path = ode.VirtualBrownianTree(0, 1, 1e-3, (), jax.random.key(0), ode.SpaceTimeLevyArea)
    terms = ode.MultiTerm(ode.ODETerm(lambda t, y, k: -k * y), ode.ControlTerm(lambda t, y, k: 0.1 * k, path))
    return _end(terms, ode.ShARK(), 1, k, 0.05)


def _bouncing(k):
    event = ode.Event(lambda t, y, k: y[0], effect=lambda t, y, k: y * jnp.array([0, -0.9]), max_events=4)
    return _end(lambda t, y, k: jnp.stack([y[1], -9 * k]), ode.Tsit5(), [1, 0], k, event=event)


def _delayed(k):
    term = ode.DelayTerm(lambda t, y, past, k: -k * past[0], [0.3], lambda t, k: jnp.ones((), k.dtype))
    return _end(term, ode.Bosh3(), 1, k)


def _boundary(k):
    functions = lambda x, y: jnp.stack([y[1], -k * jnp.exp(y[0])]), lambda a, b: jnp.stack([a[0], b[0]])
    return ode.solve_bvp(*functions, KNOTS, np.zeros((2, 12), k.dtype), max_nodes=64).sol(0.5)[0]


SOLVES = {
    "a table": lambda k: _end(lambda t, y, k: jnp.interp(t, KNOTS, k * KNOTS**2) - y, ode.Tsit5(), [1, 2], k),
    "a network": lambda k: _end(
        lambda t, y, k: WEIGHTS[1] @ jnp.tanh(k * WEIGHTS[0] @ y), ode.Dopri5(), WEIGHTS[0, 0], k
    ),
    "complex": lambda k: _end(lambda t, y, k: 1j * jax.lax.complex(k, t) * y, ode.Vern7(), np.complex64([1, 1j]), k),
    "Rosenbrock": lambda k: _end(_oscillator, ode.Rodas5P(), [2, 0], k, saveat=ode.SaveAt(ts=KNOTS)),
    "diagonally implicit": lambda k: _end(_oscillator, ode.Kvaerno3(), [2, 0], k),
    "Radau": lambda k: _end(ode.ODETerm(_oscillator, mass_matrix=[1, 0]), ode.Radau5(), [0.5, 0], k),
    "sparse BDF": lambda k: _end(lambda t, y, k: k * jnp.diff(jnp.pad(y, 1), 2), ode.BDF(), np.ones(200, int), k),
    "noise": _noisy,
    "events": _bouncing,
    "a delay": _delayed,
    "a boundary": _boundary,
}
