"""Compiling a stretch of a solve: as one kernel if it can be, and otherwise with XLA."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.forking import require_xla
from ..._core.garbage import without_collections
from ..._core.kinds import is_array, real_dtype
from ..._core.layout import Layout
from ..._core.platform import default_platform, has_cpu, host_device
from ..._core.trees import cast, select
from ..._core.types import Leaves, Packed
from ..._driver.integrator import Integrator, Pause, State
from ..._driver.problem import Problem, Resume
from ..._driver.saveat import SaveAt
from ..._loop.native import as_image, with_its_loops
from ..._native.choice import backend
from ..._numpy.form import Function
from ..._tracing.closure import Converted, closure_convert
from ..arguments import Arguments
from ..functions import Functions
from ..plan import Labels, Plan, Result, Stepper
from ..steppers import FIRST_STEPS, Native
from .dense import dense_rows
from .host import passing_on_interrupts
from .samples import sampled
from .setting import setting

# A stretch has room for so many events, and for about so many numbers in the rows of its steps.
_EVENTS, _NUMBERS = 128, 2**17


def _functions(plan: Plan, numbers: Leaves, arrays: list[Leaves]) -> Functions:
    field, *others = map(Function, plan.programs, numbers, arrays)
    events, rest = tuple(others[: len(plan.stops)]), iter(others[len(plan.stops) :])
    mass = next(rest) if type(plan.options.mass_matrix) is bytes else None
    return Functions(field, next(rest, None), events, plan.stops, mass)


def _unpacked(plan: Plan, numbers: Array, arrays: list[Leaves]) -> tuple[Functions, Integrator, Leaves]:
    """The numbers are as `stretches.py` packs them."""
    own, ts, y0, rtol, atol, jump_ts, *rest = jnp.split(numbers, list(itertools.accumulate(plan.sizes[:-1])))
    *flags, sign, t0, t1, first, longest, shortest = jnp.unstack(own)
    functions, y0 = _functions(plan, rest, arrays), lax.complex(y0[::2], y0[1::2]) if plan.dtype.kind == "c" else y0
    given = Arguments._make([None] * len(Arguments._fields))._replace(
        **plan.options._asdict(),
        rtol=rtol,
        atol=atol,
        max_step=longest,
        min_step=shortest if plan.has_min_step else None,
        jump_ts=jump_ts if len(jump_ts) else None,
    )
    parts = setting(functions, given, sign, _EVENTS)
    problem = Problem(
        parts["terms"], parts["solver"], t0, t1, first if plan.has_first_step else None, y0, None,
        SaveAt(ts=ts if len(ts) else None, steps=True, dense=plan.is_dense), parts["stepsize_controller"], None,
        Resume(None, None, None), 1, None, parts["event"],
        locates_switches=plan.locates_switches, nonnegative=given.nonnegative,
    )  # fmt: skip
    room = int(np.clip(_NUMBERS // ((y0.size + 1) * (8 if plan.is_dense else 1)), 16, 2**14))
    return functions, Integrator(problem, room=room), [*flags, sign]


def _tallies(integrator: Integrator, carry: Any, recorders: Sequence[str]) -> dict[str, Array]:
    tallies = {"attempts": carry.counts.attempts, "code": carry.code, **carry.counts.work}
    tallies |= dict(zip(recorders, carry.rows, strict=True))
    if (fired := integrator.fired(carry)) is not None:
        at_start = cast(integrator.stats(carry)["fired_at_start"], int)
        tallies |= {"fired": fired} | {f"at start {i}": x for i, x in enumerate(at_start)}
    return tallies


def _stretch(plan: Plan, numbers: Array, arrays: list[Leaves], packed: Packed) -> tuple[Leaves, Labels]:
    functions, integrator, (is_first, attempts, times, sign) = _unpacked(plan, numbers, arrays)
    layout, observed = Layout.of(first := integrator.init()), integrator.observed
    start = layout.unpack(select(is_first > 0, list(layout.pack(first)), list(packed)))
    pause = Pause(start.carry.counts.attempts + cast(attempts, int), cast(times, np.int32))
    point, carry, rows = integrator.advance(start, pause)
    named, interpolants = {recorder.name: buffer for recorder, buffer in (rows or {}).items()}, None
    tallies, ends = _tallies(integrator, carry, list(named)), [(x.t, observed(x.y)) for x in (start.point, point)]
    for name in named.keys() & {"dense", "events"}:  # The second part of each row holds states.
        named[name] = named[name][0], integrator.view.rows(named[name][1]), named[name][2]
    if traced := [x for x in functions.all if not x.program.is_on_host]:
        named["samples"], tallies["samples"] = sampled(traced, sign, ends, named["steps"], tallies["steps"])
    if plan.is_dense:
        interpolation_cls = integrator.problem.solver.interpolation_cls
        named["dense"], interpolants = dense_rows(interpolation_cls, named["dense"], tallies["dense"])
    parts = (
        point.t[None],
        ends[1][1],
        *map(integrator.view.flags, integrator.negative(carry)),
        *filter(is_array, [integrator.faulty_equations(point, carry.code)]),
    )
    results, buffers = [jnp.concatenate([cast(x, plan.dtype) for x in parts]), jnp.stack([*tallies.values()])], {}
    for name, leaves in zip(named, map(jax.tree.leaves, named.values()), strict=True):
        buffers[name] = slice(len(results), len(results) + len(leaves))
        results += leaves
    labels = Labels(tuple(tallies), buffers, slice(len(results), None), interpolants)
    return [*results, *layout.pack(State(point, carry))], labels


def _traced(plan: Plan) -> tuple[Converted, Leaves, Labels]:
    def start(*operands: Any) -> Packed:
        state = _unpacked(plan, *operands)[1].init()
        return list(Layout.of(state).pack(state))

    def stretch(*operands: Any) -> Leaves:
        results, labels[:] = (found := _stretch(plan, *operands))[0], found[1:]
        return results

    labels: list[Labels] = []
    numbers = jax.ShapeDtypeStruct((sum(plan.sizes),), real_dtype(plan.dtype))
    arrays = [[jax.ShapeDtypeStruct(*kind) for kind in kinds] for kinds in plan.arrays]  # type: ignore[misc]
    return *closure_convert(stretch, numbers, arrays, jax.eval_shape(start, numbers, arrays)), labels[0]


class _InXla:
    def __init__(self, converted: Converted, constants: Leaves, labels: Labels, is_accelerated: bool) -> None:
        def stretch(*operands: Any) -> Leaves:
            return with_its_loops(lambda *x: jax.core.eval_jaxpr(converted.jaxpr, (), *constants, *x))(*operands)

        self._run, self._is_accelerated, self.labels, self.pace = jax.jit(stretch), is_accelerated, labels, FIRST_STEPS
        self._blank = [np.zeros(x.shape, x.dtype) for x in converted.in_avals[-1]]
        self._count = len(jax.tree.leaves(converted.in_avals))

    def advance(self, operands: Sequence[Any], read: Callable[[list[Any]], Result]) -> Result:
        require_xla()
        operands = [*operands, *(self._blank if len(operands) < self._count else ())]
        device = None if self._is_accelerated or default_platform() == "cpu" else host_device()
        with _on(device), passing_on_interrupts():
            return read(self._run(*(operands if device is None else jax.device_put(operands, device))))


def _on(device: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if device is None else jax.default_device(device)


def on_host_device() -> contextlib.AbstractContextManager[Any]:
    return _on(None if default_platform() == "cpu" else host_device())


def is_accelerated(is_large: bool) -> bool:
    """An accelerator takes longer for each step of a small problem, and a TPU has no float64."""
    return not has_cpu() or (is_large and default_platform() not in ("cpu", "tpu"))


@without_collections()
def compiled(plan: Plan) -> Native | Stepper:
    if jax.config.jax_log_compiles:  # type: ignore[attr-defined]
        logging.getLogger("odesolve").warning("Compiling a solve of `solve_ivp` or `odeint`.")
    with backend(plan.backend), jax.disable_jit(False), _on(None if plan.is_accelerated else "cpu"):
        converted, constants, labels = _traced(plan)
        if (image := as_image(converted.jaxpr, constants)) is not None:
            return Native(image, labels)
    return _InXla(converted, constants, labels, plan.is_accelerated)
