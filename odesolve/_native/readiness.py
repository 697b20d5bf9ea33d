"""Whether kernels can run in this process. That is found out at their first use, and XLA takes over if they cannot."""

import importlib
import inspect
import operator
import threading
from collections.abc import Callable

import jax

from .._core.errors import warn
from .._core.platform import default_platform
from .choice import chosen_backend
from .runtime import linked_runtime, register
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
_obstacles: list[str] = []
_tried: set[Callable[[], None]] = set()
_lock = threading.Lock()


def _require_hooks() -> None:
    for name, arguments in _HOOKS.items():
        module, path = name.split(":")
        hook = operator.attrgetter(path)(importlib.import_module(module))
        if arguments is not None:
            inspect.signature(hook).bind(*range(arguments[0]), **dict.fromkeys(arguments[1]))


def _start() -> None:
    if host().vector_bytes:
        _require_hooks()
        linked_runtime()
    else:
        _obstacles.append("it needs Linux or macOS, on ARM64 or on x86-64 with AVX2")


def _connect() -> None:
    """Once the CPU's client runs, XLA refuses a handler at once. Before that, the client would fail to start."""
    jax.local_devices(backend="cpu")
    register()


def _try_once(step: Callable[[], None]) -> None:
    with _lock:
        if _obstacles or step in _tried:
            return
        try:
            step()
        except Exception as error:  # LLVM, the system and JAX each have their own kinds.
            cause = f"`{type(error).__name__}: {next(iter(str(error).splitlines()), '')}`"
            _obstacles.append(f"it could not start, with {cause}")
            if chosen_backend() == "auto":
                warn(f"odesolve uses XLA, which is slower, as its native back end could not start: {cause}.")
        _tried.add(step)


def obstacle(is_for_xla: bool = False) -> str | None:
    """Why no kernel can run, as the end of a sentence. Only one that `is_for_xla` starts JAX's client."""
    _try_once(_start)
    if is_for_xla:
        _try_once(_connect)
    return next(iter(_obstacles), None)


def may_be_native() -> bool:
    return chosen_backend() != "xla" and default_platform() == "cpu" and obstacle() is None
