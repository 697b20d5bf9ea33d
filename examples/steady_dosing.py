"""Find the twice-daily dose that keeps a drug's trough at 10 mg/L, for three patients, once the doses have built up.

Its elimination saturates, so the trough is not in proportion to the dose, and takes weeks to settle.
"""

import jax
import jax.numpy as jnp
from jax import Array

from odesolve import Impulses, ODETerm, steady_state

jax.config.update("jax_enable_x64", True)

ABSORPTION, VOLUME, HALF_SATURATION, TARGET = 0.8, 45.0, 4.0, 10.0
CAPACITIES = jnp.array([15.0, 20.0, 28.0])  # The most that each patient can eliminate, in mg/h.


def kinetics(t: Array, y: Array, capacity: Array) -> Array:
    gut, level = y
    eliminated = capacity * level / (HALF_SATURATION + level)
    return jnp.stack([-ABSORPTION * gut, (ABSORPTION * gut - eliminated) / VOLUME])


def trough(dose: Array, capacity: Array) -> Array:
    doses = Impulses([0.0], lambda i, t, y, capacity: y.at[0].add(dose))
    return steady_state(ODETerm(kinetics), jnp.zeros(2), capacity, period=12, impulses=doses).ys[0, 1]


def main() -> None:
    doses, with_slope = 9 * CAPACITIES, jax.jit(jax.vmap(jax.value_and_grad(trough)))
    for _ in range(6):
        levels, slopes = with_slope(doses, CAPACITIES)
        doses -= (levels - TARGET) / slopes
    for capacity, dose in zip(CAPACITIES, doses, strict=True):
        print(f"capacity {capacity:.0f} mg/h: dose {dose:.4f} mg")


if __name__ == "__main__":
    main()
