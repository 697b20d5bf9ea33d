"""The Fourier, cosine and sine transforms of `scipy.fft`, and the complex ones of `scipy.fftpack`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..operands import as_array
from ..values import Recording
from .arguments import doubles, option

# Up to this length a cosine or sine transform is a product with a matrix.
_LONGEST_BY_MATRIX = 64
# By type, `(a, b, c)` in y[k] = 2 Σ x[j] cos(π (k + a) (j + b) / (n + c)), or in the same with a sine.
# A term counts half if j + b is 0 or n + c. These are the definitions in the manual of `scipy.fft.dct` and `dst`.
_COSINES = {1: (0, 0, -1), 2: (0, 0.5, 0), 3: (0.5, 0, 0), 4: (0.5, 0.5, 0)}
_SINES = {1: (1, 1, 1), 2: (1, 0.5, 0), 3: (0.5, 1, 0), 4: (0.5, 0.5, 0)}
# By `norm`, the power of 2 (n + c) that divides the forward transform.
_POWERS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}


def _input(recording: Recording, x: Any, overwrite_x: Any, workers: Any) -> Any:
    if option(recording, "overwrite_x", overwrite_x):
        recording.refuse("lets a transform overwrite its input", "Leave out `overwrite_x`.")
    if option(recording, "workers", workers) == 0:
        raise ValueError("`workers` must not be zero.")
    return doubles(recording, "x", x, may_be_complex=True)


def _along_one(
    fn: Any, recording: Recording, x: Any, n: Any = None, axis: Any = -1, norm: Any = None, overwrite_x: Any = False,
    workers: Any = None,
) -> Any:  # fmt: skip
    return recording.function(fn, (_input(recording, x, overwrite_x, workers), n, axis, norm), {})


def _along_many(
    fn: Any, recording: Recording, x: Any, s: Any = None, axes: Any = None, norm: Any = None, overwrite_x: Any = False,
    workers: Any = None,
) -> Any:  # fmt: skip
    """Unlike NumPy, SciPy takes a number for a sequence of one, and refuses an axis that comes twice."""
    x, s, axes = _input(recording, x, overwrite_x, workers), option(recording, "s", s), option(recording, "axes", axes)
    s = None if s is None else np.atleast_1d(s).tolist()
    if axes is None:
        axes = range(-(x.ndim if s is None else len(s)), 0)
    axes = [range(x.ndim)[i] for i in np.atleast_1d(axes)]
    if not axes or len(set(axes)) < len(axes):
        recording.refuse("transforms along no axis, or twice along one")
    if s is not None:
        s = [x.shape[i] if size == -1 else size for i, size in zip(axes, s, strict=True)]
    return recording.function(fn, (x, s, axes, norm), {})


def _along_two(
    fn: Any, recording: Recording, x: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None,
    overwrite_x: Any = False, workers: Any = None,
) -> Any:  # fmt: skip
    return _along_many(fn, recording, x, s, axes, norm, overwrite_x, workers)


def _of_fftpack(fn: Any, recording: Recording, x: Any, n: Any = None, axis: Any = -1, overwrite_x: Any = False) -> Any:
    return _along_one(fn, recording, x, n, axis, None, overwrite_x)


def _shift(fn: Any, recording: Recording, x: Any, axes: Any = None) -> Any:
    return recording.function(fn, (as_array(recording, x), axes), {})


def _sums(x: Any, is_sine: bool, a: float, b: float, period: int) -> Any:
    """Σ x[j] cos(2π (k + a) (j + b) / period) along the last axis, or the same with a sine."""
    if x.dtype.kind == "c":
        return _sums(x.real, is_sine, a, b, period) + 1j * _sums(x.imag, is_sine, a, b, period)
    j, unit = np.arange(x.shape[-1]), 2 * np.pi / period
    if len(j) <= _LONGEST_BY_MATRIX:
        return x @ (np.sin if is_sine else np.cos)(unit * (np.outer(j + b, j + a) % period))
    # As (k + a) (j + b) = k j + a j + (k + a) b, it is a Fourier transform between two changes of phase.
    spectrum = np.fft.fft(x * np.exp(-1j * unit * a * j), period)[..., : len(j)]
    found = spectrum * np.exp(-1j * unit * b * (j + a))
    return -found.imag if is_sine else found.real


def _resized(x: Any, n: int | None) -> Any:
    if n is not None and n < 1:
        raise ValueError("A transform needs at least one point.")
    return x[..., :n] if n is None or n <= x.shape[-1] else np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, n - x.shape[-1])])


def _trigonometric(
    is_sine: bool, is_inverse: bool, recording: Recording, x: Any, type: Any = 2, n: Any = None, axis: Any = -1,
    norm: Any = None, overwrite_x: Any = False, workers: Any = None, orthogonalize: Any = None,
) -> Any:  # fmt: skip
    """The inverse is the transform with `a` and `b` exchanged, and the rest of the scaling."""
    x = _resized(np.moveaxis(_input(recording, x, overwrite_x, workers), axis, -1), option(recording, "n", n))
    (a, b, c), power = (_SINES if is_sine else _COSINES)[option(recording, "type", type)], _POWERS[norm]
    a, b, power = (b, a, 1 - power) if is_inverse else (a, b, power)
    j, half = np.arange(x.shape[-1]), x.shape[-1] + c
    if half < 1:
        raise ValueError("The transform has too few points.")
    # An orthogonal transform shares the halving between its inputs and its outputs.
    share = 0.5 if (norm == "ortho" if orthogonalize is None else orthogonalize) else 0
    inner = np.where((j + b) % half == 0, 0.5 ** (1 - share), 1)
    outer = np.where((j + a) % half == 0, 0.5**share, 1) * 2 / (2 * half) ** power
    return np.moveaxis(_sums(x * inner, is_sine, a, b, 2 * half) * outer, -1, axis)


def _models() -> dict[str, Callable[..., Any]]:
    models: dict[str, Callable[..., Any]] = {}
    for name in ("fft", "ifft", "irfft", "rfft"):
        models[f"scipy.fft.{name}"] = functools.partial(_along_one, getattr(np.fft, name))
        models[f"scipy.fft.{name}2"] = functools.partial(_along_two, getattr(np.fft, f"{name}n"))
        models[f"scipy.fft.{name}n"] = functools.partial(_along_many, getattr(np.fft, f"{name}n"))
    for name in ("fft", "ifft"):
        models[f"scipy.fftpack.{name}"] = functools.partial(_of_fftpack, getattr(np.fft, name))
        models[f"scipy.fft.{name}shift"] = functools.partial(_shift, getattr(np.fft, f"{name}shift"))
    for name in ("dct", "dst", "idct", "idst"):
        models[f"scipy.fft.{name}"] = functools.partial(_trigonometric, name.endswith("st"), name.startswith("i"))
    return models


FUNCTIONS = _models()
OBJECTS: dict[str, Callable[..., Any]] = {}
