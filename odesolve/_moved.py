"""Pickles of formats 1 and 2 name each class by the module that defined it. These modules have since moved."""

import sys
import types
from typing import Any

from ._core.lazy import library
from ._scipy import result
from ._stored import HOMES

_MOVED = "_api.ivp", "_api.ivp.result", "_api.ivp.solve_ivp", "_driver.events", "_solvers.stiff.stepper"


def _find(name: str) -> Any:
    if not name.startswith("__"):
        library()
    if name not in HOMES:
        raise AttributeError(f"No stored object is called {name!r}.")
    return getattr(sys.modules[HOMES[name]], name)


for _old in _MOVED:
    sys.modules[f"{__package__}.{_old}"] = _module = types.ModuleType(f"{__package__}.{_old}")
    vars(_module)["__getattr__"] = _find
vars(result)["__getattr__"] = _find  # It defined the classes of `sol`.
