"""One solve of `solve_ivp` outside any transform: from its stretches to SciPy's trimmed arrays."""

from typing import Any

import numpy as np

from .._core.screens import Bar
from .arguments import Arguments, Method
from .binding import Binder
from .callers import WiderPatternError
from .checking import Checker, MismatchError
from .functions import Functions
from .late import with_jax
from .result import EVENT_OCCURRED, INVALID_SPARSITY, MAX_STEPS_REACHED, SUCCESSFUL, Outcome
from .solution import OdeSolution, Polynomials
from .stretches import Job, Stretch, Stretches, joined


class RetryError(Exception):
    """The solve is to be made again, as the binder now says."""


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
            (ts, ys, indices), mask = stretch.rows["events"], self._given.nonnegative
            ys = ys if mask is None else np.where(mask, np.maximum(ys, 0), ys)
            for index, t, y in zip(indices, ts, ys, strict=True):
                self._add(index, t, y)
        elif stretch.code == EVENT_OCCURRED:
            self._add(stretch.counts["fired"], stretch.t, stretch.y)


class Run:
    """It has all the stretches of a `job`."""

    def __init__(self, binder: Binder, job: Job) -> None:
        self.job, self.events, self.stretches = job, _Occurrences(job), list[Stretch]()
        (t0, t1, y0, *_), bar = job.given, Bar() if job.given.progress else None
        check = Checker(binder.compiled.values(), binder.args, len(y0))
        try:
            stretches = Stretches(job, binder.errors)
        except Exception:
            binder.require_rules()
            raise
        self.interpolants = stretches.stepper.labels.interpolants
        for stretch in stretches:
            self.stretches.append(stretch)
            self.events.add(stretch)
            is_last = bool(stretch.code or stretch.t >= t1 or self.events.last)
            if "samples" in stretch.rows:
                check(stretch.rows.pop("samples")[0], is_last)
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
            return EVENT_OCCURRED
        return MAX_STEPS_REACHED if last.code == SUCCESSFUL and last.t < self.job.given.t1 else last.code


def _path(run: Run, end: tuple[float, np.ndarray]) -> tuple[Any, Any]:
    """The ends of the steps and their states, up to `end`."""
    (ts, ys), given = joined(run.stretches, "steps"), run.job.given
    count = ts.searchsorted(end[0])
    moved = end[0] > given.t0 or run.stretches[-1].code in (
        SUCCESSFUL,
        EVENT_OCCURRED,
    )  # SciPy repeats `t0` if it ends there.
    ts, ys = np.concatenate([[given.t0], ts[:count], [end[0]]]), np.concatenate([[given.y0], ys[:count], [end[1]]])
    return run.job.sign * ts[: count + 1 + moved], ys[: count + 1 + moved]


def _at_times(run: Run, t_eval: np.ndarray, t_end: float) -> tuple[Any, Any]:
    count, (ys,) = run.job.given.t_eval.searchsorted(t_end, "right"), joined(run.stretches, "times")
    return t_eval[:count], ys[:count] if len(ys) >= count else np.tile(run.job.given.y0, (int(count), 1))


def _dense(run: Run, t_end: float) -> OdeSolution:
    (ends, *others), given = joined(run.stretches, "dense"), run.job.given
    count = min(int(ends.searchsorted(t_end)) + 1, len(ends))
    ends, full_ends, *leaves = np.minimum(ends[:count], t_end), *(x[:count] for x in others)
    if run.interpolants is not None:
        return OdeSolution(with_jax.interpolation(run.interpolants, given, ends, full_ends, *leaves), run.job.sign)
    ts = np.concatenate([[given.t0], ends])
    lengths, coefficients = (full_ends - ts[:-1], leaves[0]) if count else (np.ones(1), given.y0[None, None])
    return OdeSolution(Polynomials(ts, lengths, coefficients, given.nonnegative), run.job.sign)


def _outcome(run: Run, t_eval: np.ndarray | None) -> Outcome:
    last, job, sign = run.stretches[-1], run.job, run.job.sign
    end = run.events.last or (last.t, last.y)
    ts, ys = _path(run, end) if t_eval is None else _at_times(run, t_eval, end[0])
    sol = _dense(run, end[0]) if job.is_dense else None
    events = [(np.array([sign * t for t, _ in rows]), np.array([y for _, y in rows])) for rows in run.events.found]
    steps = sign * joined(run.stretches, "steps")[0] if job.given.keeps_steps and t_eval is not None else None
    return Outcome(
        run.code, sign * end[0], ts, ys.T, sol, last.counts, last.negative, events, end[1], steps, last.faults
    )


def _run(binder: Binder, functions: Functions, given: Arguments, is_dense: bool) -> Run:
    try:
        return Run(binder, _job(functions, given, is_dense))
    except MismatchError as error:
        binder.call_back(*error.args)
    except WiderPatternError as error:
        binder.keep_sparse(*error.args)
    raise RetryError


def solve_eagerly(binder: Binder, functions: Functions, given: Arguments, is_dense: bool) -> Outcome:
    run = _run(binder, functions, given, is_dense)
    if (
        run.code == INVALID_SPARSITY and given.sparsity != "auto"
    ):  # SciPy can do with a pattern that leaves entries out.
        binder.given = binder.given._replace(sparsity="auto")
        raise RetryError
    if run.code not in (SUCCESSFUL, EVENT_OCCURRED, MAX_STEPS_REACHED) and given.solver is not Method.UNTIL_STIFF:
        for name, (_, _, recorded) in binder.compiled.items():
            if recorded is not None and recorded.may_raise:
                binder.call_back(name, "can raise an exception, and the compiled solve failed")
                raise RetryError
    return _outcome(run, given.t_eval)
