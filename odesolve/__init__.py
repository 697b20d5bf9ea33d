"""Differential equation solvers for JAX. `_public.py` lists the whole public API.

`solve_ivp` and `odeint` may never need JAX. Unless that is already imported, all other names wait for their first use.
"""

import importlib as _importlib
import typing as _typing

from . import _moved as _moved
from . import _stored
from ._core import forking as _forking
from ._core import lazy as _lazy
from ._scipy.odeint import odeint as odeint
from ._scipy.result import OdeResult as _OdeResult
from ._scipy.solve_ivp import solve_ivp as solve_ivp


def _register() -> None:
    """A result that is already there must be a pytree."""
    jax = _importlib.import_module("jax")
    jax.tree_util.register_pytree_with_keys_class(_OdeResult)
    jax.monitoring.register_event_duration_secs_listener(_forking.note_event)


def _expect_executables() -> None:
    _importlib.import_module("odesolve._native.runtime").register_for_executables()


def _export() -> None:
    public = _lazy.library()
    globals().update({name: getattr(public, name) for name in ("__all__", *public.__all__)})


if _typing.TYPE_CHECKING:
    from ._public import *  # noqa: F403
    from ._public import __all__ as __all__
else:

    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            _export()
        if name not in globals():
            raise AttributeError(f"module 'odesolve' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        _export()
        return list(globals())


_stored.name_public([odeint, solve_ivp])
if "_is_imported" not in globals():  # `importlib.reload` keeps them.
    _is_imported = True
    _lazy.with_or_after("jax", _register)
    _lazy.with_or_after("jax.experimental.serialize_executable", _expect_executables)
if _lazy.has_jax():
    _export()
