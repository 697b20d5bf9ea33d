"""The names under which objects are pickled, which do not depend on the file that defines them.

A pickle names each class and function by its `__module__`. That is `odesolve` for a public one, and this module for a
private one that a solution or an argument can hold. `_public.py` lists those that need JAX.
"""

import types
from collections.abc import Iterable
from typing import Any

from ._core.lazy import library
from ._linalg.pattern import Pattern
from ._scipy.result import OdeResult
from ._scipy.solution import OdeSolution, Polynomials

# The module that defines each of the renamed, by its qualified name.
HOMES: dict[str, str] = {}


def _rename(value: Any, module: str) -> None:
    """A class takes its methods and inner classes along, as `doctest` looks for them in its module."""
    HOMES.setdefault(value.__qualname__, value.__module__)
    value.__module__ = module
    for member in vars(value).values():
        member = member.__func__ if isinstance(member, classmethod | staticmethod) else member
        if isinstance(member, type | types.FunctionType) and member.__qualname__.startswith(f"{value.__qualname__}."):
            _rename(member, module)


def name_public(values: Iterable[Any]) -> None:
    for value in values:
        _rename(value, "odesolve")


def name_private(values: Iterable[Any]) -> None:
    for value in values:
        _rename(value, __name__)
        globals()[value.__name__] = value


def __getattr__(name: str) -> Any:
    if not name.startswith("__"):
        library()
    if name not in globals():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]


name_private([OdeResult, OdeSolution, Pattern, Polynomials])
