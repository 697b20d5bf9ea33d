"""A solve of any length, as compiled stretches of a fraction of a second, between which Ctrl-C is heard."""

import functools
import itertools
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.layout import Layout
from .._core.platform import default_platform
from .._core.trees import cast, select
from .._core.types import Leaves, Packed, PyTree
from .._driver.integrator import Integrator, Pause, State
from .._driver.problem import Problem, Resume
from .._driver.saveat import SaveAt
from .._loop.native import with_its_loops
from .._native.choice import chosen_backend
from .._numpy.lowering.program import Function
from .arguments import Arguments
from .functions import Functions
from .keys import key_by_value, remembered
from .result import padded_length
from .samples import sampled
from .setting import setting

_SECONDS, _FIRST_STEPS, _MOST_STEPS = 0.2, 8, 2**24
# A stretch has room for so many events, and for about so many numbers in the rows of its steps and at `t_eval`.
_EVENTS, _NUMBERS, _NUMBERS_AT_TIMES = 128, 2**17, 2**22


class Job(NamedTuple):
    """It runs forwards in `sign * t`, and its times are such."""

    functions: Functions
    given: Arguments
    sign: float
    is_dense: bool


class Stretch(NamedTuple):
    """In NumPy arrays, and in solver time."""

    rows: dict[str, PyTree]  # What each recorder has newly written.
    t: float
    y: np.ndarray
    negative: np.ndarray  # With `nonnegative`, flags on the components that went below zero.
    code: int
    counts: dict[str, int]
    interpolation_cls: Any


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Labels:
    """What a compiled stretch returns beside its arrays."""

    tallies: tuple[str, ...]  # The name of each.
    interpolation_cls: Any


def _packed(job: Job, ts: np.ndarray) -> list[Any]:
    """The parts of the one array that holds all numbers, as each costs time to pass. The first three change."""
    given, steps = job.given, (job.given.first_step or 0, job.given.max_step, job.given.min_step or 0)
    jump_ts = () if given.jump_ts is None else _padded(given.jump_ts, padded_length(len(given.jump_ts)), np.inf)
    own = (0, 0, 0, job.sign, given.t0, given.t1, *steps), ts, given.y0.view(given.t0.dtype), given.rtol, given.atol
    return [*own, jump_ts, *(x.numbers for x in job.functions.all)]


def _padded(x: np.ndarray, length: int, value: float) -> np.ndarray:
    (padded := np.full(length, value, x.dtype))[: len(x)] = x[:length]
    return padded


class _Stepper:
    """The compiled stretch of all jobs of one form. It keeps none of their numbers."""

    def __init__(self, job: Job, sizes: list[int], numbers: np.ndarray, arrays: list[Leaves]) -> None:
        given, self.ends = job.given, list(itertools.accumulate(sizes))[:-1]
        self._programs, self._stops = [x.program for x in job.functions.all], job.functions.stops
        self._job = job._replace(functions=None, given=given._replace(y0=given.y0[:0], t_eval=None))  # type: ignore[arg-type]
        self.advance, self.pace = jax.jit(self._advance), _FIRST_STEPS
        self.blank = self._blank_state(numbers, arrays)

    def _unpacked(self, numbers: Array, arrays: list[Leaves]) -> tuple[Functions, Integrator, Leaves]:
        own, ts, y0, rtol, atol, jump_ts, *rest = jnp.split(numbers, self.ends)
        *flags, sign, t0, t1, first, longest, shortest = jnp.unstack(own)
        (_, given, _, is_dense), count = self._job, len(self._stops)
        field, *others = map(Function, self._programs, rest, arrays)
        functions = Functions(field, (*others, None)[count], tuple(others[:count]), self._stops)
        y0 = lax.complex(y0[::2], y0[1::2]) if given.y0.dtype.kind == "c" else y0
        given = given._replace(rtol=rtol, atol=atol, max_step=longest, min_step=shortest if given.min_step else None)
        parts = setting(functions, given._replace(jump_ts=jump_ts if len(jump_ts) else None), sign, _EVENTS)
        problem = Problem(
            parts["terms"], parts["solver"], t0, t1, None if given.first_step is None else first, y0, None,
            SaveAt(ts=ts if len(ts) else None, steps=True, dense=is_dense), parts["stepsize_controller"], None,
            Resume(None, None, None), 1, None, parts["event"],
            locates_switches=given.locates_switches, nonnegative=given.nonnegative,
        )  # fmt: skip
        room = int(np.clip(_NUMBERS // ((y0.size + 1) * (8 if is_dense else 1)), 16, 2**14))
        return functions, Integrator(problem, room=room), [*flags, sign]

    def _blank_state(self, numbers: np.ndarray, arrays: list[Leaves]) -> Packed:
        def start(*operands: Any) -> Packed:
            state = self._unpacked(*operands)[1].init()
            return Layout.of(state).pack(state)

        return [jax.device_put(np.zeros(x.shape, x.dtype)) for x in jax.eval_shape(start, numbers, arrays)]

    def _advance(self, *operands: Any) -> PyTree:
        return with_its_loops(self._stretch)(*operands)

    def _stretch(self, numbers: Array, arrays: list[Leaves], packed: Packed) -> PyTree:
        functions, integrator, (is_first, attempts, times, sign) = self._unpacked(numbers, arrays)
        layout, observed = Layout.of(first := integrator.init()), integrator.equation.state
        start = layout.unpack(select(is_first > 0, list(layout.pack(first)), list(packed)))
        pause = Pause(start.carry.counts.attempts + cast(attempts, int), cast(times, np.int32))
        point, carry, rows = integrator.advance(start, pause)
        named = {recorder.name: buffer for recorder, buffer in (rows or {}).items()}
        tallies = {"attempts": carry.counts.attempts, "code": carry.code, **carry.counts.work}
        tallies |= dict(zip(named, carry.rows, strict=True))
        if (fired := integrator.fired(carry)) is not None:
            at_start = cast(integrator.stats(carry)["fired_at_start"], int)
            tallies |= {"fired": fired} | {f"at start {i}": x for i, x in enumerate(at_start)}
        ends = [(x.t, observed(x.y)) for x in (start.point, point)]
        if compiled := [x for x in functions.all if not x.program.is_on_host]:
            named["samples"], tallies["samples"] = sampled(compiled, sign, ends, named["steps"], tallies["steps"])
        parts = point.t[None], ends[1][1], *integrator.negative(carry)
        labels = _Labels(tuple(tallies), integrator.problem.solver.interpolation_cls)
        summary = jnp.concatenate([cast(x, ends[1][1].dtype) for x in parts])
        return list(layout.pack(State(point, carry))), named, summary, jnp.stack([*tallies.values()]), labels


_steppers: dict[Hashable, _Stepper] = {}


def _stepper(job: Job, sizes: list[int], *operands: Any) -> _Stepper:
    given, functions = job.given, job.functions
    static = map(key_by_value, (given.solver, given.sparsity, given.mass_matrix, given.nonnegative))
    flags = given.first_step is None, not given.min_step, given.locates_switches, given.y0.dtype, *job[3:]
    arrays = [(x.program, *[(y.shape, y.dtype) for y in x.arrays]) for x in functions.all]
    key = *static, *flags, *arrays, *functions.stops, *sizes, default_platform(), chosen_backend()
    return remembered(_steppers, key, functools.partial(_Stepper, job, sizes, *operands))


def _kept(buffer: PyTree, count: int) -> PyTree:
    """A view would keep the whole buffer alive."""
    if type(buffer) is tuple:
        return tuple([_kept(x, count) for x in buffer])
    if isinstance(buffer, jax.Array):
        return np.asarray(buffer)[:count].copy()
    return jax.tree.map(lambda x: _kept(x, count), buffer)


class Stretches:
    """Iterate over it to run the solve. Each stretch sees a window of the times that are still to come."""

    def __init__(self, job: Job, errors: list[BaseException]) -> None:
        given, self._job, self._errors = job.given, job, errors
        self._ts = np.zeros(0, given.t0.dtype) if given.t_eval is None else given.t_eval
        fitting = padded_length(_NUMBERS_AT_TIMES // max(given.y0.size, 1))
        self._window = 0 if given.t_eval is None else min(padded_length(len(self._ts)), fitting)
        parts = _packed(job, _padded(self._ts, self._window, given.t1))
        self._numbers, self._arrays = (
            np.concatenate(parts, dtype=given.t0.dtype),
            [x.arrays for x in job.functions.all],
        )
        self._stepper = _stepper(job, list(map(len, parts)), self._numbers, self._arrays)

    def _run(self, state: Packed | None, attempts: int) -> tuple[Packed, Stretch]:
        numbers, stepper, size = self._numbers, self._stepper, self._job.given.y0.size
        numbers[:3] = state is None, attempts, self._window // 2 if len(self._ts) > self._window else self._window + 1
        state, rows, summary, tallies, labels = stepper.advance(numbers, self._arrays, state or stepper.blank)
        summary, counts = np.asarray(summary), dict(zip(labels.tallies, np.asarray(tallies).tolist(), strict=True))
        if self._errors:
            raise self._errors[0]
        if self._window:
            counts["times"] = min(counts["times"], len(self._ts))
            self._ts = self._ts[counts["times"] :]
        if not self._job.given.keeps_steps:
            del rows["steps"]
        rows = {name: _kept(x, counts[name]) for name, x in rows.items()}
        t, y, negative = summary[0].real, summary[1 : 1 + size], summary[1 + size :]
        return state, Stretch(rows, t, y, negative, counts["code"], counts, labels.interpolation_cls)

    def _next_window(self) -> None:
        self._numbers = self._numbers.copy()
        self._numbers[slice(*self._stepper.ends[:2])] = _padded(self._ts, self._window, self._job.given.t1)

    def _stretch(self, state: Packed | None, attempts: int, before: int) -> tuple[Packed, Stretch]:
        """One whose last step passed more times than the window holds is run again for the others."""
        following, stretch = self._run(state, attempts)
        more: list[Stretch] = []
        while len(self._ts) and self._ts[0] <= stretch.t and (more[-1] if more else stretch).counts["times"]:
            self._next_window()
            more.append(self._run(state, stretch.counts["attempts"] - before)[1])
        if more:
            stretch.rows["times"] = np.concatenate([x.rows["times"] for x in (stretch, *more)])
        return following, stretch

    def __iter__(self) -> Iterator[Stretch]:
        given, stepper, state, attempts = self._job.given, self._stepper, None, 0
        most, pace = np.inf if given.max_steps is None else given.max_steps, stepper.pace
        while True:
            began, limit = time.perf_counter(), int(min(pace, most - attempts))
            state, stretch = self._stretch(state, limit, attempts)
            taken, attempts = stretch.counts["attempts"] - attempts, stretch.counts["attempts"]
            pace = min(max(int(taken * _SECONDS / (time.perf_counter() - began)), 1), _MOST_STEPS)
            stepper.pace = _FIRST_STEPS if self._job.functions.is_on_host else pace
            yield stretch
            if stretch.code or stretch.t >= given.t1 or attempts >= most:
                return
            self._next_window()
