"""A state as one real vector, which is what Jacobians and linear solvers act on."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.kinds import real_dtype
from .._core.layout import Layout
from .._core.trees import cast, widest_dtype
from .._core.types import Packed, PyTree
from .._linalg.pattern import Pattern, sparse


class Flat:
    """The real parts in the order of `ravel_pytree`, then the imaginary parts, so a field need not be holomorphic."""

    def __init__(self, layout: Layout, y: Packed) -> None:
        self.layout = layout
        self._dtypes = [leaf.dtype for leaf in jax.tree.leaves(layout.unpack(y))]
        self._sizes = [math.prod(shape) for shape in layout.shapes]
        self._complex = [jnp.issubdtype(dtype, jnp.complexfloating) for dtype in self._dtypes]
        self.dtype = widest_dtype([np.float32, *map(real_dtype, self._dtypes)])
        self.eps = max(float(jnp.finfo(dtype).eps) for dtype in (self.dtype, *self._dtypes))
        self.components = layout.size  # As the user counts them.
        # For each entry of the vector, the component that it is part of.
        self.sources = np.concatenate([np.arange(layout.size), np.flatnonzero(np.repeat(self._complex, self._sizes))])
        self.size = len(self.sources)

    @classmethod
    def of(cls, tree: PyTree) -> "Flat":
        layout = Layout.of(tree)
        return cls(layout, layout.pack(tree))

    def ravel(self, y: Packed) -> Array:
        return self.ravel_tree(self.layout.unpack(y))

    def ravel_tree(self, y: PyTree) -> Array:
        leaves = [jnp.ravel(leaf) for leaf in jax.tree.leaves(y)]
        parts = [leaf.real for leaf in leaves] + [x.imag for x, flag in zip(leaves, self._complex, strict=True) if flag]
        return jnp.concatenate([cast(part, self.dtype) for part in parts]) if parts else jnp.zeros(0, self.dtype)

    def unravel(self, vector: Array) -> Packed:
        return self.layout.pack(self.unravel_tree(vector))

    def unravel_tree(self, vector: Array) -> PyTree:
        sizes = self._sizes + [size for size, flag in zip(self._sizes, self._complex, strict=True) if flag]
        parts = lax.split(vector, sizes) if len(sizes) > 1 else [vector][: len(sizes)]
        imaginary = iter(parts[len(self._sizes) :])
        leaves = [lax.complex(x, next(imaginary)) if flag else x for x, flag in zip(parts, self._complex, strict=False)]
        shaped = zip(leaves, self._dtypes, self.layout.shapes, strict=True)
        return self.layout.structure.unflatten([cast(x, dtype).reshape(shape) for x, dtype, shape in shaped])

    def unravel_rows(self, rows: Array) -> PyTree:
        """A pytree like the state, whose leaves stack the rows."""
        return jax.tree.map(lambda *parts: jnp.stack(parts), *map(self.unravel_tree, rows))

    def like_state(self, values: Any) -> PyTree:
        """A value for each component, as a pytree like the state."""
        ends = np.cumsum([0, *self._sizes])
        parts = zip(ends, ends[1:], self.layout.shapes, strict=False)
        return self.layout.structure.unflatten([values[a:b].reshape(shape) for a, b, shape in parts])

    def spread(self, values: Array) -> Array:
        """A real number for each component, as one for each entry."""
        return cast(values if self.size == self.components else values[self.sources], self.dtype)

    @property
    def _kept(self) -> np.ndarray:
        """Where the entries are, among all real parts and then all imaginary parts."""
        return self.sources + self.components * (np.arange(self.size) >= self.components)

    def matrix(self, matrix: Array) -> Array:
        """A complex-linear map of the components, as a map of the vector."""
        if self.size == self.components:
            return cast(matrix, self.dtype)
        real, imaginary = cast(matrix.real, self.dtype), cast(matrix.imag, self.dtype)
        return jnp.block([[real, -imaginary], [imaginary, real]])[np.ix_(self._kept, self._kept)]

    def pattern(self, pattern: Pattern) -> Pattern:
        if self.size == self.components:
            return pattern
        both: Any = sparse().csr_array(sparse().kron(np.ones((2, 2)), pattern.matrix))
        return Pattern(both[self._kept][:, self._kept])
