"""Calling a kernel from Python on NumPy's arrays, with neither JAX nor XLA."""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .objects import loaded
from .target import Target

Kind = tuple[tuple[int, ...], np.dtype]
Result = TypeVar("Result")

# Where `xla/ffi/api/c_api.h` puts the lists of arguments and results in a call frame, and the data in a buffer.
ARGUMENTS, RESULTS, DATA = 72, 112, 24
_FRAME_WORDS, _ALIGNMENT = RESULTS // 8 + 1, 64
_MOST_KEPT_BYTES = 2**23  # Larger buffers are freed after each call.
_ENTER = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object)

# XLA runs kernels with subnormal numbers flushed to zero: bits 6 and 15 of MXCSR, or bit 24 of FPCR.
_MODE_OF_X86 = """
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
define internal i64 @mode() {
  %slot = alloca i64
  store i64 0, ptr %slot
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %mode = load i64, ptr %slot
  ret i64 %mode }
define internal void @set_mode(i64 %mode) {
  %slot = alloca i64
  store i64 %mode, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret void }
define internal i64 @flushing(i64 %mode) {
  %new = or i64 %mode, 32832
  ret i64 %new }
"""
_MODE_OF_ARM = """
define internal i64 @mode() {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  ret i64 %mode }
define internal void @set_mode(i64 %mode) {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void }
define internal i64 @flushing(i64 %mode) {
  %new = or i64 %mode, 16777216
  ret i64 %new }
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
"""


def with_entry(text: str, target: Target) -> str:
    """A kernel's module, with the function that Python calls."""
    mode = _MODE_OF_X86 if target.triple.startswith("x86_64") else _MODE_OF_ARM
    return "\n".join([text, mode, resources.files(__package__).joinpath("direct.ll").read_text("utf-8")])


class Image(NamedTuple):
    """A compiled kernel. It can be pickled unless it calls Python."""

    code: bytes
    operands: Sequence[Kind]
    constants: Sequence[np.ndarray]
    taken: Sequence[int]  # Its arguments, among the operands and then the constants.
    results: Sequence[Kind]
    scratch: int  # In bytes.
    calls: Sequence[Callable[[int], None]]


def _allocated(kinds: Sequence[Kind]) -> list[np.ndarray]:
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in kinds]
    *starts, total = itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    memory = np.empty(total + _ALIGNMENT, np.uint8)
    first = -memory.ctypes.data % _ALIGNMENT
    return [np.ndarray(*kind, memory, first + start) for kind, start in zip(kinds, starts, strict=True)]


def _filled(values: Sequence[np.ndarray]) -> list[np.ndarray]:
    copies = _allocated([(x.shape, x.dtype) for x in values])
    for copy, value in zip(copies, values, strict=True):
        copy[...] = value
    return copies


class _Frame:
    """The buffers of one call, and as much of XLA's call frame as a kernel reads."""

    def __init__(self, image: Image, constants: list[np.ndarray]) -> None:
        self.operands = _filled([np.zeros(*kind) for kind in image.operands])
        *self.results, scratch = outputs = _allocated([*image.results, ((image.scratch,), np.dtype(np.uint8))])
        inputs = [*self.operands, *constants]
        self._buffers = [*(inputs[i] for i in image.taken), *outputs]
        self.is_small = sum(x.nbytes for x in (*self.operands, *self.results, scratch)) <= _MOST_KEPT_BYTES
        count = len(self._buffers)
        self._words = words = np.zeros(_FRAME_WORDS + 2 * count, np.uintp)
        self.address = words.ctypes.data
        entries = self.address + 8 * _FRAME_WORDS
        words[ARGUMENTS // 8], words[RESULTS // 8] = entries, entries + 8 * len(image.taken)
        words[_FRAME_WORDS:-count] = [entries + 8 * (count + i) - DATA for i in range(count)]
        words[-count:] = [x.ctypes.data for x in self._buffers]


def _call_python(calls: Sequence[Callable[[int], None]], frame: int, number: int, pointers: int) -> None:
    calls[number](pointers)


class Procedure:
    """A loaded `Image`. Threads may call it together, and so may a function that it calls."""

    def __init__(self, image: Image) -> None:
        self._library, self._constants = loaded(image.code, "enter"), _filled(image.constants)
        self._enter, self._calls = _ENTER(self._library["enter"]), functools.partial(_call_python, image.calls)
        self._image, self._idle = image._replace(code=b"", constants=()), list[_Frame]()

    def __call__(self, operands: Sequence[Any], read: Callable[[list[np.ndarray]], Result]) -> Result:
        """Operands that are left off the end hold anything. The results last only while they are `read`."""
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = _Frame(self._image, self._constants)
        for buffer, value in zip(frame.operands, operands, strict=False):
            buffer[...] = value
        self._enter(frame.address, self._calls)
        found = read(frame.results)
        if frame.is_small:
            self._idle.append(frame)
        return found
