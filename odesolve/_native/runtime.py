"""The one FFI target through which XLA calls every kernel.

A kernel's text is an attribute of its call, so an executable that is loaded in a new process compiles it again. XLA
keeps an instance for each call, and releases it with the executable. `runtime.ll` has the part that runs in each call.
"""

import base64
import ctypes
import functools
import threading
import traceback
import uuid
import weakref
import zlib
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, NoReturn

import jax

from . import cuda
from .host import HostCall
from .objects import compiled, loaded, object_code
from .target import host

TARGET = "odesolve_kernel"
# Where `xla/ffi/api/c_api.h` puts the attributes in a call frame.
_ATTRIBUTES = 160
_CALLS_PYTHON = "A solve that calls Python cannot be serialised. Pass `throw=False`, and use no meter or callback."
_Pointer = ctypes.c_void_p


class _Instance(ctypes.Structure):
    _fields_ = (("kernel", _Pointer), ("context", _Pointer), ("workers", _Pointer), ("is_released", _Pointer))


class Calls:
    """The Python functions of one kernel. The executable keeps them, as it does the host callbacks of JAX."""

    def __init__(self, calls: Sequence[HostCall]) -> None:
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


def _on_cpu(text: str, workers: int, calls: Calls | None) -> tuple[_Instance, Any]:
    library = compiled(text, "cpu").result()
    return _Instance(library["kernel"], calls and id(calls), workers, 0), (library, calls)


def _on_gpu(on_stream: int, text: str, workers: int, _: None) -> tuple[_Instance, Any]:
    launch = cuda.launch_of(compiled(text, "cuda").result(), workers)
    return _Instance(on_stream, ctypes.addressof(launch), 1, 0), launch


def _load(instantiate: Callable[..., tuple[_Instance, Any]], frame: int, _: int, slot: int) -> None:
    """`instantiate` also gives what the instance points to."""
    span = _word(_word(frame, _ATTRIBUTES).value).value
    workers, key, packed = ctypes.string_at(_word(span).value, _word(span, 8).value).decode().split()
    if key != "-" and key not in _calls:
        raise RuntimeError(_CALLS_PYTHON)
    kept = instantiate(zlib.decompress(base64.b64decode(packed)).decode(), int(workers), _calls.get(key))
    with _lock:
        _instances[:] = [*(x for x in _instances if not x[0].is_released), kept]
    _word(slot).value = ctypes.addressof(kept[0])


def _register(handler: bytes, platform: str) -> None:
    """A GPU's plugin holds another XLA, which numbers its types anew. So each platform has its own copy."""
    hooks, stages = ("describe", "load", "refuse"), ("instantiate", "execute")
    library = loaded(handler, *hooks, *stages, "on_stream", "release", "type_id")
    instantiate = _on_cpu if platform == "cpu" else functools.partial(_on_gpu, library["on_stream"])
    functions = _describe, functools.partial(_load, instantiate), lambda _, status, __: cuda.refuse(status)
    for name, function in zip(hooks, functions, strict=True):
        _word(library[name]).value = id(function)
    type_info = (ctypes.c_size_t * 3)(24, 0, library["release"])
    addresses = {"type_id": library["type_id"], "type_info": ctypes.addressof(type_info)}
    jax.ffi.register_ffi_type(TARGET, {x: jax.ffi.pycapsule(_Pointer(at)) for x, at in addresses.items()}, platform)  # type: ignore[arg-type]
    jax.ffi.register_ffi_target(TARGET, {x: jax.ffi.pycapsule(_Pointer(library[x])) for x in stages}, platform)
    # XLA releases its executables after Python has freed its modules, so these must never be freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, functions, type_info, _instances)))


if host().vector_bytes:
    _handler = object_code(resources.files(__package__).joinpath("runtime.ll").read_text("utf-8"), host())
    _register(_handler, "cpu")
    _register(_handler, "CUDA")
