"""`y_error`, from a second solve with steps of about half the length, as in `diffeqsolve`."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._api.global_error import MORE_STEPS, gain, halved, midpoints, tighter_rtol
from ..._core.kinds import is_traced
from ..._core.results import RESULTS, code_of
from ..._terms.base import ODETerm
from ..arguments import Arguments
from ..result import Outcome
from .methods import solver_of


def _gain(given: Arguments) -> float:
    return gain(solver_of(given.solver), ODETerm(lambda t, y, args: y))


def finer(given: Arguments, first: Outcome) -> Arguments:
    """Those of the second solve."""
    xp: Any = jnp if is_traced(given.t0, given.t1, given.rtol, given.jump_ts) else np
    times, jump_ts = _gain(given), given.jump_ts
    if jump_ts is not None:  # Steps that run from one to the next would stay as they are, whatever the tolerance.
        jump_ts = xp.append(jump_ts, midpoints(xp.sort(xp.append(jump_ts, xp.stack([given.t0, given.t1])))))
    return given._replace(
        t_eval=first.t if given.t_eval is None else given.t_eval,
        rtol=tighter_rtol(given.rtol, times, float(np.finfo(given.rtol.dtype).eps), xp),
        atol=given.atol / times,
        max_steps=given.max_steps and MORE_STEPS * given.max_steps,
        jump_ts=jump_ts,
        progress=False,
        keeps_steps=False,
        **{name: halved(getattr(given, name)) for name in ("first_step", "max_step", "min_step")},
    )


def estimated(given: Arguments, first: Outcome, second: Outcome) -> Any:
    """A row that either solve lacks has infinity. The states at which an event stops each are compared."""
    xp: Any = np if type(first.y) is np.ndarray else jnp
    missing = [(0, 0), (0, max(len(first.t) - len(second.t), 0))]
    ys = xp.pad(second.y[:, : len(first.t)], missing, constant_values=np.inf)
    if given.t_eval is None and first.code == second.code == code_of(RESULTS.event_occurred):
        ys[:, -1] = second.y_reached
    is_known = xp.isfinite(first.y) & xp.isfinite(ys)
    difference = xp.where(is_known, first.y, 0) - xp.where(is_known, ys, 0)
    return xp.where(is_known, difference / (1 - 1 / _gain(given)), np.inf)
