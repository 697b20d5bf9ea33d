"""The periodic waves of `scipy.signal`. Each jump is a remainder or a comparison, which the solve locates."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..operands import is_unknown
from ..values import Recording
from .arguments import doubles, nan_unless

_PERIOD = 2 * np.pi


def _is_valid(fraction: Any) -> Any:
    return ~((fraction < 0) | (fraction > 1))


def _square(recording: Recording, t: Any, duty: Any = 0.5) -> Any:
    phase, duty = doubles(recording, "t", t) % _PERIOD, doubles(recording, "duty", duty)
    return nan_unless(_is_valid(duty), np.where(phase < duty * _PERIOD, 1.0, -1.0))


def _sawtooth(recording: Recording, t: Any, width: Any = 1.0) -> Any:
    """It rises from -1 to 1 in the first `width` of a period, and falls back in the rest."""
    phase, width = doubles(recording, "t", t) % _PERIOD, doubles(recording, "width", width)
    if not is_unknown(width) and not width.ndim and width == 1:
        return phase / np.pi - 1
    is_rising = phase < width * _PERIOD
    height = np.where(is_rising, phase, _PERIOD - phase) / (np.pi * np.where(is_rising, width, 1 - width))
    return nan_unless(_is_valid(width), height - 1)


FUNCTIONS: dict[str, Callable[..., Any]] = {"scipy.signal.sawtooth": _sawtooth, "scipy.signal.square": _square}
OBJECTS: dict[str, Callable[..., Any]] = {}
