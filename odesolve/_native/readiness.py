"""Whether kernels can run in this process. That is found out at their first use, and XLA takes over if they cannot."""

import importlib
import inspect
import operator
import threading

from .._core.errors import warn
from .._core.platform import default_platform, host_device
from .choice import chosen_backend
from .runtime import register
from .target import host

# What only this back end needs of JAX, which does not promise to keep it. A function comes with the arguments it gets.
_HOOKS: dict[str, tuple[int, tuple[str, ...]] | None] = {
    "jax.extend.linear_util:wrap_init": (1, ("debug_info",)),
    "jax.ffi:ffi_lowering": (1, ()),
    "jax.interpreters.mlir:LoweringParameters.for_export": None,
    "jax.interpreters.mlir:ModuleContext.add_host_callback": (2, ()),
    "jax.interpreters.partial_eval:PartialVal.known": (1, ()),
    "jax.interpreters.partial_eval:PartialVal.unknown": (1, ()),
    "jax.interpreters.partial_eval:trace_to_jaxpr_nounits": (2, ()),
}
_obstacle: list[str | None] = []  # Once it is known.
_lock = threading.Lock()


def _require_hooks() -> None:
    for name, arguments in _HOOKS.items():
        module, path = name.split(":")
        hook = operator.attrgetter(path)(importlib.import_module(module))
        if arguments is not None:
            inspect.signature(hook).bind(*range(arguments[0]), **dict.fromkeys(arguments[1]))


def _started() -> str | None:
    """It gives the obstacle on a system that is not supported, and raises on one that should be.

    Once the CPU's client runs, XLA refuses a handler at once. Before that, it would keep the client from starting.
    """
    if not host().vector_bytes:
        return "it needs Linux or macOS, on ARM64 or on x86-64 with AVX2"
    if host_device() is None:
        return "JAX has no CPU device"
    _require_hooks()
    register()
    return None


def _find_obstacle() -> None:
    try:
        _obstacle.append(_started())
    except Exception as error:  # LLVM, the system and JAX each have their own kinds.
        cause = f"`{type(error).__name__}: {next(iter(str(error).splitlines()), '')}`"
        _obstacle.append(f"it could not start, with {cause}")
        if chosen_backend() == "auto":
            warn(f"odesolve uses XLA, which is slower, as its native back end could not start. The cause is {cause}.")


def obstacle() -> str | None:
    """Why no kernel can run, as the end of a sentence."""
    with _lock:
        if not _obstacle:
            _find_obstacle()
    return _obstacle[0]


def may_be_native() -> bool:
    return chosen_backend() != "xla" and default_platform() == "cpu" and obstacle() is None
