"""Models as people train them: float32, loose tolerances, about ten steps, and `vmap` inside `grad`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy.integrate import solve_ivp

OPTIMISER = optax.adam(3e-3)
Solve = Callable[..., Any]


class Task(NamedTuple):
    model: Any
    loss: Callable[..., Array]  # (lib, solve, model, *data)
    data: tuple[Any, ...]
    warm_up: int = 100  # It is timed after so many steps of training, as an untrained network hardly moves the state.


def solver(lib: Any, rtol: float = 1e-3, **options: Any) -> Solve:
    def solve(term: Any, t0: Any, t1: Any, dt0: Any, y0: Any, ts: Any = None, *, constant: bool = False) -> Any:
        steps = lib.ConstantStepSize() if constant else lib.PIDController(rtol=rtol, atol=1e-3 * rtol)
        saveat = lib.SaveAt(t1=True) if ts is None else lib.SaveAt(ts=ts)
        return lib.diffeqsolve(
            term, lib.Tsit5(), t0, t1, dt0, y0, saveat=saveat, stepsize_controller=steps, **options
        ).ys

    return solve


def training_step(task: Task, lib: Any, **options: Any) -> Callable[..., Any]:
    loss = functools.partial(task.loss, lib, solver(lib, **options))

    @eqx.filter_jit
    def step(model: Any, state: Any, *data: Any) -> tuple[Any, Any, Array]:
        value, gradient = eqx.filter_value_and_grad(loss)(model, *data)
        updates, state = OPTIMISER.update(gradient, state)
        return eqx.apply_updates(model, updates), state, value

    return step


def first_state(task: Task) -> Any:
    return OPTIMISER.init(eqx.filter(task.model, eqx.is_inexact_array))


def _swings(count: int, ts: np.ndarray, pendulums: int = 1) -> Array:
    """Series of the angles and speeds of damped pendulums."""

    def field(t: float, y: np.ndarray) -> np.ndarray:
        angle, speed = y.reshape(2, -1)
        return np.r_[speed, -np.sin(angle) - 0.2 * speed]

    starts = np.random.default_rng(0).uniform(-1, 1, (count, 2 * pendulums))
    return jnp.asarray(np.stack([solve_ivp(field, ts[[0, -1]], y0, t_eval=ts, rtol=1e-8).y.T for y0 in starts]))


def _mlp(*sizes: int, **activations: Any) -> eqx.nn.MLP:
    return eqx.nn.MLP(*sizes, **activations, key=jax.random.key(0))


def series(saves: int) -> Task:
    def loss(lib: Any, solve: Solve, model: Any, ts: Array, ys: Array) -> Array:
        term = lib.ODETerm(lambda t, y, args: model(y))
        return jnp.mean((jax.vmap(lambda y0: solve(term, ts[0], ts[-1], ts[1] - ts[0], y0, ts))(ys[:, 0]) - ys) ** 2)

    ts = np.linspace(0, 10, 100)[:saves]
    model = _mlp(2, 2, 64, 2, activation=jax.nn.softplus, final_activation=jnp.tanh)
    return Task(model, loss, (jnp.asarray(ts), _swings(32, ts)))


def one_state(width: int, batch: int | None, activation: Any = jnp.tanh, saves: int = 20) -> Task:
    """Without a `batch`, it is one sample."""

    def loss(lib: Any, solve: Solve, model: Any, ts: Array, ys: Array) -> Array:
        term = lib.ODETerm(lambda t, y, args: (model if y.ndim == 1 else jax.vmap(model))(y))
        return jnp.mean((solve(term, ts[0], ts[-1], None, ys[0], ts) - ys) ** 2)

    ts = np.linspace(0, 10, saves)
    ys = _swings(batch or 1, ts, 2).swapaxes(0, 1)
    model = _mlp(4, 4, width, 2, activation=activation)
    return Task(model, loss, (jnp.asarray(ts), ys if batch else ys[:, 0]), 100 if width < 512 else 5)


def classifier() -> Task:
    """A neural CDE tells which way a spiral turns."""

    def loss(lib: Any, solve: Solve, model: Any, ts: Array, cubics: Any, labels: Array) -> Array:
        start, field, answer = model

        def logit(ts: Array, cubics: Any) -> Array:
            path = lib.CubicInterpolation(ts, cubics)
            term = lib.ControlTerm(lambda t, h, args: field(h).reshape(8, 3), path).to_ode()
            return answer(solve(term, ts[0], ts[-1], None, start(path.evaluate(ts[0])))[0])

        return optax.sigmoid_binary_cross_entropy(jax.vmap(logit)(ts, cubics), labels).mean()

    from odesolve import backward_hermite_coefficients

    ts, labels = np.tile(np.linspace(0, 4 * np.pi, 100), (32, 1)), np.arange(32) % 2
    spirals = np.exp(-0.3 * ts + 1j * (2 * ts * (2 * labels[:, None] - 1) + np.arange(32)[:, None]))
    cubics = jax.vmap(backward_hermite_coefficients)(jnp.asarray(ts), jnp.stack([ts, spirals.real, spirals.imag], -1))
    keys = jax.random.split(jax.random.key(1))
    field = _mlp(8, 24, 128, 1, activation=jax.nn.softplus, final_activation=jnp.tanh)
    model = eqx.nn.MLP(3, 8, 128, 1, key=keys[0]), field, eqx.nn.Linear(8, "scalar", key=keys[1])
    return Task(model, loss, (jnp.asarray(ts), cubics, jnp.asarray(labels, float)), 10)


def flow() -> Task:
    """The density's change is the trace of the field's Jacobian, which comes from a `vjp`."""

    def loss(lib: Any, solve: Solve, model: Any, points: Array) -> Array:
        def field(t: Array, state: tuple[Array, Array], args: None) -> tuple[Array, Array]:
            velocity, pull = jax.vjp(lambda x: model(jnp.append(x, t)), state[0])
            return velocity, jnp.trace(jax.vmap(pull)(jnp.eye(2))[0])

        def log_density(x: Array) -> Array:
            (z,), (change,) = solve(lib.ODETerm(field), 0.5, 0.0, -0.05, (x, 0.0), constant=True)
            return change + jax.scipy.stats.norm.logpdf(z).sum()

        return -jax.vmap(log_density)(points).mean()

    random = np.random.default_rng(0)
    ring = np.exp(2j * np.pi * random.random(500)) * random.normal(1.5, 0.1, 500)
    return Task(_mlp(3, 2, 64, 2, activation=jnp.tanh), loss, (jnp.stack([ring.real, ring.imag], 1),), 5)


def convolutional() -> Task:
    """Two 3 × 3 convolutions of 16 channels learn to blur 16 images of 14 × 14."""

    def loss(lib: Any, solve: Solve, model: Any, images: Array, blurred: Array) -> Array:
        term = lib.ODETerm(lambda t, y, args: model[1](jnp.tanh(model[0](y))))
        return jnp.mean((jax.vmap(lambda y0: solve(term, 0, 1, None, y0)[0])(images) - blurred) ** 2)

    images = jax.random.normal(jax.random.key(1), (16, 16, 14, 14))
    blurred = sum(jnp.roll(images, shift, axis) for shift in (-1, 1) for axis in (2, 3)) / 4
    model = [eqx.nn.Conv2d(16, 16, 3, padding=1, key=key) for key in jax.random.split(jax.random.key(0))]
    return Task(model, loss, (images, blurred), 5)


def transformer() -> Task:
    """Three blocks of attention with four heads, on 8 sequences of 16 tokens of width 32."""

    def block(key: Array) -> Any:
        keys = jax.random.split(key)
        attention, mlp = (
            eqx.nn.MultiheadAttention(4, 32, key=keys[0]),
            eqx.nn.MLP(32, 32, 64, 1, jax.nn.gelu, key=keys[1]),
        )
        return eqx.nn.LayerNorm(32), attention, eqx.nn.LayerNorm(32), mlp

    def loss(lib: Any, solve: Solve, model: Any, tokens: Array) -> Array:
        def field(t: Array, y: Array, args: None) -> Array:
            x = y
            for first, attention, second, mlp in model:
                x += attention(*[jax.vmap(first)(x)] * 3)
                x += jax.vmap(mlp)(jax.vmap(second)(x))
            return x - y

        final = jax.vmap(lambda y0: solve(lib.ODETerm(field), 0, 1, None, y0)[0])(tokens)
        return jnp.mean((final - tokens[:, ::-1]) ** 2)

    model = list(map(block, jax.random.split(jax.random.key(0), 3)))
    return Task(model, loss, (jax.random.normal(jax.random.key(1), (8, 16, 32)),), 5)


def sampling(lib: Any) -> Callable[[], Array]:
    """20 Euler steps of a SiLU network on a batch of 512 as one state, as in flow matching."""
    model, y0 = _mlp(3, 2, 512, 3, activation=jax.nn.silu), jax.random.normal(jax.random.key(1), (512, 2))

    def samples(model: Any, y0: Array) -> Array:
        term = lib.ODETerm(lambda t, y, args: jax.vmap(lambda x: model(jnp.append(x, t)))(y))
        return lib.diffeqsolve(term, lib.Euler(), 0, 1, 0.05, y0).ys

    return functools.partial(eqx.filter_jit(samples), model, y0)


# Each with its target, against Diffrax.
TASKS: dict[str, tuple[Callable[[], Task], float]] = {
    "32 series under `vmap`, softplus 64 × 2, 10 save times": (lambda: series(10), 2),
    "32 series under `vmap`, softplus 64 × 2, 100 save times": (lambda: series(100), 2),
    "Neural CDE on 32 cubic paths of 100 points, softplus 128 × 1": (classifier, 1.5),
    "A batch of 64 as one state, tanh 64 × 2": (lambda: one_state(64, 64), 1.7),
    "One sample, tanh 24 × 2": (lambda: one_state(24, None), 3),
    "One sample, tanh 32 × 2": (lambda: one_state(32, None), 3),
    "A batch of 100 as one state, GELU 100 × 2": (lambda: one_state(100, 100, jax.nn.gelu), 1.5),
    "One sample, GELU 24 × 2, 40 save times": (lambda: one_state(24, None, jax.nn.gelu, 40), 2),
    "Three transformer blocks of width 32, `vmap` of 8": (transformer, 1),
    "A normalising flow of 500 points, constant steps": (flow, 1.6),
    "A convolutional field on 16 images": (convolutional, 1.15),
    "A batch of 64 as one state, tanh 512 × 2": (lambda: one_state(512, 64), 1.15),
}
