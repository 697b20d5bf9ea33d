"""A GPU's two lowerings on a machine that has none.

Its kernels become PTX, which only has to compile. The CPU then runs the same LLVM text, one thread after another.
"""

import contextlib
import dataclasses
import functools
import re
from unittest import mock

import jax
import pytest

from odesolve._loop import lowering
from odesolve._native import call, choice, entry, ptx, target

HAS_CUDA = jax.default_backend() == "gpu" and "cuda" in jax.devices()[0].client.platform_version.lower()
needs_threads = pytest.mark.skipif(
    not (HAS_CUDA or jax.default_backend() == "cpu") or not (target.host().vector_bytes and ptx.libdevice()),
    reason="It needs CUDA's libdevice, and a CPU or NVIDIA's GPU.",
)


def _in_turn(kernel, results, threads):
    """A kernel for the CPU that calls a GPU's once for each block of one thread."""
    text = kernel.text.replace("ptx_kernel void @kernel(", "internal void @thread(i32 %block, ")
    for name, value in {"tid": 0, "ntid": 1, "ctaid": "%block", "nctaid": threads}.items():
        text = text.replace(f"call i32 @llvm.nvvm.read.ptx.sreg.{name}.x()", f"add i32 0, {value}")
    buffers = ", ".join(re.findall(r"ptr noalias %(?:arguments|results)\.\d+", text)).replace(" noalias", "")
    frame = "\n".join(entry._from_frame({"arguments": len(kernel.taken), "results": results}))
    text += f"""\n{frame}
        br label %turn
    turn:
        %block = phi i32 [0, %start], [%next, %turn]
        call void @thread(i32 %block, {buffers})
        %next = add i32 %block, 1
        %more = icmp slt i32 %next, {threads}
        br i1 %more, label %turn, label %done
    done:
        ret ptr null
    }}"""
    return dataclasses.replace(kernel, text=text, scratch=threads * kernel.scratch)


def _launch(launch, inspect, kernel, operands, avals, workers, platform):
    if platform == "cuda":
        inspect(kernel.text)
        kernel, workers = _in_turn(kernel, len(avals) + 1, workers), 1
    return launch(kernel, operands, avals, workers, "cpu")


@contextlib.contextmanager
def _lowered_by(rule):
    """While it is traced, too, the program must not count on the CPU's kernels."""
    jax.clear_caches()
    with mock.patch.object(lowering, "_natively", rule), mock.patch.object(choice, "host", lambda: target.CUDA):
        yield
    jax.clear_caches()


@contextlib.contextmanager
def threads(inspect=ptx.ptx):
    """A solve in each thread. On a real GPU it changes nothing."""
    if HAS_CUDA:
        yield
        return
    natively, launch = lowering._natively, functools.partial(_launch, call._launch, inspect)
    with (
        _lowered_by(lambda _, *x, **params: natively("cuda", *x, **params)),
        mock.patch.object(call, "_launch", launch),
    ):
        yield


def lockstep():
    """What a TPU runs, and a GPU for larger systems."""
    return _lowered_by(lambda _, *x, **params: lowering.in_lockstep(*x, **params))
