"""Where a computation will run, as far as can be told while it is traced or lowered."""

from typing import Any

import jax


def default_platform() -> str:
    """That of `jax.default_device`, if one is set."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def is_exported(context: Any, if_unknown: bool) -> bool:
    """Whether the program that is being lowered is for `jax.export`. JAX does not promise to tell."""
    return getattr(getattr(context.module_context, "lowering_parameters", None), "for_export", if_unknown)


def host_device() -> Any:
    """The CPU, or `None` if `JAX_PLATFORMS` leaves it out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def has_cpu() -> bool:
    """This starts no back end of JAX's, which would claim a GPU's memory and make it unsafe to fork."""
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    return not platforms or "cpu" in platforms.split(",")


def has_doubles() -> bool:
    """Whether anything can run in float64. A TPU has none, so it leaves that to the CPU if JAX has one."""
    return has_cpu() or default_platform() != "tpu"
