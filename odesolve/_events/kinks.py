"""The slope with which a solution reaches an event at which the field itself jumps."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.times import eps
from .._core.trees import cast, scale, stop_gradient
from .._core.types import Packed
from .._solvers.method import Interval
from .._tracing.flow import frozen

Path = Callable[[Array], Packed]

# A jump is a change across the root that is this many times the change over as long a time before it.
_ABRUPT = 100


def with_slope_before_jump(path: Path, rate: Callable[[Array, Packed], Packed], root: Array, step: Interval) -> Path:
    """`path`, which interpolates `step`, with the field's slope in components that jump at `root`.

    A step across a jump has the right values, to the tolerance, but a slope that mixes those of the two sides.
    """

    def defects() -> Packed:
        gap = jnp.maximum((step.t1 - step.t0) / 1024, 8 * eps(root) * abs(root))
        rates = lax.map(lambda t: rate(t, path(t)), root + gap * np.array([-3, -1, 1], root.dtype))
        return list(map(_defect, rates, jax.jvp(path, (root,), (jnp.ones_like(root),))[1]))

    found = frozen(defects)
    return lambda t: [
        y + scale((t - root) - (step.t0 - stop_gradient(step.t0)), x) for y, x in zip(path(t), found, strict=True)
    ]


def _defect(rates: Array, slope: Array) -> Array:
    earlier, before, after = rates
    noise = 1000 * eps(rates) * abs(before)
    defect = cast(before + (before - earlier) / 2, slope.dtype) - slope
    return jnp.where((abs(after - before) > _ABRUPT * abs(before - earlier) + noise) & jnp.isfinite(defect), defect, 0)
