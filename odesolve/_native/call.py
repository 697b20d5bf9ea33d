"""Calling a jaxpr as one kernel, from a program that is being lowered."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from .._core.platform import is_exported
from .._core.types import Leaves
from .direct import Image, Kind, with_entry
from .graph import Unsupported
from .kernel import Kernel, build, out_avals
from .objects import compiled, host_code
from .readiness import obstacle
from .runtime import TARGET, Calls, attribute
from .target import Target, host


def native_target(is_for_xla: bool = False) -> Target:
    if (reason := obstacle(is_for_xla)) is not None:
        raise Unsupported(reason)
    return host()


def is_local(context: Any) -> bool:
    """Whether the program that is being lowered will run in this process, on one device."""
    devices = getattr(context.module_context.axis_context, "num_devices", None)
    return devices == 1 and not is_exported(context, if_unknown=True)


def call(closed: Any, operands: Leaves) -> Leaves:
    return _launch(build(closed, native_target(True)), operands, out_avals(closed), 1)


def _kinds(variables: Sequence[Any]) -> list[Kind]:
    if any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) for x in variables):
        raise Unsupported("NumPy has no random keys")
    return [(x.shape, np.dtype(x.dtype)) for x in variables]


def image_of(closed: Any) -> Image:
    """For a call from Python."""
    operands, results = _kinds([x.aval for x in closed.invars]), _kinds(out_avals(closed))
    kernel = build(closed, target := native_target())
    if "call void %divide" in kernel.text:
        raise Unsupported("it divides a product among XLA's threads")
    constants = [np.asarray(x, dtype) for x, (_, dtype) in zip(kernel.constants, _kinds(kernel.constants), strict=True)]
    code = host_code(with_entry(kernel.text, target))
    return Image(code, operands, constants, kernel.taken, results, kernel.scratch, kernel.calls)


def call_workers(closed: Any, operands: Leaves, rows: Sequence[Any], lanes: int, most: int) -> Leaves:
    """Run a worker on at `most` so many threads. It fills the outputs, whose types are `rows`."""
    kernel = build(closed, native_target(True), lanes, rows)
    if kernel.calls:
        raise Unsupported("a batch on several threads cannot call Python")
    return _launch(kernel, operands, rows, min(most, os.cpu_count() or 1))


def _launch(kernel: Kernel, operands: Leaves, avals: Sequence[Any], workers: int) -> Leaves:
    compiled(kernel.text)
    scratch = jax.core.ShapedArray((workers * kernel.scratch,), np.uint8)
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
