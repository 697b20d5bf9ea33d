"""Which stand-in a library's object gets. Each is known by its exact name, so that no library need be imported."""

from collections.abc import Callable
from typing import Any

from ..foreign import Foreign, Modelled, Viewer, of_numpy
from ..purity import ON_JAX, home_of
from . import jax_calls, linalg, matrix, scalar_math, sparse, splines

_MODULES = linalg, matrix, scalar_math, sparse, splines
# By the package and the name. A model takes the recording, and then the arguments of a call.
FUNCTIONS: dict[str, Callable[..., Any]] = {name: x for module in _MODULES for name, x in module.FUNCTIONS.items()}
# By the package and the name of a class, but not of its subclasses. Each takes an instance and the view.
OBJECTS: dict[str, Callable[..., Any]] = {name: x for module in _MODULES for name, x in module.OBJECTS.items()}


def _name(home: str, name: str) -> str:
    """As in "scipy.signal.square" and "pandas.Series"."""
    return ".".join([*home.split(".")[: 1 + home.startswith("scipy.")], name])


def stand_in(x: Any, view: Viewer) -> Any:
    if (cls := of_numpy(x)) is not None:
        return cls(x, view)
    if (made := OBJECTS.get(_name(type(x).__module__, type(x).__name__))) is not None:
        return made(x, view)
    home = home_of(x)
    if home.partition(".")[0] in ON_JAX and callable(x):
        return jax_calls.Function(x, view)
    is_function = callable(x) and isinstance(getattr(x, "__self__", None), type(splines) | None)
    model = FUNCTIONS.get(_name(home, getattr(x, "__name__", ""))) if is_function else None
    return Foreign(x, view) if model is None else Modelled(x, view, model)
