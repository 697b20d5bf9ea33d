"""Calling a jaxpr as one kernel, from a program that is being lowered."""

import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from .._core.trees import nbytes
from .._core.types import Leaves
from .cuda import WARP
from .graph import Unsupported
from .kernel import Kernel, build, out_avals
from .objects import compiled
from .ptx import libdevice
from .runtime import TARGET, Calls, attribute
from .target import CUDA, Target, host

# For all threads together. Where each needs much, fewer of them take the members in turn.
GPU_SCRATCH_BYTES = 96 * 2**20


def native_target(platform: str = "cpu") -> Target:
    if not host().vector_bytes:
        raise Unsupported("it needs Linux or macOS, on ARM64 or on x86-64 with AVX2")
    if platform == "cuda" and libdevice() is None:
        raise Unsupported("it cannot find CUDA's `nvvm/libdevice`, whose parent folder `CUDA_ROOT` may name")
    return CUDA if platform == "cuda" else host()


def is_exported(context: Any) -> bool:
    """`jax.export` refuses a target that is not JAX's own."""
    return context.module_context.lowering_parameters.for_export


def is_local(context: Any) -> bool:
    """Whether the program that is being lowered will run in this process, on one device."""
    return not is_exported(context) and getattr(context.module_context.axis_context, "num_devices", None) == 1


def call(closed: Any, operands: Leaves, platform: str = "cpu") -> Leaves:
    kernel = build(closed, native_target(platform))
    if kernel.calls and platform != "cpu":
        raise Unsupported("on a GPU it cannot call Python")
    return _launch(kernel, operands, out_avals(closed), 1, platform)


def call_workers(closed: Any, operands: Leaves, rows: Sequence[Any], lanes: int, most: int, platform: str) -> Leaves:
    """Run a worker on at `most` so many threads. It fills the outputs, whose types are `rows`."""
    kernel = build(closed, native_target(platform), lanes, rows)
    if kernel.calls:
        raise Unsupported("a batch on several threads cannot call Python")
    if platform == "cpu":
        return _launch(kernel, operands, rows, min(most, os.cpu_count() or 1), platform)
    # A member's rows are built in scratch, which may therefore be as large as they are.
    fitting = max(GPU_SCRATCH_BYTES, nbytes(list(rows))) // max(WARP * kernel.scratch, 1)
    return _launch(kernel, operands, rows, WARP * min(math.ceil(most / WARP), max(fitting, 1)), platform)


def _launch(kernel: Kernel, operands: Leaves, avals: Sequence[Any], workers: int, platform: str) -> Leaves:
    compiled(kernel.text, platform)
    scratch = jax.core.ShapedArray((workers, kernel.scratch), np.uint8)
    values = [*operands, *kernel.constants]
    return _kernel_p.bind(*(values[i] for i in kernel.taken), kernel=kernel, avals=(*avals, scratch), workers=workers)[
        :-1
    ]


def _lower(context: Any, *operands: Any, kernel: Kernel, avals: Any, workers: int) -> Any:
    if calls := Calls(kernel.calls) if kernel.calls else None:
        # A program with a host callback runs, and so raises, before its call returns.
        context.module_context.add_host_callback(calls)
    return jax.ffi.ffi_lowering(TARGET)(context, *operands, code=attribute(kernel.text, workers, calls))


_kernel_p = Primitive(TARGET)
_kernel_p.multiple_results = True
_kernel_p.def_abstract_eval(lambda *_, avals, **__: avals)
mlir.register_lowering(_kernel_p, _lower, cacheable=False)
