"""Solver time. A backward solve runs forwards in `direction * t`, and user functions get the true `t`."""

from .trees import cast
from .types import Scalar


def is_forward(direction: Scalar) -> bool:
    """Whether the solve is known, while tracing, to run forwards."""
    return isinstance(direction, int) and direction == 1


def directed(direction: Scalar, t: Scalar) -> Scalar:
    """Convert true time to solver time, or back."""
    if isinstance(direction, int):
        return t if direction == 1 else -t
    return cast(direction, t.dtype) * t
