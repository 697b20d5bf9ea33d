"""One solve of `solve_ivp` outside any transform: from its stretches to SciPy's trimmed arrays."""

import contextlib
from typing import Any

import jax
import numpy as np

from .._core.platform import default_platform, host_device
from .._core.results import RESULTS, SUCCESS, code_of
from .._core.screens import Bar
from .._core.types import PyTree
from .._paths.dense import dense_output
from .._terms.nonnegative import Clipping
from .arguments import UNTIL_STIFF, Arguments
from .binding import Binder
from .callers import WiderPatternError
from .checking import Checker, MismatchError
from .functions import Functions
from .host import passing_on_interrupts
from .result import OdeSolution, Outcome, padded_length
from .stretches import Job, Stretch, Stretches

_STOPPED, _SPARSER = int(code_of(RESULTS.event_occurred)), int(code_of(RESULTS.invalid_sparsity))
_UNFINISHED = int(code_of(RESULTS.max_steps_reached))
# A smaller state is solved on the CPU even if there is a GPU, which takes longer for each step.
_ACCELERATED_SIZE = 20_000


class RetryError(Exception):
    """The solve is to be made again, as the binder now says."""


def _device(functions: Functions, y0: np.ndarray) -> Any:
    """The CPU, or `None` for JAX's own choice."""
    if (platform := default_platform()) == "cpu":
        return None
    is_large = max(np.size(x) for x in (y0, functions.field.numbers, *functions.field.arrays)) >= _ACCELERATED_SIZE
    return None if is_large and not functions.is_on_host and platform != "tpu" else host_device()


def _job(functions: Functions, given: Arguments, is_dense: bool) -> Job:
    sign = -1.0 if given.t1 < given.t0 else 1.0
    t0, t1 = sign * given.t0, sign * given.t1
    ts = None if given.t_eval is None else np.minimum(np.maximum(sign * given.t_eval, t0), t1)
    jump_ts = None if given.jump_ts is None else np.sort(sign * given.jump_ts)
    return Job(functions, given._replace(t0=t0, t1=t1, t_eval=ts, jump_ts=jump_ts), sign, is_dense)


class _Occurrences:
    """The times and states of each event, up to the one that ends the solve."""

    def __init__(self, job: Job) -> None:
        self._given, self._stops = job.given, job.functions.stops
        self.found: list[list[tuple[float, np.ndarray]]] = [[] for _ in self._stops]
        self.last: tuple[float, np.ndarray] | None = None

    def _add(self, index: int, t: float, y: np.ndarray) -> None:
        if self.last is None:
            self.found[index].append((t, y))
            self.last = (t, y) if len(self.found[index]) == self._stops[index].after else None

    def add(self, stretch: Stretch) -> None:
        for index, found in enumerate(self.found):
            if stretch.counts[f"at start {index}"] and not found:
                self._add(index, self._given.t0, self._given.y0)
        if "events" in stretch.rows:
            (ts, (ys,), indices), mask = stretch.rows["events"], self._given.nonnegative
            ys = ys if mask is None else np.where(mask, np.maximum(ys, 0), ys)
            for index, t, y in zip(indices, ts, ys, strict=True):
                self._add(index, t, y)
        elif stretch.code == _STOPPED:
            self._add(stretch.counts["fired"], stretch.t, stretch.y)


class Run:
    """It has all the stretches of a `job`."""

    def __init__(self, binder: Binder, job: Job) -> None:
        self.job, self.events, self.stretches = job, _Occurrences(job), list[Stretch]()
        (t0, t1, y0, *_), bar = job.given, Bar() if job.given.progress else None
        check = Checker(binder.compiled.values(), binder.args, len(y0))
        for stretch in Stretches(job, binder.errors):
            self.stretches.append(stretch)
            self.events.add(stretch)
            is_last = bool(stretch.code or stretch.t >= t1 or self.events.last)
            if "samples" in stretch.rows:
                check(stretch.rows.pop("samples"), is_last)
            if bar and not is_last:
                bar.show(min((stretch.t - t0) / (t1 - t0), 0.99))
            if self.events.last is not None:
                break
        if bar:
            bar.close()

    @property
    def code(self) -> int:
        last = self.stretches[-1]
        if self.events.last is not None:
            return _STOPPED
        return _UNFINISHED if last.code == SUCCESS and last.t < self.job.given.t1 else last.code

    def joined(self, name: str) -> PyTree:
        rows = [stretch.rows[name] for stretch in self.stretches]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *rows) if len(rows) > 1 else rows[0]


def _path(run: Run, end: tuple[float, np.ndarray]) -> tuple[Any, Any]:
    """The ends of the steps and their states, up to `end`."""
    (ts, ys), given = run.joined("steps"), run.job.given
    count = ts.searchsorted(end[0])
    moved = end[0] > given.t0 or run.stretches[-1].code in (SUCCESS, _STOPPED)  # SciPy repeats `t0` if it ends there.
    ts, ys = np.concatenate([[given.t0], ts[:count], [end[0]]]), np.concatenate([[given.y0], ys[:count], [end[1]]])
    return run.job.sign * ts[: count + 1 + moved], ys[: count + 1 + moved]


def _at_times(run: Run, t_eval: np.ndarray, t_end: float) -> tuple[Any, Any]:
    count, ys = run.job.given.t_eval.searchsorted(t_end, "right"), run.joined("times")
    return t_eval[:count], ys[:count] if len(ys) >= count else np.tile(run.job.given.y0, (int(count), 1))


def _dense(run: Run, t_end: float) -> OdeSolution:
    (ends, infos, full_ends), given = run.joined("dense"), run.job.given
    count = min(int(np.searchsorted(ends, t_end)) + 1, len(ends))
    full_ends, mask = ends if full_ends is None else full_ends, given.nonnegative

    def padded(x: np.ndarray, value: float = 0) -> Any:
        return np.pad(x[:count], [(0, padded_length(count) - count)] + [(0, 0)] * (x.ndim - 1), constant_values=value)

    ts, infos = np.r_[given.t0, padded(np.minimum(ends, t_end), np.inf)], jax.tree.map(padded, infos)
    interpolation_cls = run.stretches[-1].interpolation_cls
    fields = ts, np.int32(count + 1), infos, interpolation_cls, np.int32(1), given.t0, given.y0, padded(full_ends)
    clipping = None if mask is None else Clipping(mask, np.zeros((), given.t0.dtype))
    return OdeSolution(dense_output(fields, clipping), run.job.sign)


def _outcome(run: Run, t_eval: np.ndarray | None) -> Outcome:
    last, job, sign = run.stretches[-1], run.job, run.job.sign
    end = run.events.last or (last.t, last.y)
    ts, ys = _path(run, end) if t_eval is None else _at_times(run, t_eval, end[0])
    sol = _dense(run, end[0]) if job.is_dense else None
    events = [(np.array([sign * t for t, _ in rows]), np.array([y for _, y in rows])) for rows in run.events.found]
    steps = sign * run.joined("steps")[0] if job.given.keeps_steps and t_eval is not None else None
    return Outcome(run.code, sign * end[0], ts, ys.T, sol, last.counts, last.negative, events, end[1], steps)


def _run(binder: Binder, functions: Functions, given: Arguments, is_dense: bool) -> Run:
    if (device := _device(functions, given.y0)) is not None:
        functions = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, functions)
    try:
        with jax.default_device(device) if device else contextlib.nullcontext(), passing_on_interrupts():
            return Run(binder, _job(functions, given, is_dense))
    except MismatchError as error:
        binder.call_back(*error.args)
    except WiderPatternError as error:
        binder.keep_sparse(*error.args)
    raise RetryError


def solve_eagerly(binder: Binder, functions: Functions, given: Arguments, is_dense: bool) -> Outcome:
    run = _run(binder, functions, given, is_dense)
    if run.code == _SPARSER and given.sparsity != "auto":  # SciPy can do with a pattern that leaves entries out.
        binder.given = binder.given._replace(sparsity="auto")
        raise RetryError
    if run.code not in (SUCCESS, _STOPPED, _UNFINISHED) and given.solver is not UNTIL_STIFF:
        for name, (_, _, recorded) in binder.compiled.items():
            if recorded is not None and recorded.may_raise:
                binder.call_back(name, "can raise an exception, and the compiled solve failed")
                raise RetryError
    return _outcome(run, given.t_eval)
