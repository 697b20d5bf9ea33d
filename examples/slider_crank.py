"""Choose the flywheel with which a slider-crank loses 5% of its speed in a quarter of a turn.

The crank and the rod each have their own angle, and the slider its position. Two constraints close the loop, so this
is a DAE of index 3. It is written as it stands, and the first forces are left to the solver.
"""

import jax
import jax.numpy as jnp
import optimistix as optx
from jax import Array

from odesolve import Event, PIDController, Radau5, ResidualTerm, diffeqsolve

jax.config.update("jax_enable_x64", True)

CRANK, ROD, SLIDER_MASS, SPEED = 0.1, 0.3, 2.0, 10.0
State = dict[str, Array]


def gap(q: Array) -> Array:
    """From the slider to the end of the rod."""
    crank, rod, slider = q
    return jnp.stack(
        [CRANK * jnp.cos(crank) + ROD * jnp.cos(rod) - slider, CRANK * jnp.sin(crank) + ROD * jnp.sin(rod)]
    )


def mechanism(t: Array, y: State, yp: State, flywheel: Array) -> tuple[Array, ...]:
    """The rod has no mass."""
    inertia = jnp.array([flywheel, 0, SLIDER_MASS])
    return yp["q"] - y["v"], inertia * yp["v"] + y["force"] @ jax.jacfwd(gap)(y["q"]), gap(y["q"])


def slowdown(flywheel: Array) -> Array:
    """The share of its speed that the crank has lost after a quarter of a turn."""
    y0 = {"q": jnp.array([0, 0, CRANK + ROD]), "v": SPEED * jnp.array([1, -CRANK / ROD, 0]), "force": jnp.zeros(2)}
    quarter = Event(lambda t, y, args: y["q"][0] - jnp.pi / 2, optx.Newton(1e-9, 1e-9))
    solution = diffeqsolve(
        ResidualTerm(mechanism), Radau5(), 0, 1, None, y0, flywheel, event=quarter,
        stepsize_controller=PIDController(rtol=1e-8, atol=1e-8),
    )  # fmt: skip
    return 1 - solution.ys["v"][0, 0] / SPEED


def main() -> None:
    flywheel, with_slope = jnp.array(0.05), jax.jit(jax.value_and_grad(slowdown))
    for _ in range(8):
        value, slope = with_slope(flywheel)
        flywheel -= (value - 0.05) / slope
    print(f"A flywheel of {flywheel:.6f} kg m² slows by {100 * value:.2f}%")


if __name__ == "__main__":
    main()
