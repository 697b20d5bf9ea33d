"""Find the angle at which to throw a ball so that it has gone farthest when it lands for the third time.

The gradient flows through the times of the bounces and through the event that ends the flight.
"""

import jax
import jax.numpy as jnp
import optimistix as optx
from jax import Array

from odesolve import Event, ODETerm, PIDController, Tsit5, diffeqsolve

jax.config.update("jax_enable_x64", True)

GRAVITY, RESTITUTION, SPEED = 9.81, 0.8, 10.0
Ball = dict[str, Array]


def flight(t: Array, ball: Ball, drag: float) -> Ball:
    velocity = ball["velocity"]
    acceleration = jnp.array([0, -GRAVITY]) - drag * jnp.linalg.norm(velocity) * velocity
    return {"position": velocity, "velocity": acceleration, "bounces": jnp.zeros(())}


def bounce(t: Array, ball: Ball, drag: float) -> Ball:
    return ball | {"velocity": ball["velocity"] * jnp.array([1, -RESTITUTION]), "bounces": ball["bounces"] + 1}


def landing(angle: Array, drag: float) -> Array:
    """How far away the ball comes down for the third time."""
    event = Event(
        {"floor": lambda t, ball, drag: ball["position"][1], "done": lambda t, ball, drag: ball["bounces"] > 2},
        effect={"floor": bounce, "done": None},
        max_events=4,
    )
    velocity = SPEED * jnp.stack([jnp.cos(angle), jnp.sin(angle)])
    ball = {"position": jnp.zeros(2), "velocity": velocity, "bounces": 0.0}
    controller = PIDController(rtol=1e-10, atol=1e-10)
    solution = diffeqsolve(
        ODETerm(flight), Tsit5(), 0, 60, None, ball, drag, stepsize_controller=controller, event=event
    )
    return solution.event_ys["position"][2, 0]


def shortfall(angle: Array, drag: float) -> Array:
    return -landing(angle, drag) / SPEED**2


def main() -> None:
    for drag in jnp.array([0, 0.05]):
        angle = optx.minimise(shortfall, optx.BFGS(rtol=1e-8, atol=1e-8), jnp.array(0.3), drag).value
        print(f"drag {drag}: throw at {jnp.degrees(angle):.2f}°, to land at {landing(angle, drag):.3f} m")


if __name__ == "__main__":
    main()
