"""Differential equation solvers for JAX. `_public.py` lists the whole public API.

`solve_ivp` and `odeint` may never need JAX. Unless that is already imported, all other names wait for their first use.
"""

import typing as _typing

from . import _hooks as _hooks
from . import _moved as _moved
from . import _stored
from ._core import lazy as _lazy
from ._scipy.odeint import odeint as odeint
from ._scipy.solve_ivp import solve_ivp as solve_ivp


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
if _lazy.has_jax():
    _export()
