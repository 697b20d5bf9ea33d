"""The names of the back ends, and the one that the environment chooses."""

import os
from typing import Literal

from .._core.errors import InputError

Backend = Literal["auto", "native", "xla"]
_NAMES = ("auto", "native", "xla")


def checked_backend(name: str, source: str) -> Backend:
    if not isinstance(name, str) or (known := name.strip().lower()) not in _NAMES:
        raise InputError(f'{source} must be "auto", "native" or "xla", but it is {name!r}.')
    return known  # type: ignore[return-value]


def default_backend() -> Backend:
    return checked_backend(os.environ.get("ODESOLVE_BACKEND") or "auto", "`ODESOLVE_BACKEND`")
