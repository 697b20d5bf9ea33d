"""What a Brownian motion does over an interval: its increment and its Lévy areas."""

import equinox as eqx
import jax
import jax.numpy as jnp

from .._core.direction import directed, is_forward
from .._core.overrides import replace_fields
from .._core.types import PyTree, Scalar


class AbstractBrownianIncrement(eqx.Module):
    """Has the length `dt` of an interval, and the increment `W` over it."""

    dt: eqx.AbstractVar[PyTree]
    W: eqx.AbstractVar[PyTree]


class AbstractSpaceTimeLevyArea(AbstractBrownianIncrement):
    """Also has the space–time Lévy area `H`."""

    H: eqx.AbstractVar[PyTree]


class AbstractSpaceTimeTimeLevyArea(AbstractSpaceTimeLevyArea):
    """Also has the space–time–time Lévy area `K`."""

    K: eqx.AbstractVar[PyTree]


class BrownianIncrement(AbstractBrownianIncrement):
    """The increment `W`, of variance `dt`. As a path's `levy_area`, it is all that solvers up to Milstein's need."""

    dt: PyTree
    W: PyTree


class SpaceTimeLevyArea(AbstractSpaceTimeLevyArea):
    """`W`, and H = ∫ (1/2 − u) dW for u from 0 to 1 across the interval: independent of `W`, of variance `dt / 12`.

    As a path's `levy_area`, it serves the stochastic Runge–Kutta methods and `ALIGN`.
    """

    dt: PyTree
    W: PyTree
    H: PyTree


class SpaceTimeTimeLevyArea(AbstractSpaceTimeTimeLevyArea):
    """`W`, `H`, and K = ∫ (1/12 − u/2 + u²/2) dW: independent of both, of variance `dt / 720`.

    As a path's `levy_area`, it serves every solver. `ShOULD` and `QUICSORT` need it.
    """

    dt: PyTree
    W: PyTree
    H: PyTree
    K: PyTree


# Each has one more of the moments of white noise.
LEVY_AREAS = (BrownianIncrement, SpaceTimeLevyArea, SpaceTimeTimeLevyArea)


def _is_area(x: PyTree) -> bool:
    return isinstance(x, AbstractSpaceTimeLevyArea)


def traversed(direction: Scalar, control: PyTree) -> PyTree:
    """The increment of a control, for an interval that is crossed in `direction`. Only H keeps its sign."""
    if is_forward(direction):
        return control

    def turn(x: PyTree) -> PyTree:
        turned = jax.tree.map(lambda leaf: directed(direction, jnp.asarray(leaf)), x)
        return replace_fields(turned, H=x.H) if _is_area(x) else turned

    return jax.tree.map(turn, control, is_leaf=_is_area)
