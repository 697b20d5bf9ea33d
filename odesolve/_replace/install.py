"""Making `import diffrax` give odesolve."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .names import PRIVATE, PUBLIC

_MATCHED_VERSION = "0.7.2"
_ORIGIN = "odesolve"


def replace_diffrax() -> None:
    """Make every later `import diffrax` in this process give odesolve's classes and functions.

    Choose it to run a library that is written on Diffrax, and call it before that library is imported. In code of
    your own, write `import odesolve as diffrax`. Diffrax need not be installed, and a second call does nothing.

    Raises:
        RuntimeError: If Diffrax itself has been imported.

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
    odesolve, imported = importlib.import_module("odesolve"), sys.modules.get("diffrax")
    if getattr(getattr(imported, "__spec__", None), "origin", None) == _ORIGIN:
        return
    if imported not in (None, odesolve):
        raise RuntimeError(
            "Diffrax is already imported, and the modules that imported it would keep its classes, which odesolve "
            "cannot take. Call `odesolve.replace_diffrax()` first, before importing any library that uses Diffrax. "
            "In a notebook, restart the kernel."
        )
    exported = {name: getattr(odesolve, name) for name in odesolve.__all__}
    modules = {"diffrax": _package("diffrax")}
    vars(modules["diffrax"]).update(exported, __all__=list(exported), __version__=_MATCHED_VERSION)
    for path, names in PUBLIC.items():
        _add(modules, f"diffrax.{path}", {name: exported[name] for name in names.split()})
    for path, members in PRIVATE.items():
        _add(modules, f"diffrax.{path}", members)
    sys.modules.update(modules)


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
