"""Recording what a function that is written for NumPy computes, so that JAX can compute it too."""

from .values import as_python  # isort: skip  # The modules that refer to one another need it first.
from .graph import SideEffectError, UntraceableError
from .paths import TooManyPathsError
from .program import Function
from .record import Caller, Recorded, as_array_like, place_of, record

__all__ = [
    "Caller",
    "Function",
    "Recorded",
    "SideEffectError",
    "TooManyPathsError",
    "UntraceableError",
    "as_array_like",
    "as_python",
    "place_of",
    "record",
]
