"""A quick refusal of buffers that the device cannot hold."""

import functools
import math
import os
from pathlib import Path

import jax

from .errors import InputError

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ALWAYS_FITS = 2**28


def _host_memory() -> float:
    limits = [math.inf]
    if "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ()):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in map(Path, _CGROUP_LIMITS):
        if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


@functools.cache
def _device_memory() -> float:
    """Bytes on all devices together, since an array may be sharded over them."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit * jax.device_count() if limit else _host_memory() * jax.process_count()


def available_memory() -> float:
    """Where the CPU is chosen by name, no back end of JAX's is started."""
    return _host_memory() if jax.config.jax_default_device == "cpu" else _device_memory()  # type: ignore[attr-defined]


def require_memory(size: int, what: str, cure: str) -> None:
    if size > _ALWAYS_FITS and size > available_memory():
        raise InputError(
            f"{what} would take {size / 2**30:,.1f} GiB of memory, and the device has "
            f"{available_memory() / 2**30:,.1f} GiB. {cure}"
        )
