"""What to save."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._core.checks import optional_count, require_function, require_instance, show
from .._core.errors import InputError
from .._core.kinds import is_traced
from .._core.overrides import restore_fields
from .._core.time_checks import as_times
from .._core.types import PyTree, Scalar

SaveFn = Callable[[Scalar, PyTree, PyTree], PyTree]


def save_y(t: Scalar, y: PyTree, args: PyTree) -> PyTree:
    return y


def _flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    if is_traced(value) or np.ndim(value) != 0 or value not in (0, 1, None):
        cure = " To save at given times, use `ts=[...]`." if name in ("t0", "t1") else ""
        raise InputError(f"`{name}` must be True or False, but got {show(value)}.{cure}")
    return bool(value)


def _times(ts: Any) -> Any:
    return None if ts is None or len(ts := as_times("ts", ts)) == 0 else ts


class SubSaveAt(eqx.Module):
    """One set of times and what to save at them. Pass several as `SaveAt(subs=...)`; the arguments are `SaveAt`'s."""

    t0: bool
    t1: bool
    ts: Any
    steps: int
    fn: SaveFn

    def __init__(
        self, *, t0: bool = False, t1: bool = False, ts: Any = None, steps: bool | int = 0, fn: SaveFn = save_y
    ) -> None:
        self.t0, self.t1, self.ts = _flag("t0", t0), _flag("t1", t1), _times(ts)
        self.steps = int(steps) if isinstance(steps, bool | np.bool_) else optional_count("steps", steps, 0) or 0
        self.fn = fn
        require_function("fn", fn, "t", "y", "args")
        if not (self.t0 or self.t1 or self.steps) and self.ts is None:
            raise InputError("Nothing would be saved. Set `t0`, `t1` or `steps`, or give at least one time in `ts`.")


def is_sub(x: Any) -> bool:
    return SubSaveAt in type(x).__mro__


class SaveAt(eqx.Module):
    """What a solve returns. Rows are in the order of time, and those that were never reached hold infinity.

    Args:
        t0: Save the initial state.
        t1: Save the final state; after a failure, the last good one.
        ts: Save at these times, sorted from `t0` towards `t1`, by interpolation. No step is made to end at them.
        steps: Save after every accepted step, or after every n-th. Room is set aside for `max_steps` of them.
        fn: Save `fn(t, y, args)` in place of `y`.
        subs: A pytree of `SubSaveAt`, in place of the arguments above. `sol.ts` and `sol.ys` then mirror it.
        dense: Keep every step's interpolant, for `sol.evaluate` and `sol.derivative`.
        solver_state: Return the solver's final state, from which another solve can resume.
        controller_state: Likewise the controller's.
        made_jump: Likewise whether the solve ended at a jump.
        integrand: A function of `(t, y, args)` that gives a pytree. `sol.integrals` is its integral from `t0` to each
            saved time, to the solve's tolerances.

    Example:
        >>> from odesolve import ODETerm, SaveAt, Tsit5, diffeqsolve
        >>> term, saveat = ODETerm(lambda t, y, args: 1.0), SaveAt(ts=[1, 2], fn=lambda t, y, args: y**2)
        >>> print(diffeqsolve(term, Tsit5(), 0, 2, 0.75, 0.0, saveat=saveat).ys.round(3))
        [1. 4.]
    """

    subs: PyTree = None
    dense: bool = False
    solver_state: bool = False
    controller_state: bool = False
    made_jump: bool = False
    integrand: SaveFn | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore_fields(self, state)

    def __init__(
        self,
        *,
        t0: bool = False,
        t1: bool = False,
        ts: Any = None,
        steps: bool | int = False,
        fn: SaveFn = save_y,
        subs: PyTree = None,
        dense: bool = False,
        solver_state: bool = False,
        controller_state: bool = False,
        made_jump: bool = False,
        integrand: SaveFn | None = None,
    ) -> None:
        if _flag("t0", t0) or _flag("t1", t1) or ts is not None or np.ndim(steps) or steps:
            if subs is not None:
                raise InputError(
                    "`subs` replaces `t0`, `t1`, `ts` and `steps`. Put those in a `SubSaveAt` of their own."
                )
            subs = SubSaveAt(t0=t0, t1=t1, ts=ts, steps=steps, fn=fn)
        else:
            for sub in jax.tree.leaves(subs, is_leaf=is_sub):
                require_instance("subs", sub, SubSaveAt, "SubSaveAt(t1=True)")
        self.subs = subs
        self.dense = _flag("dense", dense)
        self.solver_state = _flag("solver_state", solver_state)
        self.controller_state = _flag("controller_state", controller_state)
        self.made_jump = _flag("made_jump", made_jump)
        self.integrand = integrand
        if integrand is not None:
            require_function("integrand", integrand, "t", "y", "args")
            if not jax.tree.leaves(subs, is_leaf=is_sub):
                raise InputError("An `integrand` needs times at which to save its integral. Add `t1=True` or `ts`.")


def interpolates(saveat: SaveAt) -> bool:
    """Whether anything is saved from between the ends of the steps."""
    subs = jax.tree.leaves(saveat.subs, is_leaf=is_sub)
    return saveat.dense or saveat.integrand is not None or any(sub.ts is not None for sub in subs)
