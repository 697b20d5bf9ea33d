"""The experimental JAX interfaces that we use, each with a fallback."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

from jax.interpreters import mlir


def _find_metadata_call() -> Callable[..., Any] | None:
    for name in ("xla_metadata", "scheduling_groups"):  # The second is its home in JAX 0.10.
        try:
            return importlib.import_module(f"jax.experimental.{name}").xla_metadata_call
        except (ImportError, AttributeError):
            continue
    return None


_metadata_call = _find_metadata_call()


def as_one_kernel(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Ask XLA:CPU to compile `fn`, loops included, as one native function."""
    if _metadata_call is None:
        return fn
    return _metadata_call(fn, xla_cpu_small_call="true", inlineable="false")


def never_inlined(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Ask XLA to keep `fn` as a call."""
    return fn if _metadata_call is None else _metadata_call(fn, inlineable="false")


def direct_callback(context: Any, fn: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Lower a call of `fn` on NumPy arrays. It gives `None` if JAX has dropped this function, or changed it."""
    try:
        return mlir.emit_python_callback(
            context, lambda *x: (fn(*x),), None, list(operands), context.avals_in, context.avals_out,
            has_side_effect=False, returns_token=False,
        )[0]  # fmt: skip
    except (AttributeError, TypeError):
        return None


def origin_of(x: Any) -> tuple[Any, list[Any], int | None]:
    """The equation that makes a traced array, its operands, and the array's place among its results.

    A constant has no equation, and its value for an operand. A member of a batch has the whole batch, and the axis of
    that. There are no operands if the array is not traced, or is an argument, or if JAX no longer tells.
    """
    try:
        if hasattr(x, "batch_dim"):
            return None, [x.val], x.batch_dim
        if x.parent is None:
            return None, [] if (value := x.get_const()) is x else [value], None
        return x.parent, list(x.parent.in_tracers), [y is x.val for y in x.parent.outvars].index(True)
    except (AttributeError, ValueError):
        return None, [], None
