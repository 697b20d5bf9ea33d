"""XLA's compiler for an H100, with no GPU at hand. It needs JAX's CUDA plugin and `ptxas`: see the Makefile."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

_DEVICE = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048 core_count: 132 fpus_per_core: 128
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98 device_memory_size: 84978434048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536 cuda_compute_capability { major: 9 }
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } device_description_str: "NVIDIA H100 80GB HBM3"
"""


@contextlib.contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """odesolve makes some choices while it traces, by the default platform."""
    jax.clear_caches()
    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
        yield
    jax.clear_caches()


def compiled_text(fn: Callable[..., Any], *operands: Any) -> str:
    """The optimised program, in which each fusion is a kernel."""
    (device,) = topologies.get_topology_desc("h100", "cuda", target_config=_DEVICE, topology="1x1x1").devices
    sharding = jax.sharding.SingleDeviceSharding(device)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), operands)
    return jax.jit(fn).lower(*shapes).compile().as_text()
