"""`solve_ivp` outside any transform: from stretches of a solve to SciPy's trimmed arrays."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .._core.platform import default_platform, host_device
from .._core.results import RESULTS, SUCCESS, code_of
from .._core.screens import Bar
from .._core.types import PyTree
from .._paths.dense import dense_output
from .._solvers.stiff.switch import TURNED_STIFF
from .._terms.nonnegative import Clipping
from .arguments import DEFAULT_SOLVER, UNTIL_STIFF
from .callers import WiderPatternError
from .checking import Checker, MismatchError
from .functions import Binder, Functions
from .host import passing_on_interrupts
from .result import OdeResult, OdeSolution, message_of, padded_length
from .stretches import Job, Stretch, Stretches

_STOPPED, _SPARSER = int(code_of(RESULTS.event_occurred)), int(code_of(RESULTS.invalid_sparsity))
_UNFINISHED, _COLLAPSED = int(code_of(RESULTS.max_steps_reached)), int(code_of(RESULTS.step_size_collapsed))
# A smaller state is solved on the CPU even if there is a GPU, which takes longer for each step.
_ACCELERATED_SIZE = 20_000


def has_doubles() -> bool:
    """Whether a solve can run in float64. A TPU has none, so it leaves all solves to the CPU if JAX has that."""
    return default_platform() != "tpu" or host_device() is not None


def _device(functions: Functions, y0: np.ndarray) -> Any:
    """The CPU, or `None` for JAX's own choice."""
    if (platform := default_platform()) == "cpu":
        return None
    is_large = max(np.size(x) for x in (y0, functions.field.numbers, *functions.field.arrays)) >= _ACCELERATED_SIZE
    return None if is_large and not functions.is_on_host and platform != "tpu" else host_device()


def _job(binder: Binder, functions: Functions, is_dense: bool) -> Job:
    given, sign = binder.given, -1.0 if binder.given.t1 < binder.given.t0 else 1.0
    t0, t1 = sign * given.t0, sign * given.t1
    ts = None if given.t_eval is None else np.minimum(np.maximum(sign * given.t_eval, t0), t1)
    solver = UNTIL_STIFF if given.solver is DEFAULT_SOLVER else given.solver
    jump_ts = None if given.jump_ts is None else np.sort(sign * given.jump_ts)
    return Job(functions, given._replace(t0=t0, t1=t1, t_eval=ts, solver=solver, jump_ts=jump_ts), sign, is_dense)


class _Occurrences:
    """The times and states of each event, up to the one that ends the solve."""

    def __init__(self, binder: Binder, job: Job) -> None:
        self._binder, self._job, self._stops = binder, job, job.functions.stops
        self.found: list[list[tuple[float, np.ndarray]]] = [[] for _ in self._stops]
        self.last: tuple[float, np.ndarray] | None = None
        start = binder.given.t0, binder.given.y0
        self.at_zero = [i for i, source in enumerate(binder.events) if binder.call(source, *start) == 0]

    def _add(self, index: int, t: float, y: np.ndarray) -> None:
        if self.last is None:
            self.found[index].append((t, y))
            self.last = (t, y) if len(self.found[index]) == self._stops[index].after else None

    def _add_start(self, first: Stretch) -> None:
        """As in SciPy, a function that starts at zero fires there, if the `first` step moves it in its direction."""
        for index in self.at_zero:
            later = self._binder.call(self._binder.events[index], self._job.sign * first.t, first.y)
            if later * self._stops[index].direction >= 0:
                self._add(index, self._job.given.t0, self._job.given.y0)
        self.at_zero = []

    def add(self, stretch: Stretch) -> None:
        if self.at_zero and stretch.t > self._job.given.t0:
            self._add_start(stretch)
        if "events" in stretch.rows:
            (ts, (ys,), indices), mask = stretch.rows["events"], self._job.given.nonnegative
            for index, t, y in zip(
                indices, ts, ys if mask is None else np.where(mask, np.maximum(ys, 0), ys), strict=True
            ):
                self._add(index, t, y)
        elif stretch.code == _STOPPED:
            self._add(stretch.counts["fired"], stretch.t, stretch.y)


class Run:
    """With the default method, the stiff half is compiled only if the explicit one gives up."""

    def __init__(self, binder: Binder, job: Job) -> None:
        self._binder, self.job, self.events = binder, job, _Occurrences(binder, job)
        self.stretches: list[Stretch] = []
        self.earlier: dict[str, int] = {}  # The counts of the explicit half.
        self.t_stiff: float | None = None  # Where that gave up.
        self._check, self._bar = Checker(binder), Bar() if job.given.progress else None
        self._follow(job)
        last, given = self.stretches[-1], job.given
        if given.solver is UNTIL_STIFF and last.code in (TURNED_STIFF, _COLLAPSED) and self.events.last is None:
            self.earlier, self.t_stiff, saved = (
                last.counts,
                last.t,
                sum(len(x.rows.get("times", ())) for x in self.stretches),
            )
            left = None if given.max_steps is None else given.max_steps - last.counts["attempts"]
            rest = given._replace(t0=last.t, y0=last.y, solver=DEFAULT_SOLVER, first_step=None, max_steps=left)
            rest = rest._replace(t_eval=None if given.t_eval is None else given.t_eval[saved:])
            self._follow(job._replace(given=rest, starts_stiff=True))
        if self._bar:
            self._bar.close()

    def _follow(self, job: Job) -> None:
        t0, t1 = self.job.given[:2]
        for stretch in Stretches(job, self._binder.errors, bool(self.events.at_zero)):
            self.stretches.append(stretch)
            self.events.add(stretch)
            is_last = bool(stretch.code or stretch.t >= t1 or self.events.last)
            if "samples" in stretch.rows:
                self._check(stretch.rows.pop("samples"), is_last)
            if self._bar and not is_last:
                self._bar.show(min((stretch.t - t0) / (t1 - t0), 0.99))
            if self.events.last is not None:
                break

    def count(self, name: str) -> int:
        return self.earlier.get(name, 0) + self.stretches[-1].counts.get(name, 0)

    def joined(self, name: str) -> PyTree:
        rows = [stretch.rows[name] for stretch in self.stretches]
        if name == "dense" and self.earlier:
            rows = list(_as_switching(rows))
        return jax.tree.map(lambda *parts: np.concatenate(parts), *rows) if len(rows) > 1 else rows[0]


def _as_switching(rows: list[PyTree]) -> Iterator[PyTree]:
    """The explicit half's interpolants in the form of `AutoSwitch`'s."""
    for ends, infos, full_ends in rows:
        if "is_stiff" not in infos:
            blank = jax.tree.map(lambda x, n=len(ends): np.zeros((n, *x.shape[1:]), x.dtype), rows[-1][1])
            infos = blank | {"nonstiff": infos}
        yield ends, infos, full_ends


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


def _result(binder: Binder, run: Run) -> OdeResult:
    last, job, found = run.stretches[-1], run.job, run.events.found
    end, code = run.events.last or (last.t, last.y), last.code if run.events.last is None else _STOPPED
    code = _UNFINISHED if code == SUCCESS and last.t < job.given.t1 else code
    ts, ys = _path(run, end) if job.given.t_eval is None else _at_times(run, binder.given.t_eval, end[0])
    status = 0 if code == SUCCESS else 1 if code == _STOPPED else -1
    return OdeResult(
        message=message_of(code, job.sign * end[0], last.negative),
        success=status >= 0,
        status=status,
        t=ts,
        y=ys.T,
        sol=_dense(run, end[0]) if job.is_dense else None,
        t_events=[np.array([job.sign * t for t, _ in rows]) for rows in found] if binder.has_events else None,
        y_events=[np.array([y for _, y in rows]) for rows in found] if binder.has_events else None,
        nfev=run.count("num_vf_evals"),
        njev=run.count("num_jacobian_evals"),
        nlu=run.count("num_factorisations"),
    )


def _attempt(binder: Binder, functions: Functions, is_dense: bool) -> Run | None:
    """`None` if the solve is to be made again, as the `binder` now says."""
    if (device := _device(functions, binder.given.y0)) is not None:
        functions = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, functions)
    try:
        with jax.default_device(device) if device else contextlib.nullcontext(), passing_on_interrupts():
            run = Run(binder, _job(binder, functions, is_dense))
    except MismatchError as error:
        name, t = error.args
        binder.call_back(name, f"at t = {t:.6g} its trace gives another value than it does itself")
        return None
    except WiderPatternError as error:
        binder.keep_sparse(*error.args)
        return None
    code = SUCCESS if run.events.last else run.stretches[-1].code
    if code == _SPARSER and binder.given.sparsity != "auto":  # SciPy can do with a pattern that leaves entries out.
        binder.given = binder.given._replace(sparsity="auto")
        return None
    raising = [name for name, (_, recorded) in binder.compiled.items() if recorded.may_raise]
    if raising and code not in (SUCCESS, _STOPPED, _UNFINISHED):
        binder.call_back(raising[0], "it can raise an exception, and the compiled solve failed")
        return None
    return run


def solve_eagerly(binder: Binder, is_dense: bool) -> tuple[OdeResult, Run]:
    """What is found out only by solving is told at the end, since the next attempt may raise the user's own error."""
    functions = binder.functions()
    binder.advise()
    while (run := _attempt(binder, functions, is_dense)) is None:
        functions = binder.functions()
    binder.advise()
    return _result(binder, run), run
