"""`solve_ivp` outside any transform: from stretches of a solve to SciPy's trimmed arrays."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._core.platform import default_platform, host_device
from .._core.results import RESULTS, SUCCESS, code_of
from .._core.types import PyTree
from .._paths.dense import dense_output
from .._terms.nonnegative import Clipping
from .arguments import Arguments
from .functions import Binder, Functions, Stop, call_event
from .host import passing_on_interrupts
from .result import OdeResult, OdeSolution, message_of, padded_length
from .stretches import Job, Stretch, Stretches

_STOPPED, _SPARSER = int(code_of(RESULTS.event_occurred)), int(code_of(RESULTS.invalid_sparsity))
# A smaller state is solved on the CPU even if there is a GPU, which takes longer for each step.
_ACCELERATED_SIZE = 20_000
_NO_NUMBERS: dict[str, Any] = dict.fromkeys("t0 t1 y0 t_eval rtol atol max_step max_steps max_events".split())  # noqa: SIM905


def _job(functions: Functions, given: Arguments, sign: float, is_dense: bool) -> Job:
    steps = given.first_step or 0, given.max_step, given.min_step or 0
    numbers = np.concatenate(
        [[sign, sign * given.t0, sign * given.t1, *steps], given.rtol, given.atol], dtype=given.t0.dtype
    )
    ts = None
    if given.t_eval is not None:
        ts = np.full(padded_length(len(given.t_eval)), numbers[2])
        ts[: len(given.t_eval)] = np.clip(sign * given.t_eval, *numbers[1:3])
    flags: dict[str, Any] = {"first_step": given.first_step is not None, "min_step": bool(given.min_step)}
    return Job(functions, given._replace(**_NO_NUMBERS, **flags), numbers, given.y0, ts, is_dense)


def has_doubles() -> bool:
    """Whether a solve can run in float64. A TPU has none, so it leaves all solves to the CPU if JAX has that."""
    return default_platform() != "tpu" or host_device() is not None


def _device(job: Job) -> Any:
    """The CPU, or `None` for JAX's own choice."""
    if (platform := default_platform()) == "cpu":
        return None
    is_large = max(np.size(x) for x in jax.tree.leaves((job.y0, job.functions.field))) >= _ACCELERATED_SIZE
    return None if is_large and not job.functions.is_on_host and platform != "tpu" else host_device()


class _Occurrences:
    """The times and states of each event, up to the one that ends the solve."""

    def __init__(self, stops: Sequence[Stop], nonnegative: np.ndarray | None) -> None:
        self.stops, self.mask = stops, nonnegative
        self.found: list[list[tuple[float, np.ndarray]]] = [[] for _ in stops]
        self.last: tuple[float, np.ndarray] | None = None

    def add(self, index: int, t: float, y: np.ndarray) -> None:
        if self.last is None:
            self.found[index].append((t, y))
            self.last = (t, y) if len(self.found[index]) == self.stops[index].after else None

    def add_stretch(self, stretch: Stretch) -> None:
        if "events" in stretch.rows:
            ts, (ys,), indices = stretch.rows["events"]
            ys = ys if self.mask is None else np.where(self.mask, np.maximum(ys, 0), ys)
            for index, t, y in zip(indices, ts, ys, strict=True):
                self.add(index, t, y)
        elif stretch.code == _STOPPED:
            self.add(stretch.counts["fired"], stretch.t, stretch.y)

    def add_start(self, binder: Binder, events: Sequence[Any], sign: float, first: tuple[float, np.ndarray]) -> None:
        """As in SciPy, a function that starts at zero fires there, if the `first` step moves it in its direction."""
        t0, y0 = float(binder.given.t0), binder.given.y0
        for index, (event, stop) in enumerate(zip(events, self.stops, strict=True)):
            if call_event(event, t0, y0.copy(), binder.args) == 0:
                later = call_event(event, float(sign * first[0]), first[1].copy(), binder.args)
                if later * stop.direction >= 0:
                    self.add(index, sign * t0, y0)


def _joined(stretches: list[Stretch], name: str) -> PyTree:
    rows = [stretch.rows[name] for stretch in stretches]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *rows) if len(rows) > 1 else rows[0]


def _path(job: Job, given: Arguments, stretches: list[Stretch], end: tuple[float, np.ndarray]) -> tuple[Any, Any]:
    """The times and the states, up to `end`."""
    sign, t0 = job.numbers[:2]
    if job.ts is None:
        ts, ys = _joined(stretches, "steps")
        count = np.searchsorted(ts, end[0])
        moved = end[0] > t0 or stretches[-1].code in (SUCCESS, _STOPPED)  # SciPy repeats `t0` if it ends there.
        ts, ys = np.r_[t0, ts[:count], end[0]], np.vstack([job.y0, ys[:count], end[1]])
        return sign * ts[: count + 1 + moved], ys[: count + 1 + moved]
    count, ys = np.searchsorted(job.ts[: len(given.t_eval)], end[0], "right"), _joined(stretches, "times")
    return given.t_eval[:count], ys[:count].copy() if len(ys) >= count else np.tile(job.y0, (int(count), 1))


def _dense(job: Job, stretches: list[Stretch], t_end: float, interpolation_cls: Any) -> OdeSolution:
    ends, infos, full_ends = _joined(stretches, "dense")
    t0 = job.numbers[1]
    count = min(int(np.searchsorted(ends, t_end)) + 1, len(ends))
    full_ends = ends if full_ends is None else full_ends

    def padded(x: np.ndarray, value: float = 0) -> Any:
        return np.pad(x[:count], [(0, padded_length(count) - count)] + [(0, 0)] * (x.ndim - 1), constant_values=value)

    ts, infos = np.r_[t0, padded(np.minimum(ends, t_end), np.inf)], jax.tree.map(padded, infos)
    fields, mask = (
        (ts, np.int32(count + 1), infos, interpolation_cls, np.int32(1), t0, job.y0, padded(full_ends)),
        job.given.nonnegative,
    )
    return OdeSolution(
        dense_output(fields, None if mask is None else Clipping(mask, np.zeros((), t0.dtype))), job.numbers[0]
    )


def solve_eagerly(binder: Binder, functions: Functions, events: Sequence[Any] | None, is_dense: bool) -> OdeResult:
    given, sign = binder.given, -1.0 if binder.given.t1 < binder.given.t0 else 1.0
    job, stretches, seen = _job(functions, given, sign, is_dense), [], _Occurrences(functions.stops, given.nonnegative)
    if (device := _device(job)) is not None:
        job = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, job)
    run, has_moved = Stretches(job, given.max_steps, binder.errors, one_step_first=bool(events)), False
    with jax.default_device(device) if device else contextlib.nullcontext(), passing_on_interrupts():
        for stretch in run:
            stretches.append(stretch)
            if events and not has_moved and (has_moved := stretch.t > job.numbers[1]):
                seen.add_start(binder, events, sign, (stretch.t, stretch.y))
            seen.add_stretch(stretch)
            if seen.last is not None:
                break
    last = stretches[-1]
    if last.code == _SPARSER and given.sparsity != "auto":  # SciPy can do with a pattern that leaves entries out.
        binder.given = given._replace(sparsity="auto")
        return solve_eagerly(binder, functions, events, is_dense)
    end, code = seen.last or (last.t, last.y), last.code if seen.last is None else _STOPPED
    if code == SUCCESS and last.t < job.numbers[2]:
        code = int(code_of(RESULTS.max_steps_reached))
    ts, ys = _path(job, given, stretches, end)
    status = 0 if code == SUCCESS else 1 if code == _STOPPED else -1
    return OdeResult(
        message=message_of(code, sign * end[0], last.negative),
        success=status >= 0,
        status=status,
        t=ts,
        y=ys.T,
        sol=_dense(job, stretches, end[0], run.interpolation_cls) if is_dense else None,
        t_events=None if events is None else [np.array([sign * t for t, _ in found]) for found in seen.found],
        y_events=None if events is None else [np.array([y for _, y in found]) for found in seen.found],
        nfev=last.counts["num_vf_evals"],
        njev=last.counts.get("num_jacobian_evals", 0),
        nlu=last.counts.get("num_factorisations", 0),
    )
