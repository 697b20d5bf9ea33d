"""The one FFI target through which XLA calls every kernel.

A kernel's text is an attribute of its call, so an executable that is loaded in a new process compiles it again. XLA
keeps an instance for each call, and releases it with the executable. `runtime.ll` has the part that runs in each call.
"""

import base64
import contextlib
import ctypes
import functools
import itertools
import sys
import threading
import traceback
import uuid
import weakref
import zlib
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, NoReturn

import jax

from .interrupts import Interrupts
from .objects import compiled, loaded, object_code
from .target import SYMBOLS, host

# XLA refuses a second handler under one name, which a second import of odesolve would bring.
_IMPORTS = vars(sys).setdefault("_odesolve_imports", itertools.count())
TARGET = f"odesolve_kernel{next(_IMPORTS) or ''}"
_EXPORTED = "describe", "execute", "instantiate", "interrupts", "load", "needed", "release", "type_id"
_UNTRIED_JAX = 0, 13
# Where `xla/ffi/api/c_api.h` puts the attributes in a call frame.
_ATTRIBUTES = 160
_CALLS_PYTHON = "A solve that calls Python cannot be serialised. Pass `throw=False`, and use no meter or callback."
_Pointer = ctypes.c_void_p


class _Instance(ctypes.Structure):
    _fields_ = (("kernel", _Pointer), ("calls", ctypes.py_object), ("workers", _Pointer), ("is_released", _Pointer))


class Calls:
    """The Python functions of one kernel. The executable keeps them, as it does the host callbacks of JAX."""

    def __init__(self, calls: Sequence[Callable[[int], None]]) -> None:
        self.key, self._calls = uuid.uuid4().hex, calls
        _calls[self.key] = self

    def __call__(self, frame: int, number: int, pointers: int) -> None:
        self._calls[number](pointers)

    def __reduce__(self) -> NoReturn:
        raise TypeError(_CALLS_PYTHON)


_calls: weakref.WeakValueDictionary[str, Calls] = weakref.WeakValueDictionary()
_instances: list[tuple[_Instance, Any]] = []
_lock = threading.Lock()


def _word(address: int, offset: int = 0) -> ctypes.c_size_t:
    return ctypes.c_size_t.from_address(address + offset)


def _describe(exception: BaseException) -> bytes:
    return ("\n" + "".join(traceback.format_exception(exception))).encode(errors="replace")


def attribute(text: str, workers: int, calls: Calls | None) -> str:
    return f"{workers} {calls.key if calls else '-'} {base64.b64encode(zlib.compress(text.encode(), 1)).decode()}"


def _load(frame: int, _: int, slot: int) -> None:
    span = _word(_word(frame, _ATTRIBUTES).value).value
    workers, key, packed = ctypes.string_at(_word(span).value, _word(span, 8).value).decode().split()
    if key != "-" and key not in _calls:
        raise RuntimeError(_CALLS_PYTHON)
    library, calls = compiled(zlib.decompress(base64.b64decode(packed)).decode()).result(), _calls.get(key)
    instance = _Instance(library["kernel"], calls, int(workers), 0)
    with _lock:
        _instances[:] = [*(x for x in _instances if not x[0].is_released), (instance, library)]
    _word(slot).value = ctypes.addressof(instance)


def text_of_runtime() -> str:
    """It refers to all that a kernel may call, so a symbol that is missing shows before any kernel is relied on."""
    names = [f"@{name}" for name in SYMBOLS]
    needed = f"@needed = constant [{len(names)} x ptr] [{', '.join(f'ptr {x}' for x in names)}]"
    text = resources.files(__package__).joinpath("runtime.ll").read_text("utf-8")
    return "\n".join([text, needed, *(f"declare void {x}()" for x in names)])


@functools.cache
def linked_runtime() -> Any:
    return loaded(object_code(text_of_runtime(), host()), *_EXPORTED)


@functools.cache
def register() -> None:
    library = linked_runtime()
    type_info = (ctypes.c_size_t * 3)(24, 0, library["release"])
    # XLA releases its executables after Python has freed its modules, so these must never be freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, _load, _describe, type_info, _instances)))
    _word(library["load"]).value, _word(library["describe"]).value = id(_load), id(_describe)
    addresses = {"type_id": library["type_id"], "type_info": ctypes.addressof(type_info)}
    jax.ffi.register_ffi_type(TARGET, {x: jax.ffi.pycapsule(_Pointer(at)) for x, at in addresses.items()})  # type: ignore[arg-type]
    stages = {x: jax.ffi.pycapsule(_Pointer(library[x])) for x in ("instantiate", "execute")}
    jax.ffi.register_ffi_target(TARGET, stages, platform="cpu")
    Interrupts.from_address(library["interrupts"]).start()


def register_for_executables() -> None:
    """One that is deserialised looks for its kernels' target. This must neither start JAX's client nor fail it."""
    if jax.__version_info__ < _UNTRIED_JAX:
        with contextlib.suppress(Exception):  # The first solve tries again, and gives the cause.
            if host().vector_bytes:
                register()
