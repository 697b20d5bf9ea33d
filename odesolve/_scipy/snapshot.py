"""All that a plain function reads besides its arguments, as a key under which its trace can be reused.

Tracing a right-hand side takes longer than solving a small problem. But a SciPy program may change a global between
two calls, so a trace is reused only if every value that the function can reach is known to be the same.
"""

import builtins
import dis
import functools
import sys
import types
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from .._core.fingerprint import codes
from .._core.trees import is_traced

_LIBRARIES = frozenset({"cmath", "jax", "math", "numpy"})
_PURE_BUILTINS = frozenset(
    """
    abs all any bool complex dict divmod enumerate float int isinstance len list map max min pow range reversed round
    slice sorted sum tuple zip
    """.split()  # noqa: SIM905
)
# Through these names, the libraries read something other than their arguments.
_IMPURE_NAMES = frozenset({"config", "fromfile", "genfromtxt", "load", "loadtxt", "memmap", "random"})
_IMPORT = dis.opmap["IMPORT_NAME"]
_DEEPEST, _LARGEST = 24, 2**16


class _OpaqueError(Exception):
    """A value may have changed in a way that cannot be seen."""


class Same:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def names_read(fn: types.FunctionType) -> list[str]:
    """The globals and attributes that it names."""
    return sorted({name for code in codes(fn.__code__) for name in code.co_names})


def _is_library(module: Any) -> bool:
    parts = module.split(".") if isinstance(module, str) else [""]
    return parts[0] in _LIBRARIES and _IMPURE_NAMES.isdisjoint(parts)


def _is_library_member(x: Any) -> bool:
    module, name = getattr(x, "__module__", None), getattr(x, "__name__", None)
    is_named = isinstance(name, str) and name not in _IMPURE_NAMES
    return is_named and _is_library(module) and getattr(sys.modules.get(module), name, None) is x  # type: ignore[arg-type]


def _of_function(fn: types.FunctionType, depth: int) -> Hashable:
    names = names_read(fn)
    used_builtins = {name for name in names if name not in fn.__globals__ and hasattr(builtins, name)}
    imports = any(_IMPORT in code.co_code[::2] for code in codes(fn.__code__))
    if imports or not (_IMPURE_NAMES.isdisjoint(names) and used_builtins <= _PURE_BUILTINS):
        raise _OpaqueError
    reads = {name: fn.__globals__[name] for name in names if name in fn.__globals__}
    cells = [cell.cell_contents for cell in fn.__closure__ or ()]
    return fn.__code__, _of([fn.__defaults__, fn.__kwdefaults__, vars(fn), reads, cells], depth)


def _of(x: Any, depth: int) -> Hashable:
    kind: Any = type(x)
    if x is None or kind in (bool, int, float, complex, str) or isinstance(x, np.number | np.bool_):
        return kind, repr(x)
    if kind in (tuple, list, dict) and len(x) <= _LARGEST and depth < _DEEPEST:
        parts = [*x, *x.values()] if kind is dict else x
        return kind, *[_of(part, depth + 1) for part in parts]
    if kind is np.ndarray and x.dtype.kind in "biufc" and x.size <= _LARGEST:
        return x.dtype, x.shape, x.tobytes()
    if kind is types.ModuleType and _is_library(x.__name__):
        return x.__name__
    if (isinstance(x, jax.Array) and not is_traced(x)) or _is_library_member(x):
        return Same(x)
    if kind is types.FunctionType and depth < _DEEPEST:
        return _of_function(x, depth + 1)
    if kind is functools.partial:
        return kind, _of([x.func, x.args, x.keywords], depth + 1)
    raise _OpaqueError


def snapshot(value: Any) -> Hashable | None:
    """`None` if it reaches anything else than numbers, arrays, plain containers and functions, and pure libraries."""
    try:
        return _of(value, 0)
    except (_OpaqueError, ValueError):  # An empty cell raises the second.
        return None
