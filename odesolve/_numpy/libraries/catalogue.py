"""Which stand-in a library's object gets. Each is known by its exact name, so that no library need be imported."""

import types
from collections.abc import Callable
from typing import Any

from ..foreign import Foreign, Modelled, Viewer, of_numpy
from ..purity import ON_JAX, home_of
from . import (
    distributions,
    frames,
    grids,
    instances,
    jax_calls,
    linalg,
    matrix,
    quadrature,
    scalar_math,
    solutions,
    sparse,
    splines,
    transforms,
    waveforms,
)

_MODULES = (
    distributions, frames, grids, instances, linalg, matrix, quadrature, scalar_math, solutions, sparse, splines,
    transforms, waveforms,
)  # fmt: skip
# By the package and the name. A model takes the recording, and then the arguments of a call.
FUNCTIONS: dict[str, Callable[..., Any]] = {name: x for module in _MODULES for name, x in module.FUNCTIONS.items()}
# By the package and the name of a class, but not of its subclasses. Each takes an instance and the view.
# A name may go on to a method, as in "pandas.Series.dot". That entry takes the bound method.
OBJECTS: dict[str, Callable[..., Any]] = {name: x for module in _MODULES for name, x in module.OBJECTS.items()}


def _name(home: str, name: str) -> str:
    """As in "scipy.signal.square" and "pandas.Series"."""
    return ".".join([*home.split(".")[: 1 + home.startswith("scipy.")], name])


def _name_of_object(x: Any) -> str:
    if type(x) is types.MethodType:
        return f"{_name_of_object(x.__self__)}.{getattr(x, '__name__', '')}"
    return _name(type(x).__module__, type(x).__name__)


def stand_in(x: Any, view: Viewer) -> Any:
    if (cls := of_numpy(x)) is not None:
        return cls(x, view)
    if (made := OBJECTS.get(_name_of_object(x))) is not None:
        return made(x, view)
    home = home_of(x)
    if home.partition(".")[0] in ON_JAX and callable(x):
        return jax_calls.Function(x, view)
    is_function = callable(x) and isinstance(getattr(x, "__self__", None), types.ModuleType | None)
    model = FUNCTIONS.get(_name(home, getattr(x, "__name__", ""))) if is_function else None
    return Foreign(x, view) if model is None else Modelled(x, view, model)
