"""`y_error`, outside any transform."""

import numpy as np

from .._api.global_error import MORE_STEPS, gain, halved, tighter_rtol
from .._terms.base import ODETerm
from .eager import Run, solve_eagerly
from .functions import Binder
from .result import OdeResult


def estimated(binder: Binder, first: OdeResult) -> np.ndarray:
    """As `diffeqsolve` estimates it. The `binder` is left with the second solve's arguments."""
    given, times = binder.given, gain(binder.given.solver, ODETerm(lambda t, y, args: y))
    binder.given = given._replace(
        t_eval=first.t,
        rtol=tighter_rtol(given.rtol, times, float(np.finfo(given.rtol.dtype).eps), np),
        atol=given.atol / times,
        max_steps=given.max_steps and MORE_STEPS * given.max_steps,
        progress=False,
        keeps_steps=False,
        **{name: halved(getattr(given, name)) for name in ("first_step", "max_step", "min_step")},
    )
    errors, factor = np.full_like(first.y, np.inf), 1 / (1 - 1 / times)
    if len(first.t):
        second, run = solve_eagerly(binder, False)
        errors[:, : len(second.t)] = factor * (first.y[:, : len(second.t)] - second.y)
        if given.t_eval is None and first.status == second.status == 1:
            errors[:, -1] = factor * (first.y[:, -1] - _final_state(run))
    return errors


def _final_state(run: Run) -> np.ndarray:
    return run.stretches[-1].y if run.events.last is None else run.events.last[1]
