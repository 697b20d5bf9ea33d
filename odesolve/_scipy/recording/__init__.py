"""Recording what a function that is written for NumPy computes, so that JAX can compute it too."""

from . import values  # isort: skip  # Those of these modules that refer to one another need it first.
from .graph import SideEffectError, UntraceableError
from .paths import TooManyPathsError
from .program import Function
from .record import Caller, Recorded, as_array_like, record

__all__ = [
    "Caller",
    "Function",
    "Recorded",
    "SideEffectError",
    "TooManyPathsError",
    "UntraceableError",
    "as_array_like",
    "record",
    "values",
]
