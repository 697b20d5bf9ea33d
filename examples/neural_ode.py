"""Train a neural ODE on trajectories of a damped pendulum. It needs Optax."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from odesolve import ODETerm, PIDController, SaveAt, Tsit5, diffeqsolve

TIMES = np.linspace(0, 3, 16)


def trajectories(field: Callable[[Array], Array], starts: Array) -> Array:
    term, controller = ODETerm(lambda t, y, args: field(y)), PIDController(rtol=1e-4, atol=1e-4)

    def one(y0: Array) -> Array:
        return diffeqsolve(term, Tsit5(), 0, 3, None, y0, saveat=SaveAt(ts=TIMES), stepsize_controller=controller).ys

    return jax.vmap(one)(starts)


def pendulum(y: Array) -> Array:
    return jnp.stack([y[1], -jnp.sin(y[0]) - 0.2 * y[1]])


def loss(network: eqx.nn.MLP, observed: Array) -> Array:
    return jnp.mean((trajectories(network, observed[:, 0]) - observed) ** 2)


def main() -> None:
    data_key, network_key = jax.random.split(jax.random.key(0))
    observed = trajectories(pendulum, jax.random.uniform(data_key, (64, 2), minval=-1.5, maxval=1.5))
    training, held_out = observed[:48], observed[48:]
    network = eqx.nn.MLP(2, 2, width_size=32, depth=2, activation=jnp.tanh, key=network_key)
    optimiser = optax.adam(1e-2)
    state = optimiser.init(eqx.filter(network, eqx.is_array))

    @eqx.filter_jit
    def train(network: eqx.nn.MLP, state: optax.OptState) -> tuple[eqx.nn.MLP, optax.OptState, Array]:
        value, gradient = eqx.filter_value_and_grad(loss)(network, training)
        updates, state = optimiser.update(gradient, state)
        return eqx.apply_updates(network, updates), state, value

    for step in range(301):
        network, state, value = train(network, state)
        if step % 100 == 0:
            print(f"step {step:3}: loss {value:.5f}")
    print(f"held-out loss {loss(network, held_out):.5f}")


if __name__ == "__main__":
    main()
