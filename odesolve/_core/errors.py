"""The error for bad input, and warnings that point at the user's line."""

import sys
import warnings

_LIBRARIES = "odesolve.", "jax.", "equinox.", "contextlib"


class InputError(ValueError, RuntimeError):
    """A bad argument. Diffrax reports some as `ValueError` and some as `EquinoxRuntimeError`.

    This is both, once `_public.py` has imported Equinox.
    """


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
