"""The few calls of NVIDIA's driver that load a kernel. `runtime.ll` launches it."""

import ctypes
import functools
from typing import NoReturn

WARP = 32
_Pointer = ctypes.c_void_p


class Launch(ctypes.Structure):
    """A kernel, in so many blocks of so many threads."""

    _fields_ = (("launch", _Pointer), ("kernel", _Pointer), ("blocks", _Pointer), ("threads", _Pointer))


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def refuse(status: int) -> NoReturn:
    name = ctypes.c_char_p()
    _driver().cuGetErrorName(status, ctypes.byref(name))
    raise RuntimeError(
        f"The GPU could not run odesolve's own kernel: {(name.value or b'').decode()} ({status}). "
        'Under `odesolve.backend("xla")`, a solve needs none.'
    )


@functools.cache
def _kernel(ptx: bytes) -> _Pointer:
    """It belongs to no device. Nor is it ever unloaded, as a stream may still hold it once XLA has let it go."""
    driver, library, kernel = _driver(), _Pointer(), _Pointer()
    status = (
        driver.cuInit(0)
        or driver.cuLibraryLoadData(ctypes.byref(library), ptx, None, None, 0, None, None, 0)
        or driver.cuLibraryGetKernel(ctypes.byref(kernel), library, b"kernel")
    )
    return refuse(status) if status else kernel


def launch_of(ptx: bytes, threads: int) -> Launch:
    """A block is one warp, which spreads a small batch over all multiprocessors. So `threads` is 1, or whole warps."""
    return Launch(
        ctypes.cast(_driver().cuLaunchKernel, _Pointer), _kernel(ptx), -(-threads // WARP), min(threads, WARP)
    )
