"""Products with SciPy's sparse matrices, and with NumPy's that are mostly zero."""

from typing import Any

import numpy as np

from .._core.density import is_mostly_zero
from .graph import SPARSE_PRODUCT
from .operands import as_array, node_of, result
from .values import Array, Recording


def _recorded(recording: Recording, data: np.ndarray, rows: Any, columns: Any, x: Any, like: np.ndarray) -> Any:
    """The places of the entries are part of the program, and their values are not."""
    arrays = data.astype(np.result_type(data.dtype, float), copy=False), rows, columns, len(like), x
    return result(recording, SPARSE_PRODUCT, [node_of(recording, y) for y in arrays], like)


def product(recording: Recording, matrix: Any, x: Any) -> Any:
    """`matrix @ x`."""
    entries, x = matrix.tocoo(), as_array(recording, x)
    return _recorded(recording, entries.data, entries.row, entries.col, x, matrix @ x.like)


def _known_matrix(x: Any) -> np.ndarray | None:
    x = x.node.like if type(x) is Array and x.node.is_known else x
    return x if type(x) is np.ndarray and x.dtype.kind in "ifc" and is_mostly_zero(x) else None


def if_mostly_zero(recording: Recording, a: Any, b: Any) -> Any:
    """`a @ b` if one is such a matrix and the other is unknown, and otherwise `None`."""
    for given, x, is_left in ((a, b, True), (b, a, False)):
        is_unknown = type(x) is Array and not x.node.is_known and 0 < x.ndim <= 2
        if is_unknown and (matrix := _known_matrix(given)) is not None:
            places = np.flatnonzero(matrix != 0)
            rows, columns = np.divmod(places, matrix.shape[1])[:: 1 if is_left else -1]
            x, (count, inner) = x if is_left else x.T, matrix.shape[:: 1 if is_left else -1]
            if inner == len(x):
                like = np.ones((count, *x.shape[1:]), np.result_type(matrix, x.dtype))
                found = _recorded(recording, matrix.flat[places], rows, columns, x, like)
                return found if is_left else found.T
    return None
