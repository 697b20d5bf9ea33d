"""A solve of any length, as compiled stretches of a fraction of a second, between which Ctrl-C is heard."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._core.lazy import has_jax
from .._native.default import default_backend
from .arguments import Arguments
from .functions import Functions
from .late import with_jax
from .plan import Options, Plan, padded_length
from .steppers import FIRST_STEPS, stepper_for

_SECONDS, _MOST_STEPS = 0.2, 2**24
_NUMBERS_AT_TIMES = 2**22  # A stretch has room for about so many at `t_eval`.
_ACCELERATED_SIZE = 20_000  # A smaller problem is solved on the CPU even if there is a GPU.


class Job(NamedTuple):
    """It runs forwards in `sign * t`, and its times are such."""

    functions: Functions
    given: Arguments
    sign: float
    is_dense: bool


class Stretch(NamedTuple):
    """In NumPy arrays, and in solver time."""

    rows: dict[str, list[np.ndarray]]  # What each recorder has newly written.
    t: float
    y: np.ndarray
    negative: np.ndarray  # With `nonnegative`, flags on the components that went below zero.
    faults: np.ndarray  # For a DAE, flags on the equations that could not be satisfied.
    code: int
    counts: dict[str, int]
    state: list[Any]  # The next stretch begins from it.


def _packed(job: Job, ts: np.ndarray) -> list[Any]:
    """The parts of the array of numbers. The first three numbers change from stretch to stretch."""
    given, steps = job.given, (job.given.first_step or 0, job.given.max_step, job.given.min_step or 0)
    jump_ts = () if given.jump_ts is None else _padded(given.jump_ts, padded_length(len(given.jump_ts)), np.inf)
    own = (0, 0, 0, job.sign, given.t0, given.t1, *steps), ts, given.y0.view(given.t0.dtype), given.rtol, given.atol
    return [*own, jump_ts, *[x.numbers for x in job.functions.all]]


def _padded(x: np.ndarray, length: int, value: float) -> np.ndarray:
    (padded := np.empty(length, x.dtype)).fill(value)
    padded[: len(x)] = x[:length]
    return padded


def _is_accelerated(job: Job) -> bool:
    field = job.functions.field
    size = max(job.given.y0.size, field.numbers.size, *[x.size for x in field.arrays])
    is_large = size >= _ACCELERATED_SIZE and not job.functions.is_on_host
    return (is_large or has_jax()) and with_jax.is_accelerated(is_large)


def _plan(job: Job, sizes: tuple[int, ...]) -> Plan:
    given, functions = job.given, job.functions.all
    return Plan(
        Options(given.solver, given.sparsity, given.mass_matrix, given.nonnegative),
        tuple([x.program for x in functions]),
        tuple([tuple([(y.shape, y.dtype) for y in x.arrays]) for x in functions]),
        job.functions.stops,
        sizes,
        given.y0.dtype,
        given.first_step is not None,
        bool(given.min_step),
        given.locates_switches,
        job.is_dense,
        with_jax.chosen_backend() if has_jax() else default_backend(),
        _is_accelerated(job),
    )


class Stretches:
    """Iterate over it to run the solve. Each stretch sees a window of the times that are still to come."""

    def __init__(self, job: Job, errors: list[BaseException]) -> None:
        given, self._job, self._errors = job.given, job, errors
        self._ts = np.zeros(0, given.t0.dtype) if given.t_eval is None else given.t_eval
        fitting = padded_length(_NUMBERS_AT_TIMES // max(given.y0.size, 1))
        self._window = 0 if given.t_eval is None else min(padded_length(len(self._ts)), fitting)
        parts = _packed(job, _padded(self._ts, self._window, given.t1))
        self._numbers, self._first_time = np.concatenate(parts, dtype=given.t0.dtype), len(parts[0])
        self._arrays = [y for x in job.functions.all for y in x.arrays]
        self.stepper = stepper_for(_plan(job, tuple(map(len, parts))))

    def _read(self, results: list[Any]) -> Stretch:
        """It copies what it keeps, as the buffers are used again."""
        given, labels, summary = self._job.given, self.stepper.labels, np.array(results[0])
        counts = dict(zip(labels.tallies, np.asarray(results[1]).tolist(), strict=True))
        if self._window:
            counts["times"] = min(counts["times"], len(self._ts))
        rows = {
            name: [np.asarray(x)[: counts[name]].copy() for x in results[places]]
            for name, places in labels.buffers.items()
            if given.keeps_steps or name != "steps"
        }
        t, y, flags = summary[0].real, summary[1 : 1 + len(given.y0)], summary[1 + len(given.y0) :]
        count = 0 if given.nonnegative is None else len(y)
        is_over = counts["code"] or t >= given.t1
        state = [] if is_over else [x.copy() if type(x) is np.ndarray else x for x in results[labels.state]]
        return Stretch(rows, t, y, flags[:count], flags[count:], counts["code"], counts, state)

    def _run(self, state: list[Any], attempts: int) -> Stretch:
        times = self._window // 2 if len(self._ts) > self._window else self._window + 1
        self._numbers[:3] = not state, attempts, times
        stretch = self.stepper.advance([self._numbers, *self._arrays, *state], self._read)
        if self._errors:
            raise self._errors[0]
        self._ts = self._ts[stretch.counts.get("times", 0) :]
        return stretch

    def _next_window(self) -> None:
        self._numbers, window = self._numbers.copy(), slice(self._first_time, self._first_time + self._window)
        self._numbers[window] = _padded(self._ts, self._window, self._job.given.t1)

    def _stretch(self, state: list[Any], attempts: int, before: int) -> Stretch:
        """One whose last step passed more times than the window holds is run again for the others."""
        runs = [stretch := self._run(state, attempts)]
        while len(self._ts) and self._ts[0] <= stretch.t and runs[-1].counts["times"]:
            self._next_window()
            runs.append(self._run(state, stretch.counts["attempts"] - before))
        if len(runs) > 1:
            stretch.rows["times"] = joined(runs, "times")
        return stretch

    def __iter__(self) -> Iterator[Stretch]:
        given, stepper, state, attempts = self._job.given, self.stepper, list[Any](), 0
        most, pace = np.inf if given.max_steps is None else given.max_steps, stepper.pace
        while True:
            began, limit = time.perf_counter(), int(min(pace, most - attempts))
            stretch = self._stretch(state, limit, attempts)
            taken, attempts, state = stretch.counts["attempts"] - attempts, stretch.counts["attempts"], stretch.state
            pace = min(max(int(taken * _SECONDS / (time.perf_counter() - began)), 1), _MOST_STEPS)
            stepper.pace = FIRST_STEPS if self._job.functions.is_on_host else pace
            yield stretch._replace(state=[]) if state else stretch
            if not state or attempts >= most:
                return
            self._next_window()


def joined(stretches: list[Stretch], recorder: str) -> list[np.ndarray]:
    rows = [x.rows[recorder] for x in stretches]
    return list(map(np.concatenate, zip(*rows, strict=True))) if len(rows) > 1 else rows[0]
