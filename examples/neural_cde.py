"""Train a neural CDE to read a pendulum's frequency from irregular series with gaps. It needs Optax."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import odesolve as ode

HIDDEN, CHANNELS, LENGTH = 8, 3, 24


def observe(random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each series has its own times. Its channels are time, angle and speed, and a quarter of the last two is lost."""
    frequencies, phases = random.uniform(1, 3, (count, 1)), random.uniform(0, 2 * np.pi, (count, 1))
    ts = np.cumsum(random.uniform(0.02, 0.14, (count, LENGTH)), axis=1)
    swing = np.stack([np.cos(frequencies * ts + phases), -np.sin(frequencies * ts + phases)], axis=-1)
    swing[:, 1:][random.random(swing[:, 1:].shape) < 0.25] = np.nan
    return ts, np.concatenate([ts[..., None], swing], axis=-1), frequencies[:, 0]


class Reader(eqx.Module):
    """dh = field(h) dx, where x is a spline through the series."""

    start: eqx.nn.Linear
    field: eqx.nn.MLP
    answer: eqx.nn.Linear

    def __init__(self, key: Array) -> None:
        keys = jax.random.split(key, 3)
        self.start = eqx.nn.Linear(CHANNELS, HIDDEN, key=keys[0])
        self.field = eqx.nn.MLP(HIDDEN, HIDDEN * CHANNELS, 32, 1, jnp.tanh, jnp.tanh, key=keys[1])
        self.answer = eqx.nn.Linear(HIDDEN, "scalar", key=keys[2])

    def __call__(self, ts: Array, xs: Array) -> Array:
        path = ode.CubicInterpolation(ts, ode.backward_hermite_coefficients(ts, xs, fill_forward_nans_at_end=True))
        term = ode.ControlTerm(lambda t, h, _: self.field(h).reshape(HIDDEN, CHANNELS), path).to_ode()
        steps = ode.StepTo(ts)  # The spline is smooth between the observations.
        solution = ode.diffeqsolve(term, ode.Bosh3(), ts[0], ts[-1], None, self.start(xs[0]), stepsize_controller=steps)
        return 2 + self.answer(solution.ys[0])


def error(model: Reader, ts: Array, xs: Array, frequencies: Array) -> Array:
    return jnp.sqrt(jnp.mean((jax.vmap(model)(ts, xs) - frequencies) ** 2))


def main() -> None:
    random, model = np.random.default_rng(0), Reader(jax.random.key(0))
    optimiser = optax.adam(optax.cosine_decay_schedule(2e-2, 400))
    state = optimiser.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def train(model: Reader, state: optax.OptState, *batch: Array) -> tuple[Reader, optax.OptState, Array]:
        value, gradient = eqx.filter_value_and_grad(error)(model, *batch)
        updates, state = optimiser.update(gradient, state)
        return eqx.apply_updates(model, updates), state, value

    for step in range(400):
        model, state, value = train(model, state, *observe(random, 32))
        if step % 100 == 0:
            print(f"step {step:3}: error {value:.3f}")
    fresh = observe(random, 512)
    print(
        f"new series: error {eqx.filter_jit(error)(model, *fresh):.3f}, where guessing has error {fresh[2].std():.3f}"
    )


if __name__ == "__main__":
    main()
