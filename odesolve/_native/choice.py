"""Which back end compiles a solve on CPU."""

import contextlib

import jax

from .default import Backend, checked_backend, default_backend

# It is part of the key of every cache of `jax.jit`.
_chosen = jax.make_user_context(None)


def backend(name: Backend) -> contextlib.AbstractContextManager[None]:
    """Choose what compiles the solves that are called within a `with` block, in this thread.

    `"auto"` takes odesolve's own compiler on CPU unless arrays are large, and XLA elsewhere. `"xla"` always takes XLA.
    `"native"` raises where the own compiler cannot be used, with the reason. The environment variable
    `ODESOLVE_BACKEND` sets the default.

    Example:
        >>> import odesolve
        >>> with odesolve.backend("xla"):
        ...     result = odesolve.solve_ivp(lambda t, y: -y, (0, 1), [1.0])
        >>> print(result.y[0, -1].round(3))
        0.368
    """
    return _chosen(checked_backend(name, "The name of a back end"))


def chosen_backend() -> Backend:
    return _chosen.value or default_backend()
