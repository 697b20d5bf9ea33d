"""Drawing a `Solution` with Matplotlib."""

import importlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._core.checks import show
from .._core.errors import InputError
from .._core.types import PyTree

Curves = dict[str, tuple[np.ndarray, np.ndarray]]
_KINDS = ("trajectory", "phase", "steps")
# A legend names at most so many components, and dense output is drawn at so many points in each step.
_MOST_LABELS, _POINTS_PER_STEP = 10, 8


def _new_axes(**options: Any) -> Any:
    try:
        pyplot = importlib.import_module("matplotlib.pyplot")
    except ImportError as error:
        raise ImportError('`plot` needs Matplotlib. Run `pip install "odesolve[plot]"`.') from error
    return pyplot.figure(layout="constrained").add_subplot(**options)


def _step_ends(solution: Any) -> np.ndarray:
    if (dense := solution.interpolation) is not None:
        return int(dense.direction) * np.asarray(dense.ts)[: int(dense.ts_size)]
    for ts in map(np.asarray, jax.tree.leaves(solution.ts)):
        ends = np.concatenate([[solution.t0], ts[np.isfinite(ts) & (ts != np.asarray(solution.t0))]])
        if len(ends) == solution.stats["num_accepted_steps"] + 1:
            return ends
    raise InputError("To plot the step sizes, solve with `SaveAt(steps=True)` or `SaveAt(dense=True)`.")


def _columns(ts: Any, ys: PyTree, prefix: str) -> Curves:
    """The times and values of each real component, by name."""
    found: Curves = {}
    ts, used = np.asarray(ts), np.isfinite(ts)
    for path, leaf in jax.tree.leaves_with_path(ys):
        rows = np.asarray(leaf)[used]
        name = (prefix + jax.tree_util.keystr(path, simple=True, separator=".")) or "y"
        name = f"y[{name}]" if name.isdigit() else name
        for index in np.ndindex(rows.shape[1:]):
            label, column = name + (str(list(index)) if index else ""), rows[:, *index]
            parts = (
                {f"Re {label}": column.real, f"Im {label}": column.imag} if np.iscomplexobj(column) else {label: column}
            )
            found |= {key: (ts[used], part) for key, part in parts.items()}
    return found


def _curves(solution: Any) -> Curves:
    """From the dense output if there is any, which is smooth."""
    if solution.interpolation is not None:
        ends = _step_ends(solution)
        places = np.linspace(0, len(ends) - 1, int(np.clip(_POINTS_PER_STEP * len(ends), 400, 100_000)))
        ts = np.interp(places, np.arange(len(ends)), ends).astype(ends.dtype)
        return _columns(ts, solution.evaluate(ts), "")
    if all(np.shape(ts)[-1] < 2 for ts in jax.tree.leaves(solution.ts)):
        raise InputError("There is no path to plot. Solve with `SaveAt(ts=...)`, `steps=True` or `dense=True`.")
    return _saved(solution, solution.ys)


def _saved(solution: Any, rows: PyTree) -> Curves:
    series, structure = jax.tree.flatten_with_path(solution.ts)
    found: Curves = {}
    for (path, ts), ys in zip(series, structure.flatten_up_to(rows), strict=True):
        prefix = jax.tree_util.keystr(path, simple=True, separator=".")
        found |= _columns(ts, ys, prefix + "." * bool(path and not hasattr(ys, "shape")))
    return found


def _chosen(curves: dict[str, Any], components: Sequence[int | str] | None) -> dict[str, Any]:
    names = list(curves)
    try:
        chosen = names if components is None else [x if isinstance(x, str) else names[x] for x in components]
        return {name: curves[name] for name in chosen}
    except (IndexError, KeyError, TypeError):
        raise InputError(
            f"`components` must list places or names among {show(names)}, but got {show(components)}."
        ) from None


def _bands(solution: Any) -> dict[str, tuple[np.ndarray, ...]]:
    """The times and edges of each saved component's estimated error."""
    if solution.ys_error is None:
        return {}
    values, errors = _saved(solution, solution.ys), _saved(solution, solution.ys_error)
    return {name: (ts, y - abs(errors[name][1]), y + abs(errors[name][1])) for name, (ts, y) in values.items()}


def _trajectories(members: list[dict[str, Any]], bands: list[dict[str, Any]], ax: Any, style: dict[str, Any]) -> None:
    for name in members[0]:
        (line,) = ax.plot(*members[0][name], **{"label": name} | style)
        for curves in members[1:]:
            ax.plot(*curves[name], **{"color": line.get_color()} | style | {"label": None})
        for band in (x[name] for x in bands if name in x):
            ax.fill_between(*band, color=line.get_color(), alpha=0.25, linewidth=int(len(band[0]) == 1))
    ax.set(xlabel="t", ylabel=next(iter(members[0])) if len(members[0]) == 1 else "")
    if 1 < len(members[0]) <= _MOST_LABELS:
        ax.legend()


def plot(solution: Any, kind: str, components: Sequence[int | str] | None, ax: Any, style: dict[str, Any]) -> Any:
    if kind not in _KINDS:
        raise InputError(f"`kind` must be one of {_KINDS}, but got {show(kind)}.")
    batch = np.shape(solution.stats["num_steps"])
    members = [jax.tree.map(lambda x, i=i: np.asarray(x)[i] if np.ndim(x) else x, solution) for i in np.ndindex(batch)]
    members, style = members if batch else [solution], ({"alpha": 0.5, "linewidth": 1} if batch else {}) | style
    if kind == "steps":
        all_ends, ax = list(map(_step_ends, members)), ax or _new_axes()
        for ends in all_ends:
            ax.plot(ends[1:], abs(np.diff(ends)), **{"drawstyle": "steps-pre"} | style)
        ax.set(xlabel="t", ylabel="step size", yscale="log")
        return ax
    curves = [_chosen(_curves(member), components) for member in members]
    if kind == "trajectory":
        _trajectories(curves, list(map(_bands, members)), ax := ax or _new_axes(), style)
        return ax
    names = list(curves[0])[: 2 if components is None else None]
    if len(names) not in (2, 3):
        raise InputError(f"A phase plot needs two or three `components`, but got {names}.")
    ax = ax or _new_axes(projection="3d" if len(names) == 3 else None)
    for own in curves:
        ax.plot(*(own[name][1] for name in names), **style)
    ax.set(**dict(zip(("xlabel", "ylabel", "zlabel"), names, strict=False)))
    return ax
