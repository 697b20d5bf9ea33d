"""A solve of any length, as compiled stretches of a fraction of a second, between which Ctrl-C is heard."""

import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.jit import cached_jit
from .._core.layout import Layout
from .._core.types import Packed, PyTree
from .._driver.integrator import Integrator, State
from .._driver.problem import Problem, Resume
from .._driver.saveat import SaveAt
from .._loop.native import with_its_loops
from .arguments import Arguments
from .functions import Functions, setting

_SECONDS, _FIRST_STEPS, _MOST_STEPS = 0.2, 8, 2**24
# A stretch has room for so many events, and for about so many numbers in the rows of its steps.
_EVENTS, _NUMBERS = 128, 2**16


class Job(NamedTuple):
    """It runs forwards in `sign * t`. Its numbers are in one array, as each costs time to pass."""

    functions: Functions
    given: Arguments  # Without its numbers: `first_step` and `min_step` only say whether there is one.
    numbers: np.ndarray  # `sign`, the two ends, `first_step`, `max_step`, `min_step`, then `rtol` and `atol`.
    y0: np.ndarray
    ts: np.ndarray | None
    is_dense: bool


class Stretch(NamedTuple):
    """In NumPy arrays, and in solver time."""

    rows: dict[str, PyTree]  # What each recorder has newly written.
    t: float
    y: np.ndarray
    negative: np.ndarray  # With `nonnegative`, flags on the components that went below zero.
    code: int
    counts: dict[str, int]


def _integrator(job: Job) -> Integrator:
    sign, t0, t1, first, longest, shortest = jnp.unstack(job.numbers[:6])
    rtol, atol = job.numbers[6:].reshape(2, -1)
    given = job.given._replace(
        rtol=rtol, atol=atol, max_step=longest, min_step=shortest if job.given.min_step else None
    )
    parts = setting(job.functions, given, sign, _EVENTS)
    saveat = SaveAt(ts=job.ts, steps=job.ts is None, dense=job.is_dense)
    room = int(np.clip(_NUMBERS // ((job.y0.size + 1) * (8 if job.is_dense else 1)), 16, 2**14))
    problem = Problem(
        parts["terms"], parts["solver"], t0, t1, first if job.given.first_step else None, job.y0, None, saveat,
        parts["stepsize_controller"], None, Resume(None, None, None), 1, None, parts["event"],
        locates_switches=given.locates_switches, nonnegative=given.nonnegative,
    )  # fmt: skip
    return Integrator(problem, room=room)


@cached_jit
@with_its_loops
def _start(job: Job) -> Packed:
    state = _integrator(job).init()
    return Layout.of(state).pack(state)


@cached_jit
@with_its_loops
def _advance(job: Job, packed: Packed, attempts: Array) -> tuple[Packed, dict[str, PyTree], PyTree, Any]:
    """Go on until there have been so many `attempts`, or a buffer is full."""
    integrator = _integrator(job)
    layout = Layout.of(integrator.init())
    point, carry, rows = integrator.advance(layout.unpack(packed), attempts)
    named = {recorder.name: buffer for recorder, buffer in (rows or {}).items()}
    tallies = {"attempts": carry.counts.attempts, "code": carry.code, **carry.counts.work}
    tallies |= dict(zip(named, carry.rows, strict=True))
    tallies |= {} if carry.pending.event is None else {"fired": carry.pending.event}
    y, negative = (
        integrator.driver.events.equation.state(point.y),
        () if carry.balance is None else carry.balance.negative,
    )
    summary = (
        jnp.concatenate([x.astype(job.y0.dtype) for x in (point.t[None], y, *negative)]),
        jnp.stack([*tallies.values()]),
    )
    static = tuple(tallies), _Static(integrator.problem.solver.interpolation_cls)
    return layout.pack(State(point, carry)), named, summary, static


class _Static:
    """Carries a value past `jit` without its being flattened."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _kept(buffer: np.ndarray, span: slice) -> np.ndarray:
    """A view would keep the whole buffer alive."""
    return buffer[span] if 2 * (span.stop - span.start) > len(buffer) else buffer[span].copy()


# How many attempts fitted in a stretch when each field was last solved.
_paces: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class Stretches:
    """Iterate over it to run the solve."""

    def __init__(self, job: Job, max_steps: int | None, errors: list[BaseException], one_step_first: bool) -> None:
        self.job, self.max_steps, self.errors = job, np.inf if max_steps is None else max_steps, errors
        self.one_step_first = one_step_first
        self.interpolation_cls: Any = None

    def __iter__(self) -> Iterator[Stretch]:
        job, attempts, saved, t = self.job, 0, 0, self.job.numbers[1]
        program: Any = None if job.functions.is_on_host else job.functions.field.program  # type: ignore[attr-defined]
        carry, pace = _start(job), _FIRST_STEPS if program is None else _paces.get(program, _FIRST_STEPS)
        while True:
            began, is_single = time.perf_counter(), self.one_step_first and t == job.numbers[1]
            limit = min(attempts + (1 if is_single else pace), self.max_steps)
            carry, rows, (summary, tallies), (names, cls) = _advance(job, carry, np.int64(limit))
            summary, self.interpolation_cls = np.asarray(summary), cls.value
            if self.errors:
                raise self.errors[0]
            counts = dict(zip(names, np.asarray(tallies).tolist(), strict=True))
            taken, attempts, elapsed = counts["attempts"] - attempts, counts["attempts"], time.perf_counter() - began
            pace = pace if is_single else int(np.clip(taken * _SECONDS / elapsed, 1, _MOST_STEPS))
            if program is not None:
                _paces[program] = pace
            spans = {name: slice(saved if name == "times" else 0, counts[name]) for name in rows}
            rows = {
                name: jax.tree.map(lambda x, span=span: _kept(np.asarray(x), span), rows[name])
                for name, span in spans.items()
            }
            t, saved = summary[0].real, counts.get("times", 0)
            end = 1 + job.y0.size
            yield Stretch(rows, t, summary[1:end], summary[end:], counts["code"], counts)
            if counts["code"] or t >= job.numbers[2] or attempts >= self.max_steps:
                return
