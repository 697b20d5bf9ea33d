"""`with_jax/`, which is imported when it is first used. The files beside this one need only NumPy until then."""

from typing import TYPE_CHECKING

from .._core.lazy import Lazy, has_jax

if TYPE_CHECKING:
    from . import with_jax
else:
    with_jax = Lazy("odesolve._scipy.with_jax")


def is_eager() -> bool:
    """Whether the caller is under no transform at all."""
    return not has_jax() or with_jax.is_eager()
