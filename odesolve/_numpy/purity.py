"""Which functions of libraries compute from their arguments alone, so that one call may stand for all."""

import functools
import inspect
import types
from typing import Any

# Their code is meant for JAX to trace.
ON_JAX = frozenset({"equinox", "flax", "haiku", "jax", "jaxlib", "lineax", "odesolve", "optimistix"})
LIBRARIES = ON_JAX | {"cmath", "dataclasses", "math", "numpy", "pandas", "scipy", "sympy"}
# The parts of the others whose functions only compute.
_PARTS = {
    **dict.fromkeys(("cmath", "dataclasses", "math", "sympy")),
    "numpy": "_core _utils dtypes emath fft lib linalg ma matrixlib polynomial",
    "pandas": "_libs arrays core",
    "scipy": """
        _lib constants fft fftpack integrate interpolate linalg ndimage optimize signal sparse spatial special stats
    """,
}
# Among those, these read or write a file, the clock or a setting, draw a random number, or change an object.
_EXCEPTIONS = frozenset(
    """
    _qmc _sampling datetime64 dump dumps extend fromfile genfromtxt hist info insert_column load loadtxt memmap now plot
    pop print_latex pprint resample resize rvs save savetxt savez savez_compressed step today tofile utcnow
    """.split()  # noqa: SIM905
)
# Methods of these names change their object, or hand it to a function that may. So may any that is private.
_CHANGING = frozenset("add_xi clear fill insert isetitem pipe popitem put sort update".split())  # noqa: SIM905
_PREFIXES = "read_", "set", "to_"
_CONVERSIONS = frozenset("setdiff1d set_index to_dict to_frame to_list to_numeric to_numpy to_records".split())  # noqa: SIM905
_SEEDS = frozenset({"random_state", "rng", "seed"})


def home_of(x: Any) -> str:
    """The module that defines it, or its class."""
    if isinstance(x, types.ModuleType):
        return x.__name__
    if isinstance(x, types.BuiltinMethodType) and not isinstance(x.__self__, types.ModuleType | None):
        return type(x.__self__).__module__
    is_named = isinstance(x, type | types.FunctionType | types.BuiltinFunctionType | types.MethodType)
    is_compiled = type(x).__name__ in ("_Function", "cython_function_or_method", "fused_cython_function")
    return (getattr(x, "__module__", None) if is_named or is_compiled else type(x).__module__) or ""


@functools.lru_cache(1024)
def _takes_seed(fn: Any) -> bool:
    try:
        return not _SEEDS.isdisjoint(inspect.signature(fn).parameters)
    except (TypeError, ValueError):  # Compiled code may have no signature.
        return False


@functools.lru_cache(1024)
def _is_listed(home: str, name: str) -> bool:
    package, *parts = home.split(".")
    if package not in _PARTS or not _EXCEPTIONS.isdisjoint([*parts, name]):
        return False
    is_inside = not parts or (listed := _PARTS[package]) is None or parts[0] in listed.split()
    return is_inside and (name in _CONVERSIONS or not name.startswith(_PREFIXES))


def _may_change_its_object(fn: Any) -> bool:
    owner, _, name = getattr(fn, "__qualname__", "").rpartition(".")
    return bool(owner) and (name in _CHANGING or (name.startswith("_") and name != "__call__"))


def is_pure(fn: Any, options: dict[str, Any]) -> bool:
    home = home_of(fn)
    if not _is_listed(home, getattr(fn, "__name__", "")) or options.get("inplace") or _may_change_its_object(fn):
        return False
    code = getattr(fn, "__func__", fn)
    return home == "numpy" or not (isinstance(code, types.FunctionType | type) and _takes_seed(code))
