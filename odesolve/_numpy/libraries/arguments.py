"""Checks on the arguments of a model, which refuses whatever it does not reproduce."""

from typing import Any

import numpy as np

from ..operands import as_array, is_unknown, plain
from ..values import UNKNOWN, Recording


def option(recording: Recording, name: str, x: Any) -> Any:
    """The value of an argument that must be known."""
    if is_unknown(x):
        recording.refuse(f"gives as `{name}` {UNKNOWN}")
    return plain(x)


def doubles(recording: Recording, name: str, x: Any, may_be_complex: bool = False) -> Any:
    """An array in double precision. Shorter floats are refused, since SciPy keeps them in some versions."""
    x = as_array(recording, x)
    if x.dtype.kind in "biu":
        return as_array(recording, x, float)
    if x.dtype != np.float64 and not (may_be_complex and x.dtype == np.complex128):
        recording.refuse(f"gives as `{name}` numbers of type `{x.dtype}`")
    return x


def nan_unless(is_valid: Any, x: Any) -> Any:
    return x if not is_unknown(is_valid) and np.all(is_valid) else np.where(is_valid, x, np.nan)
