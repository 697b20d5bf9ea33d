"""Which matrices are worth multiplying entry by entry."""

import numpy as np

# A smaller or fuller matrix is as quick to multiply whole.
FEWEST_ELEMENTS, GREATEST_DENSITY = 4096, 0.06


def is_mostly_zero(matrix: np.ndarray) -> bool:
    is_large = matrix.ndim == 2 and matrix.size >= FEWEST_ELEMENTS
    return is_large and int(np.count_nonzero(matrix != 0)) <= GREATEST_DENSITY * matrix.size
