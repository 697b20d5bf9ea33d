"""A key for all that a kernel depends on: its plan, our source, the libraries that compile it, and the processor."""

import hashlib
import importlib.metadata
import io
import os
import pickle
import sys
import types
from pathlib import Path
from typing import Any

from .._native.target import host
from .plan import Plan

_LIBRARIES = "equinox", "jax", "jaxlib", "lineax", "llvmlite", "numpy", "optimistix", "scipy"
# The name of a function or a class of these says what it does, given their versions.
_KNOWN = frozenset({*_LIBRARIES, "builtins", "copyreg", "odesolve"})


def _installation() -> bytes | None:
    """It is `None` if that cannot be told, as in a frozen program."""
    root = Path(__file__).parents[1]
    try:
        files = sorted(x for x in root.rglob("*") if x.suffix in (".json", ".ll", ".py"))
        versions = sys.version, *map(importlib.metadata.version, _LIBRARIES)
        return (
            hashlib.sha256(b"".join([repr(versions).encode(), *map(Path.read_bytes, files)])).digest()
            if files
            else None
        )
    except (OSError, importlib.metadata.PackageNotFoundError):
        return None


_AT_IMPORT = _installation()


def is_unchanged() -> bool:
    """If anything has been upgraded since the import, this process may run some of each version."""
    return _installation() == _AT_IMPORT


class _ByContent(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_named = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        if is_named and (value.__module__ or "builtins").partition(".")[0] not in _KNOWN:
            raise pickle.PicklingError("The user's own code may change under the same name.")
        return NotImplemented


def content_of(plan: Plan) -> bytes | None:
    """Its pickle, if that is all there is to it."""
    if not all(x.is_recorded for x in plan.programs):
        return None
    pickler = _ByContent(file := io.BytesIO())
    pickler.fast = True  # Otherwise equal plans would differ by which of their parts are one object.
    try:
        pickler.dump(plan)
    except (pickle.PicklingError, AttributeError, RecursionError, TypeError, ValueError):
        return None
    return file.getvalue()


def content_key(plan: Plan) -> str | None:
    if _AT_IMPORT is None or (content := content_of(plan)) is None:
        return None
    return hashlib.sha256(_AT_IMPORT + repr((host(), os.cpu_count())).encode() + content).hexdigest()
