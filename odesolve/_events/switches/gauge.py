"""Whether a field jumps by enough to matter."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.norms import largest
from ..._core.times import Times, eps
from ..._core.trees import cast, stop_gradient
from ..._core.types import Packed, PyTree, Scalar
from ..._field.switched import Levels, SwitchedField
from ..._solvers.method import Accuracy


class JumpGauge:
    def __init__(
        self, field: SwitchedField, unpack: Callable[[Packed], PyTree], accuracy: Accuracy, times: Times
    ) -> None:
        self.field, self.unpack, self.norm = field, unpack, accuracy.norm
        self._rtol, self._atol = accuracy.tightest()
        self._span = stop_gradient(jnp.where(times.t1 < np.inf, times.t1 - times.t0, 1))

    def values(self, levels: Levels, t: Array, y: Packed) -> Array:
        """All that the field gives, as one real vector."""
        leaves = map(jnp.asarray, jax.tree.leaves(self.field(self.field.constants, levels, t, self.unpack(y))))
        parts = [part for x in leaves for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
        return jnp.concatenate([cast(x, t.dtype).ravel() for x in parts])

    def least(self, samples: Array, y: Packed) -> Array:
        """The least jump that matters in each entry: beside its `samples`, and if it lasted for the whole solve."""
        lasting = (10 * self._atol + 0.01 * self._rtol * cast(largest(y), samples.dtype)) / self._span
        return jnp.maximum(lasting, jnp.maximum(self._rtol, 1000 * eps(y[0])) * abs(samples).max(0))

    def jumps(self, old: Levels, new: Levels, t: Array, y: Packed) -> Scalar:
        both = jax.tree.map(lambda *x: jnp.stack(x), old, new)
        samples = lax.map(lambda levels: self.values(levels, t, y), both)
        return ~jnp.all(abs(samples[1] - samples[0]) <= self.least(samples, y))
