"""What a recorded function sees of NumPy, `math`, SciPy, JAX and the like. No module is ever changed."""

import operator
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import constructors, operations, sparse, splines
from .graph import SideEffectError
from .rules import FUNCTIONS, MATH, MATH_ERRORS, SPECIAL_MATH
from .values import StandIn, Value, as_python

# Their functions compute from their arguments alone, other than those that these words name.
LIBRARIES = frozenset("cmath dataclasses equinox jax jaxlib math numpy odesolve pandas scipy sympy".split())  # noqa: SIM905
_IMPURE = frozenset(
    """
    config debug dump fromfile genfromtxt io load loadtxt memmap plot random read_csv resample rvs sample save savetxt
    savez seterr to_csv tofile
    """.split()  # noqa: SIM905
)
_SCIPY_AS_NUMPY = {"det": np.linalg.det, "inv": np.linalg.inv, "norm": np.linalg.norm, "solve": np.linalg.solve}


def home_of(x: Any) -> str:
    """The module that defines it, or its class."""
    if isinstance(x, types.ModuleType):
        return x.__name__
    if isinstance(x, types.BuiltinMethodType) and not isinstance(x.__self__, types.ModuleType | None):
        return type(x.__self__).__module__
    is_named = isinstance(x, type | types.FunctionType | types.BuiltinFunctionType | types.MethodType)
    return (getattr(x, "__module__", None) if is_named else type(x).__module__) or ""


def _is_sparse(x: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)


class Foreign(StandIn):
    """A library's module, function or object. `view` makes the stand-in for anything that it gives."""

    __slots__ = ("_original", "_view")

    def __init__(self, original: Any, view: Any) -> None:
        self._original, self._view = original, view

    def __getattr__(self, name: str) -> Any:
        if name == "dot" and _is_sparse(self._original):
            return self.__matmul__
        return self._view(getattr(self._original, name))

    def __call__(self, *args: Any, **options: Any) -> Any:
        fn, recording = self._original, self._view.recording
        if type(fn) is np.ufunc:
            return operations.ufunc(recording, fn, "__call__", args, options)
        if type(getattr(fn, "__self__", None)) is np.ufunc:
            return operations.ufunc(recording, fn.__self__, fn.__name__, args, options)
        if fn is np.interp and args:
            return splines.of_np_interp(recording, *args, **options)
        if isinstance(fn, Hashable) and (fn in FUNCTIONS or fn in constructors.BY_NUMPY):
            return operations.function(recording, fn, args, options)
        return self._other_call(home_of(fn).split("."), getattr(fn, "__name__", ""), args, options)

    def _other_call(self, home: list[str], name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        fn, recording = self._original, self._view.recording
        if not _IMPURE.isdisjoint([*home, name]) and home[0] != "jax":
            recording.refuse(f"calls `{name}` of `{'.'.join(home[:2])}`", SideEffectError)
        if home[0] in ("jax", "jaxlib"):
            return self._call_of_jax(name, args, options)
        if operations.is_unknown([*args, options]):
            if home[0] in ("math", "cmath"):
                return self._call_of_math(home[0], name, args, options)
            if splines.is_interpolant(fn):
                return splines.interpolated(recording, fn, *args, **options)
            if isinstance(fn, np.poly1d):
                return operations.function(recording, np.polyval, (fn.coeffs, *args), options)
            if home[:2] == ["scipy", "integrate"] and name == "trapezoid":
                return operations.function(recording, np.trapezoid, args, options)
            if home[:2] == ["scipy", "linalg"] and name in _SCIPY_AS_NUMPY:
                return operations.function(recording, _SCIPY_AS_NUMPY[name], args, options)
            if home[:2] == ["scipy", "fft"] and hasattr(np.fft, name):
                return operations.function(recording, getattr(np.fft, name), args, options)
            if home[:2] == ["scipy", "special"] and name in ("logsumexp", "softmax"):
                return operations.call(recording, fn, getattr(jax.scipy.special, name), args, options)
        return self._view.made(operations.foreign(recording, fn, args, options))

    def _call_of_math(self, module: str, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Outside its domain it gives NaN, unless the function may catch the error."""
        recording = self._view.recording
        args = tuple([operations.own(recording, x) for x in args])
        if module == "cmath":
            args = tuple(x + 0j for x in args)
        elif recording.catches and name in MATH_ERRORS and MATH_ERRORS[name][1](*args):
            raise MATH_ERRORS[name][0]
        if name in SPECIAL_MATH:
            return as_python(operations.of_jax(recording, SPECIAL_MATH[name], args, options))
        if name in MATH:
            return as_python(MATH[name](*args, **options))
        return operations.foreign(recording, self._original, args, options)

    def _call_of_jax(self, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """What NumPy has too is recorded as NumPy's. A function of the user's that JAX has wrapped is left to JAX."""
        fn, recording = self._original, self._view.recording
        recording.uses_jax = True
        for ours, theirs in ((jnp, np), (jnp.linalg, np.linalg), (jnp.fft, np.fft)):
            if getattr(ours, name, None) is fn and hasattr(theirs, name):
                return self._view(getattr(theirs, name))(*args, **options)
        if not any(getattr(module, name, None) is fn for module in (jax.nn, jax.scipy.special)):
            recording.refuse(f"calls `{name}`, which is JAX's")
        return operations.of_jax(recording, fn, args, options)

    def __getitem__(self, index: Any) -> Any:
        recording, parts = self._view.recording, index if type(index) is tuple else (index,)
        if self._original is np.r_ and not any(isinstance(x, str | slice) for x in parts):
            return operations.function(recording, np.hstack, [parts], {})
        return self._view(self._original[operations.plain(index)])

    def __iter__(self) -> Any:
        return map(self._view, self._original)

    def __len__(self) -> int:
        return len(self._original)

    def __bool__(self) -> bool:
        return bool(self._original)

    def __hash__(self) -> int:
        return hash(self._original)

    def __setitem__(self, *_: Any) -> None:
        self._view.recording.refuse(f"changes a `{type(self._original).__name__}`", SideEffectError)

    def __enter__(self) -> Any:
        return self._original.__enter__()

    def __exit__(self, *details: Any) -> Any:
        return self._original.__exit__(*details)

    def _operate(self, fn: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        recording, matrix = self._view.recording, self._original
        if _is_sparse(matrix) and operations.is_unknown(operands):
            other = operands[operands[0] is self]
            if fn is operator.mul and np.ndim(other) == 0:
                return _Scaled(other, self)
            if fn is operator.matmul or (fn is operator.mul and sys.modules["scipy.sparse"].isspmatrix(matrix)):
                if operands[0] is self:
                    return sparse.product(recording, matrix, other)
                return sparse.product(recording, matrix.T, np.transpose(other)).T
        if operations.is_unknown(operands) and hasattr(type(matrix), "__array__"):  # Such as a column of a table.
            return fn(*(np.asarray(matrix) if x is self else x for x in operands))
        return self._view.made(operations.foreign(recording, fn, operands, {}))


class _Scaled:
    """An unknown number times a sparse matrix."""

    def __init__(self, factor: Value, matrix: Foreign) -> None:
        self.factor, self.matrix = factor, matrix

    def __matmul__(self, x: Any) -> Any:
        return self.factor * (self.matrix @ x)

    dot = __matmul__


def _add_operators() -> None:
    for name in ("add", "sub", "mul", "truediv", "pow", "matmul", "eq", "ne", "lt", "le", "gt", "ge", "neg"):
        fn = getattr(operator, name)
        setattr(Foreign, f"__{name}__", lambda self, *other, fn=fn: self._operate(fn, (self, *other)))
        setattr(Foreign, f"__r{name}__", lambda self, other, fn=fn: self._operate(fn, (other, self)))


_add_operators()
