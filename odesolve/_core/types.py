"""Type aliases shared by every layer."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from jax import Array

PyTree: TypeAlias = Any

Scalar: TypeAlias = Any
"""A Python number, or a NumPy or JAX array of shape `()`."""

Leaves: TypeAlias = list[Any]

Mask: TypeAlias = tuple[bool, ...]
"""One flag for each leaf of a pytree."""

Packed: TypeAlias = Sequence[Array]
"""A state in the form that `Layout.pack` gives."""

Norm: TypeAlias = Callable[[PyTree], Scalar]
