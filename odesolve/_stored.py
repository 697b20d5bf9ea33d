"""The names under which objects are pickled, which do not depend on the file that defines them.

A pickle names each class and function by its `__module__`. That is `odesolve` for a public one, and this module for a
private one that a solution or an argument can hold. So the names below, and the fields of these classes, must stay.
"""

import types
from collections.abc import Iterable
from typing import Any

from ._control.clip import _ClipState
from ._control.fixed import _Grid
from ._core.norms import rms_norm
from ._driver.saveat import save_y
from ._events.event import _SteadyState
from ._linalg.mass import SparseMass
from ._linalg.pattern import Pattern
from ._paths.dense import ClippedInterpolation
from ._scipy.result import OdeResult, OdeSolution, TracedSolution
from ._solvers.half import _HalvesOf
from ._solvers.root_finder import FromController
from ._solvers.stiff.base import PolynomialInterpolation
from ._solvers.stiff.bdf import History, _State
from ._solvers.stiff.methods import BySize
from ._solvers.stiff.switch import _EitherOf
from ._solvers.stochastic.langevin import _Leaf
from ._terms.control import FunctionPath, _AlongPath, _Diagonal
from ._terms.nonnegative import Clipping

_IN_ARGUMENTS = BySize, FromController, FunctionPath, Pattern, SparseMass, _AlongPath, _Diagonal, _SteadyState
_DEFAULT_FUNCTIONS = rms_norm, save_y
_IN_SAVED_STATES = History, _ClipState, _Grid, _Leaf, _State
_IN_DENSE_OUTPUT = ClippedInterpolation, Clipping, PolynomialInterpolation, _EitherOf, _HalvesOf
_OF_SOLVE_IVP = OdeResult, OdeSolution, TracedSolution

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


def name_for_pickle(public: Iterable[Any]) -> None:
    for value in filter(callable, public):
        _rename(value, "odesolve")
    for value in (*_IN_ARGUMENTS, *_DEFAULT_FUNCTIONS, *_IN_SAVED_STATES, *_IN_DENSE_OUTPUT, *_OF_SOLVE_IVP):
        _rename(value, __name__)
