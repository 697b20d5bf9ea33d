"""The one FFI target through which XLA calls every kernel.

A kernel's text is an attribute of its call, so an executable that is loaded in a new process compiles it again. XLA
keeps an instance for each call, and releases it with the executable. `runtime.ll` has the part that runs in each call.
"""

import base64
import ctypes
import threading
import traceback
import uuid
import weakref
import zlib
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import jax

from .host import HostCall
from .objects import compiled, loaded, object_code
from .target import host

TARGET = "odesolve_kernel"
# Where `xla/ffi/api/c_api.h` puts the API and the attributes in a call frame, and the function that makes an error.
_API, _ATTRIBUTES, _CREATE_ERROR, _INTERNAL_ERROR = 16, 160, 48, 13
_Pointer = ctypes.c_void_p
_Host = ctypes.CFUNCTYPE(_Pointer, _Pointer, ctypes.c_int64, ctypes.POINTER(_Pointer))
_Load = ctypes.CFUNCTYPE(_Pointer, _Pointer, ctypes.POINTER(_Pointer))


class _Instance(ctypes.Structure):
    _fields_ = (("kernel", _Pointer), ("host", _Host), ("workers", ctypes.c_int64), ("is_released", ctypes.c_int64))


class _Error(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("next", _Pointer), ("message", ctypes.c_char_p), ("code", ctypes.c_int))


class Calls:
    """The Python functions of one kernel. The executable keeps them, as it does the host callbacks of JAX."""

    def __init__(self, calls: Sequence[HostCall]) -> None:
        self.key, self._calls = uuid.uuid4().hex, calls
        self.entry = _Host(lambda frame, number, pointers: _guarded(frame, calls[number], pointers))
        _calls[self.key] = self

    def __call__(self) -> None:
        """JAX wants a callable. Only its presence counts: the program then runs, and raises, before its call returns."""


_calls: weakref.WeakValueDictionary[str, Calls] = weakref.WeakValueDictionary()
_instances: list[tuple[_Instance, Any]] = []
_lock = threading.Lock()


def _field(address: int, offset: int) -> int:
    return ctypes.c_size_t.from_address(address + offset).value


def _guarded(frame: int, fn: Callable[..., None], *arguments: Any) -> int | None:
    """Call `fn`, and give XLA any exception as its error."""
    try:
        return fn(*arguments)
    except BaseException as exception:
        message = "".join(traceback.format_exception(exception)).encode(errors="replace")
        create = ctypes.CFUNCTYPE(_Pointer, _Pointer)(_field(_field(frame, _API), _CREATE_ERROR))
        error = _Error(ctypes.sizeof(_Error), None, message, _INTERNAL_ERROR)
        return create(ctypes.addressof(error))


def attribute(text: str, workers: int, calls: Calls | None) -> str:
    return f"{workers} {calls.key if calls else '-'} {base64.b64encode(zlib.compress(text.encode(), 1)).decode()}"


def _load(frame: int, slot: Any) -> None:
    span = _field(_field(frame, _ATTRIBUTES), 0)
    workers, key, packed = ctypes.string_at(_field(span, 0), _field(span, 8)).decode().split()
    if key != "-" and key not in _calls:
        raise RuntimeError("This executable calls Python functions of another process. Compile it with `throw=False`.")
    library, calls = compiled(zlib.decompress(base64.b64decode(packed)).decode()).result(), _calls.get(key)
    instance = _Instance(library["kernel"], calls.entry if calls else _Host(), int(workers), 0)
    with _lock:
        _instances[:] = [*(x for x in _instances if not x[0].is_released), (instance, library)]
    slot[0] = ctypes.addressof(instance)


def _register() -> None:
    text = resources.files(__package__).joinpath("runtime.ll").read_text("utf-8")
    library = loaded(object_code(text, host()), "execute", "instantiate", "load", "release", "type_id")
    load = _Load(lambda frame, slot: _guarded(frame, _load, frame, slot))
    ctypes.c_size_t.from_address(library["load"]).value = ctypes.cast(load, _Pointer).value or 0
    type_info = (ctypes.c_size_t * 3)(24, 0, library["release"])
    addresses = {"type_id": library["type_id"], "type_info": ctypes.addressof(type_info)}
    jax.ffi.register_ffi_type(TARGET, {x: jax.ffi.pycapsule(_Pointer(at)) for x, at in addresses.items()})  # type: ignore[arg-type]
    stages = {x: jax.ffi.pycapsule(_Pointer(library[x])) for x in ("instantiate", "execute")}
    jax.ffi.register_ffi_target(TARGET, stages, platform="cpu")
    # XLA releases its executables after Python has freed its modules, so these must never be freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, load, type_info, _instances)))


if host().vector_bytes:
    _register()
