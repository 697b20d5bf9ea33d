"""SciPy's sparse matrices and arrays. Only a matrix's `*` is its product."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..foreign import Foreign
from ..operands import as_array, is_unknown
from ..sparse import product
from ..values import Array, Scalar, Value


class Sparse(Foreign):
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        return self._dot if name == "dot" else super().__getattr__(name)

    def _dot(self, other: Any) -> Any:
        return self._operate(
            operator.mul if np.isscalar(other) or type(other) is Scalar else operator.matmul, (self, other)
        )

    def _is_product(self, fn: Callable[..., Any]) -> bool:
        return fn is operator.matmul or (fn is operator.mul and type(self._original).__name__.endswith("matrix"))

    def _operate(self, fn: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        recording, matrix, other = self._view.recording, self._original, operands[-(operands[0] is self)]
        if fn is operator.mul and type(other) is Scalar:
            return _Scaled(other, self)
        if not (is_unknown(other) and self._is_product(fn) and type(other) in (Array, list) and matrix.ndim == 2):
            return super()._operate(fn, operands)
        if operands[0] is self:
            return product(recording, matrix, other)
        return product(recording, matrix.T, as_array(recording, other).T).T


class _Scaled:
    """An unknown number times a sparse matrix."""

    __array_ufunc__ = None

    def __init__(self, factor: Value, matrix: Sparse) -> None:
        self.factor, self.matrix = factor, matrix

    def __matmul__(self, x: Any) -> Any:
        return self.factor * (self.matrix @ x)

    def __mul__(self, x: Any) -> Any:
        is_scalar = np.isscalar(x) or type(x) is Scalar
        return _Scaled(self.factor * x, self.matrix) if is_scalar else self.factor * (self.matrix * x)

    dot = __matmul__


FUNCTIONS: dict[str, Callable[..., Any]] = {}
OBJECTS: dict[str, Callable[..., Any]] = {
    f"scipy.sparse.{layout}_{kind}": Sparse
    for layout in ("bsr", "coo", "csc", "csr", "dia", "dok", "lil")
    for kind in ("array", "matrix")
}
