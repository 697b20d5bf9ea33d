"""Showing a compiled loop's progress on the host, in calls that are few enough to cost nothing."""

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from .callback import callback
from .screens import Screen

_SECONDS_BETWEEN_CALLS = 0.1


@dataclass(frozen=True)
class Display:
    """How a loop reports.

    Attributes:
        open: Makes the screen for a run.
        increase: Each rise of the progress by more than this is shown, even if it is not the latest.
        steps: The latest progress is shown at most once in so many steps. `None` to show only the rises.
    """

    open: Callable[[], Screen]
    increase: float = np.inf
    steps: int | None = None


@dataclass
class _Run:
    screen: Screen
    called: float = field(default_factory=time.perf_counter)


_runs: dict[int, _Run] = {}
_tickets = itertools.count(1)


def open_screen(display: Display) -> np.int32:
    """The ticket by which a compiled program names a new screen."""
    _runs[ticket := next(_tickets)] = _Run(display.open())
    return np.int32(ticket)


def screen_of(ticket: Any) -> Screen | None:
    run = _runs.get(int(np.max(ticket)))
    return None if run is None else run.screen


def close_screen(ticket: Any) -> None:
    if run := _runs.pop(int(np.max(ticket)), None):
        run.screen.close()


def show_progress(display: Display, packed: Any) -> np.ndarray:
    ticket, steps, is_last, count, latest, *notes = np.asarray(packed).tolist()
    ticket = int(ticket or open_screen(display))
    run = _runs[ticket]
    for fraction in notes[: int(count)] if display.steps is None else [latest]:
        run.screen.show(fraction)
    if is_last:
        close_screen(ticket)
    # The time includes this call's own, so the estimate of the steps that fit errs on the low side.
    elapsed, run.called = time.perf_counter() - run.called, time.perf_counter()
    fitting = min(steps * _SECONDS_BETWEEN_CALLS / max(elapsed, 1e-4), 2**24)
    return np.array([ticket, max(fitting, 1, (display.steps or 1) * (steps > 0))], np.uint32)


def report(display: Display, packed: Array) -> Array:
    """Show progress, and get the ticket and the number of steps after which to report again.

    `packed` holds the ticket or 0, the steps since the last report, whether this is the last, the number of notes, the
    latest progress, and the notes.
    """
    return report_p.bind(packed, display=display)


def _call_host(packed: Array, *, display: Display) -> Array:
    return callback(functools.partial(show_progress, display), 2, packed).astype(np.int32)


# It is bound only while a loop is lowered, on values that the members of a batch share.
report_p = Primitive("odesolve_report")
report_p.def_abstract_eval(lambda aval, **_: aval.update(shape=(2,), dtype=np.dtype(np.int32)))
report_p.def_impl(_call_host)
mlir.register_lowering(report_p, mlir.lower_fun(_call_host, multiple_results=False), cacheable=False)
