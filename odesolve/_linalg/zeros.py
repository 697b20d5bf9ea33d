"""What is known of a constant mass matrix while compiling. The index of a DAE follows from it."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._core.kinds import is_traced
from .entries import known_entries
from .mass import SparseMass
from .pattern import Pattern, sparse

# The rank of a larger matrix is not worked out on every call, but bounded by its pattern.
_LARGEST_RANKED = 64


@dataclass(frozen=True)
class MassZeros:
    """It is part of the key of a compiled solve, so it holds no values."""

    shape: tuple[int, ...]
    places: bytes = field(repr=False)  # Of the entries that may be nonzero, in the flat array.
    certain: bytes = field(repr=False)  # Flags on those of them that are known to be.
    rank: int | None

    @property
    def _coordinates(self) -> tuple[np.ndarray, ...]:
        places = np.frombuffer(self.places, np.intp)
        return np.unravel_index(places, self.shape) if len(self.shape) == 2 else (places, places)

    @functools.cached_property
    def pattern(self) -> Pattern:
        rows, columns = self._coordinates
        return Pattern(sparse().csr_array((np.ones(len(rows), bool), (rows, columns)), (self.shape[0],) * 2))

    @property
    def is_known(self) -> bool:
        """Whether any entry is."""
        return b"\1" in self.certain or len(self.certain) < math.prod(self.shape)

    @property
    def certain_rows(self) -> np.ndarray:
        """Flags on the rows that have an entry which is known not to be zero."""
        return np.isin(np.arange(self.shape[0]), self._coordinates[0][np.frombuffer(self.certain, bool)])

    @property
    def least_rank(self) -> int:
        """Where the rank is not known, that of the entries which are alone in their rows."""
        if self.rank is not None:
            return self.rank
        rows, columns = self._coordinates
        return len(np.unique(columns[np.bincount(rows)[rows] == 1]))


@functools.lru_cache(16)
def _rank(data: bytes, dtype: np.dtype, size: int) -> int:
    matrix = np.frombuffer(data, dtype).reshape(size, size)
    sizes = np.max(abs(matrix), axis=1, keepdims=True, initial=0)
    scaled = matrix / np.where(sizes == 0, 1, sizes)
    return int(np.linalg.matrix_rank(scaled, rtol=10 * size * np.finfo(scaled.dtype).eps))


def zeros_of_mass(mass: Any) -> MassZeros:
    if isinstance(mass, SparseMass):
        places = mass.pattern.rows.astype(np.intp) * len(mass) + mass.pattern.columns
        return MassZeros(mass.shape, places.tobytes(), b"\1" * len(places), int(np.sum(~mass.is_algebraic)))
    entries = known_entries(mass) if is_traced(mass) else np.asarray(mass)
    places = np.flatnonzero(entries)
    certain = ~np.isnan(entries.ravel()[places])
    is_ranked = entries.ndim == 2 and 0 < len(entries) <= _LARGEST_RANKED and certain.all()
    rank = _rank(entries.tobytes(), entries.dtype, len(entries)) if is_ranked else None
    return MassZeros(entries.shape, places.tobytes(), certain.tobytes(), rank)
