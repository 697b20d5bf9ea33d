"""The lowering that a GPU or a TPU gets, on any device."""

import contextlib
from unittest import mock

import jax

from odesolve._loop import lowering, tape
from odesolve._native import readiness


@contextlib.contextmanager
def as_on_an_accelerator():
    """While it is traced, too, the program must not count on the CPU's kernels."""
    jax.clear_caches()
    with (
        mock.patch.object(lowering, "_on_cpu", lowering.on_accelerator),
        mock.patch.object(readiness, "default_platform", lambda: "gpu"),
        mock.patch.object(tape, "default_platform", lambda: "gpu"),
    ):
        yield
    jax.clear_caches()
