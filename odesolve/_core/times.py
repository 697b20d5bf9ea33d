"""The ends of a solve, and the floats next to a time."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .trees import stop_gradient
from .types import Scalar


class Times(NamedTuple):
    """In solver time."""

    t0: Array
    t1: Array
    dt0: Array | None
    may_be_empty: bool  # Whether `t0` can equal `t1`.

    @property
    def empty(self) -> Scalar:
        return self.t0 == self.t1 if self.may_be_empty else False


def eps(x: Array) -> float:
    return float(jnp.finfo(x.dtype).eps)


def beside(t: Array, side: int) -> Array:
    """The nearest float before or after `t`. Subnormal numbers are skipped, as hardware may flush them to zero."""
    t, info = stop_gradient(t), jnp.finfo(t.dtype)
    nearest = jnp.nextafter(t, np.array(side * np.inf, t.dtype))
    smallest = side * float(info.tiny / info.eps)
    return jnp.where(abs(t) <= abs(smallest), t + smallest, nearest)
