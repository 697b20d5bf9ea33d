"""Refusing to wait for XLA's threads in a forked process, which has none of them.

Once the parent has compiled anything with XLA, a child would hang or abort in compiling, or in running a loop that XLA
compiled. A native kernel runs on its caller's thread, and is compiled without XLA for `solve_ivp`.
"""

import os
from typing import Any

_MESSAGE = (
    "This solve needs XLA, which cannot work in a process that was forked after JAX had been used. Start the workers "
    'with `multiprocessing.get_context("spawn")`, or use `jax.vmap` in place of a pool.'
)


class _History:
    def __init__(self) -> None:
        self.has_compiled = self.is_cut_off = False
        self.loops = 0  # How many have been left to XLA.


history = _History()


def note_event(event: str, *_: Any, **__: Any) -> None:
    """A listener for `jax.monitoring`."""
    history.has_compiled |= event.endswith("/backend_compile_duration")


def require_xla() -> None:
    if history.is_cut_off:
        raise RuntimeError(_MESSAGE)


def _after_fork() -> None:
    history.is_cut_off = history.has_compiled


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
