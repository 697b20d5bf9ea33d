"""The result of a solve."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from .._core.checks import flagged, listed
from .._core.errors import InputError
from .._core.kinds import is_array, is_traced
from .._core.overrides import replace_fields, restore_fields
from .._core.results import SUCCESS, code_of, is_okay, result_of, text_of
from .._core.types import PyTree, Scalar
from .._driver.positivity import NEGATIVE
from .._paths.dense import DenseInterpolation
from .._paths.path import AbstractPath
from .plot import plot

_STIFF = (
    "The maximum number of solver steps was reached, and the problem looks stiff: stability, not accuracy, holds "
    "the steps down. Use a stiff solver such as `Rodas5P`, `BDF` or `Kvaerno5` rather than raising `max_steps`."
)


def describe(code: Scalar, t: Scalar, looks_stiff: Scalar, negative: PyTree = None, equations: Any = None) -> str:
    """`negative` flags the components that went below zero, and `equations` those of a DAE that have a fault."""
    if code == SUCCESS:
        return f"The solve reached t = {t!s}."
    names = flagged("y", negative)
    which = f" That is {names}." if names else ""
    if np.any(equations):
        which = f" The fault is in {listed('equation', np.flatnonzero(equations))}, counting from 0."
    return f"{_STIFF if looks_stiff else text_of(result_of(np.asarray(code)))}{which} The solve stopped at t = {t!s}."


@dataclass(frozen=True)
class Describer:
    """`describe`, given the leaves of its last two arguments."""

    structure: Any

    def __call__(self, code: Scalar, t: Scalar, looks_stiff: Scalar, *flags: Any) -> str:
        return describe(code, t, looks_stiff, *self.structure.unflatten(flags))


def _in_use(ts: Any, rows: PyTree) -> PyTree:
    """The rows for which any member has a time."""
    ts = np.asarray(ts)
    kept = (slice(None),) * (ts.ndim - 1) + (slice(np.max(np.sum(ts < np.inf, axis=-1), initial=0)),)
    return jax.tree.map(lambda x: x[kept], rows)


def _shapes(tree: PyTree) -> str:
    described = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}" if hasattr(x, "shape") else x, tree)
    return textwrap.shorten(str(described).replace("'", ""), 100, placeholder=" ...")


class Solution(AbstractPath):
    """What `diffeqsolve` returns.

    Attributes:
        t0: The start time that was asked for.
        t1: The end time that was asked for.
        ts: The saved times, padded with infinity; a pytree of them with `SaveAt(subs=...)`; `None` if there are none.
        ys: The saved values: each leaf has a row for each of `ts`.
        interpolation: The dense output, with `SaveAt(dense=True)`.
        stats: `num_steps`, `num_accepted_steps`, `num_rejected_steps`, `num_vf_evals` and `max_steps`. A stiff
            solver adds `num_jacobian_evals`, `num_factorisations` and `num_newton_iterations`. A field with switches
            adds `num_located_switches`, and `nonnegative` adds `went_negative`, which flags any component that did.
        result: A member of `RESULTS`.
        solver_state: With `SaveAt(solver_state=True)`, the argument of that name with which to resume.
        controller_state: Likewise.
        made_jump: Likewise.
        event_mask: With an `event`, a pytree like its `cond_fn` that is true for the condition that stopped the solve.
        t_reached: The time at which the solve ended: `t1`, unless it failed or an event stopped it.
        looks_stiff: Whether it ran out of steps because stability held them down.
        event_ts: With an `event`, the time of each, padded with infinity: `max_events` rows, or one with no `effect`.
        event_ys: The state at each, before its effect.
        event_indices: Which condition fired, counting the elements of all in the order of `cond_fn`'s leaves.
        integrals: With `SaveAt(integrand=...)`, its integral from `t0` to each of `ts`.
        ys_error: With `estimate_error=True`, an estimate of `ys` minus the true solution.
    """

    t0: Scalar
    t1: Scalar
    ts: PyTree
    ys: PyTree
    interpolation: DenseInterpolation | None
    stats: dict[str, Any]
    result: Any
    solver_state: PyTree
    controller_state: PyTree
    made_jump: Scalar | None
    event_mask: PyTree
    t_reached: Scalar | None = None
    looks_stiff: Scalar = False
    event_ts: PyTree = None
    event_ys: PyTree = None
    event_indices: PyTree = None
    integrals: PyTree = None
    ys_error: PyTree = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore_fields(self, state)

    @property
    def message(self) -> Any:
        """Why the solve ended and at what time, in words; nested lists of them for a batch. Not under `jit`."""
        details: tuple[Any, ...] = (code_of(self.result), self.t_reached, self.looks_stiff)
        if is_traced(*details):
            raise InputError("`message` needs known values. Read it outside `jit`, or test `result` inside.")
        code, t, stiff = np.broadcast_arrays(*details)
        flags, structure = jax.tree.flatten((self.stats.get(NEGATIVE), None))
        details = code, t, stiff, *map(np.asarray, flags)
        texts = [Describer(structure)(*(x[i] for x in details)) for i in np.ndindex(code.shape)]
        return np.array(texts, dtype=object).reshape(code.shape).tolist()

    def _require_known(self, what: str) -> None:
        if is_traced(*jax.tree.leaves((self.ts, self.result, self.stats))):
            raise InputError(f"`{what}` needs known values. Call it outside `jit`, `vmap` and `grad`.")

    def trimmed(self) -> "Solution":
        """This solution without the padding of its rows and events. A batch keeps that of its longest member.

        Example:
            >>> from odesolve import Euler, ODETerm, SaveAt, diffeqsolve
            >>> term = ODETerm(lambda t, y, args: y)
            >>> print(diffeqsolve(term, Euler(), 0, 2, 1, 1.0, saveat=SaveAt(steps=True)).trimmed().ys)
            [2. 4.]
        """
        self._require_known("trimmed")
        times = dict.fromkeys(("ts", "ys", "integrals", "ys_error"), self.ts)
        times |= dict.fromkeys(("event_ts", "event_ys", "event_indices"), self.event_ts)
        rows = {name: x for name in times if (x := getattr(self, name)) is not None}
        return replace_fields(self, **{name: jax.tree.map(_in_use, times[name], x) for name, x in rows.items()})

    def plot(
        self, kind: str = "trajectory", components: Sequence[int | str] | None = None, *, ax: Any = None, **style: Any
    ) -> Any:
        """Draw what was saved, or the dense output, and return the Matplotlib axes. It needs the extra `plot`.

        A trajectory has a band of the size of `ys_error` on each side, if the solve estimated that.

        Args:
            kind: "trajectory" against time, "phase" for one component against another, or "steps" for their sizes.
            components: Which to draw, by their places in the flattened state or their names in the legend. A phase plot
                takes two or three, by default the first two.
            ax: The axes to draw on. By default, those of a new figure.
            **style: Passed on to `Axes.plot`.
        """
        self._require_known("plot")
        return plot(self, kind, components, ax, style)

    def __repr__(self) -> str:
        counts: list[Any] = [self.stats.get(f"num_{name}") for name in ("accepted_steps", "rejected_steps", "vf_evals")]
        details = [*counts, *jax.tree.leaves((self.result, self.t_reached, self.ts))]
        lines = {"ts": _shapes(self.ts), "ys": _shapes(self.ys)}
        if not all(is_array(x) and not is_traced(x) for x in details):
            return "\n".join(["Solution, not yet computed", *(f"  {name}: {text}" for name, text in lines.items())])
        okay, totals = np.asarray(is_okay(self.result)), [int(np.sum(x)) for x in counts]
        title = f"A batch of shape {okay.shape}, of which {np.sum(~okay)} failed." if okay.ndim else self.message
        if is_array(self.ts) and (used := _in_use(self.ts, self.ts).shape[-1]) < self.ts.shape[-1]:
            lines["ts"] += f", of which {used:,} in use"
        lines["steps"] = "{:,} accepted, {:,} rejected, {:,} evaluations".format(*totals)
        if is_array(self.event_ts):
            lines["events"] = f"{np.isfinite(self.event_ts).sum():,}"
        if self.interpolation is not None:
            lines["dense output"] = "call `evaluate(t)`"
        return "\n".join([f"Solution: {title}", *(f"  {name}: {text}" for name, text in lines.items())])

    def _dense(self) -> DenseInterpolation:
        if self.interpolation is None:
            raise InputError("This solution has no dense output. Solve with `saveat=SaveAt(dense=True)`.")
        return self.interpolation

    def evaluate(self, t0: Scalar, t1: Scalar | None = None, left: bool = True) -> PyTree:
        """The solution at the time or times `t0`, or its increment up to `t1`; NaN where the solve has not been."""
        return self._dense().evaluate(t0, t1, left)

    def derivative(self, t: Scalar, left: bool = True) -> PyTree:
        """The time derivative of the dense output. The vector field at `evaluate(t)` is more accurate."""
        return self._dense().derivative(t, left)
