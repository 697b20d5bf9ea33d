"""What JAX must be told as soon as anyone has imported it. Importing the package again does not repeat this."""

import importlib

from ._core.forking import note_event
from ._core.lazy import with_or_after
from ._scipy.result import OdeResult


def _register() -> None:
    """A result that is already there must be a pytree."""
    jax = importlib.import_module("jax")
    jax.tree_util.register_pytree_with_keys_class(OdeResult)
    jax.monitoring.register_event_duration_secs_listener(note_event)


def _expect_executables() -> None:
    importlib.import_module("odesolve._native.runtime").register_for_executables()


with_or_after("jax", _register)
with_or_after("jax.experimental.serialize_executable", _expect_executables)
