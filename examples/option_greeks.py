"""Price a call option by simulating an SDE, and differentiate the price: beside the Black–Scholes formula."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import norm

from odesolve import ControlTerm, ItoMilstein, MultiTerm, ODETerm, VirtualBrownianTree, diffeqsolve

STRIKE, RATE, PATHS, STEP = 105.0, 0.03, 100_000, 1 / 64


def simulated_price(spot: Array, volatility: Array) -> Array:
    """The stock follows dS = rate S dt + volatility S dW for a year, in Itô's sense."""

    def payoff(key: Array) -> Array:
        noise = VirtualBrownianTree(0, 1, tol=STEP, shape=(), key=key)
        terms = MultiTerm(ODETerm(lambda t, s, _: RATE * s), ControlTerm(lambda t, s, _: volatility * s, noise))
        final = diffeqsolve(terms, ItoMilstein(), 0, 1, STEP, spot, max_steps=64).ys[0]
        return jnp.maximum(final - STRIKE, 0)

    return jnp.exp(-RATE) * jax.vmap(payoff)(jax.random.split(jax.random.key(0), PATHS)).mean()


def exact_price(spot: Array, volatility: Array) -> Array:
    d = (jnp.log(spot / STRIKE) + RATE) / volatility + volatility / 2
    return spot * norm.cdf(d) - STRIKE * jnp.exp(-RATE) * norm.cdf(d - volatility)


def main() -> None:
    for name, price in (("simulated", simulated_price), ("exact", exact_price)):
        value, (delta, vega) = jax.jit(jax.value_and_grad(price, (0, 1)))(100.0, 0.25)
        print(f"{name:>9}: price {value:.3f}, delta {delta:.4f}, vega {vega:.2f}")


if __name__ == "__main__":
    main()
