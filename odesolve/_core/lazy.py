"""Importing JAX only when it is needed. That takes longer than a small script does in all."""

import contextlib
import functools
import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .garbage import without_collections


def has_jax() -> bool:
    """Until then there are no transforms, no tracers, and no arrays or settings of JAX's."""
    return "jax" in sys.modules


@functools.cache
@without_collections()
def library() -> ModuleType:
    """All of odesolve. The caller may be under a transform, whose tracers no module must keep."""
    with importlib.import_module("jax").core.eval_context():
        return importlib.import_module("odesolve._public")


class _Waiting(threading.local):
    stack: contextlib.ExitStack | None = None  # Of the block in which JAX is to take float64.


_waiting = _Waiting()


@contextlib.contextmanager
def doubles_once_imported() -> Iterator[None]:
    """`jax.enable_x64(True)`, from the first use of a `Lazy` module to the end of the block."""
    outer = _waiting.stack
    with contextlib.ExitStack() as _waiting.stack:
        try:
            yield
        finally:
            _waiting.stack = outer


class Lazy:
    """A module that needs JAX, and is imported when it is first used."""

    def __init__(self, name: str) -> None:
        self.__name, self.__module = name, None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Tools such as `doctest` look at every global.
            raise AttributeError(name)
        if (stack := _waiting.stack) is not None:
            _waiting.stack = None
            library()
            stack.enter_context(jax.enable_x64(True))
        return getattr(self.__module or self.__imported(), name)

    def __imported(self) -> ModuleType:
        if self.__name.startswith("odesolve"):
            library()
        self.__module = module = importlib.import_module(self.__name)  # type: ignore[assignment]
        return module


if TYPE_CHECKING:
    import jax as jax
    import jax.numpy as jnp
else:
    jax, jnp = Lazy("jax"), Lazy("jax.numpy")


class _Watcher:
    """A finder that leaves the finding to the others, and has a function called once a module has been imported."""

    def __init__(self, name: str, fn: Callable[[], object]) -> None:
        self._name, self._fn, self._is_finding = name, fn, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None:
            spec.loader.exec_module = functools.partial(self._run, spec.loader.exec_module)
        return spec

    def _run(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        if module.__name__ == self._name and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._fn()


def with_or_after(name: str, fn: Callable[[], object]) -> None:
    """Call `fn` now, or as soon as anyone has imported that module. It may be Equinox, which `fn` must not need."""
    if name in sys.modules:
        fn()
    else:
        sys.meta_path.insert(0, _Watcher(name, fn))
