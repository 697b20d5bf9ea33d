"""Making `import diffrax` give odesolve."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .._api.diffeqsolve import diffeqsolve
from .._core.checks import require_flag
from .names import PRIVATE, PUBLIC

_MATCHED_VERSION = "0.7.2"
_ORIGIN = "odesolve"


def replace_diffrax(*, locate_switches: bool = True) -> None:
    """Make every later `import diffrax` in this process give odesolve's classes and functions.

    Choose it to run a library that is written on Diffrax, and call it before that library is imported. In code of
    your own, write `import odesolve as diffrax`. Diffrax need not be installed, and the same call again does nothing.

    Args:
        locate_switches: The default of that keyword in `diffrax.diffeqsolve`. Pass `False` for a library that you
            cannot edit, whose solves should step over switches as Diffrax's do. A call that gives the keyword
            overrules it, and `odesolve.diffeqsolve` keeps its own default.

    Raises:
        RuntimeError: If Diffrax itself has been imported, or an earlier call gave another `locate_switches`.

    Example:
        >>> import subprocess, sys
        >>> program = '''
        ... import odesolve
        ... odesolve.replace_diffrax()
        ... import diffrax
        ... print(diffrax.Tsit5 is odesolve.Tsit5)
        ... '''
        >>> print(subprocess.check_output([sys.executable, "-c", program], text=True), end="")
        True
    """
    locate_switches = require_flag("locate_switches", locate_switches)
    odesolve, imported = importlib.import_module("odesolve"), sys.modules.get("diffrax")
    if getattr(getattr(imported, "__spec__", None), "origin", None) == _ORIGIN:
        _require_same(vars(imported)["_locate_switches"], locate_switches)
        return
    if imported not in (None, odesolve):
        raise RuntimeError(
            "Diffrax is already imported, and the modules that imported it would keep its classes, which odesolve "
            "cannot take. Call `odesolve.replace_diffrax()` first, before importing any library that uses Diffrax. "
            "In a notebook, restart the kernel."
        )
    exported = {name: getattr(odesolve, name) for name in odesolve.__all__}
    if not locate_switches:
        exported["diffeqsolve"] = _without_location()
    modules = {"diffrax": _package("diffrax")}
    vars(modules["diffrax"]).update(_locate_switches=locate_switches)
    vars(modules["diffrax"]).update(exported, __all__=list(exported), __version__=_MATCHED_VERSION)
    for path, names in PUBLIC.items():
        _add(modules, f"diffrax.{path}", {name: exported[name] for name in names.split()})
    for path, members in PRIVATE.items():
        _add(modules, f"diffrax.{path}", members)
    sys.modules.update(modules)


def _require_same(earlier: bool, wanted: bool) -> None:
    if earlier != wanted:
        raise RuntimeError(
            f"`replace_diffrax` was already called with `locate_switches={earlier}`, and the modules that have "
            f"imported `diffeqsolve` would keep that. Pass `locate_switches={wanted}` in the first call. In a "
            "notebook, restart the kernel."
        )


def _without_location() -> Callable[..., Any]:
    """A partial adds no frame, so warnings still point at the caller. `__wrapped__` would hide its new default."""
    solve = functools.partial(diffeqsolve, locate_switches=False)
    vars(solve).update(__name__=diffeqsolve.__name__, __doc__=diffeqsolve.__doc__)
    return solve


def _package(name: str) -> ModuleType:
    """Its search path is empty, so no submodule can come from an installed Diffrax."""
    return importlib.util.module_from_spec(ModuleSpec(name, None, origin=_ORIGIN, is_package=True))


def _add(modules: dict[str, ModuleType], name: str, members: dict[str, Any]) -> None:
    """Put `members` in a module and in each private package above it, as `diffrax._solver` has every solver."""
    parent, _, child = name.rpartition(".")
    module = modules.setdefault(name, _package(name))
    vars(module).update(members)
    if parent != "diffrax":
        _add(modules, parent, members)
    setattr(modules[parent], child, module)
