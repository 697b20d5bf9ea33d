"""Checking a recorded function against the user's own ahead of a traced solve."""

import contextlib
import functools
import warnings
from typing import Any

import jax
import numpy as np
from jax import lax

from ..._core.forking import require_xla
from ..._core.kinds import is_traced
from ..._core.platform import has_doubles, host_device
from ..._numpy.record import evaluated
from ..arguments import Arguments
from ..checking import Own, Point, compare
from ..functions import Compiled
from .keys import in_order
from .tracing import closes_over_tracers, typical

_PROBES = 12


def _probes(given: Arguments, random: np.random.Generator) -> list[Point]:
    t0, t1, y0 = (typical(x, random) for x in given[:3])
    length = np.float64(t1) - t0 if np.isfinite(t1) and not is_traced(*given[:2]) else 10.0
    ts = np.float64(t0) + length * (np.arange(_PROBES) + random.random(_PROBES)) / _PROBES
    sizes = np.where(y0 != 0, y0, 0.1 * np.max(abs(y0), initial=0) or 1.0)
    return list(zip(ts, sizes * random.uniform(0.1, 1.5, (_PROBES, len(y0))), strict=True))


def _own(compiled: Compiled, args: tuple[Any, ...], values: dict[int, Any], random: np.random.Generator) -> Own:
    """The function itself if the `values` of its tracers can be put in its `args`, and otherwise a copy of it."""
    source, recorded = compiled.source, compiled.recorded
    if compiled.uses_jax or recorded.scratch or closes_over_tracers(source.fn, args):  # type: ignore[union-attr]
        return lambda t, y: evaluated(source.caller, source.fn, args, t, y, values)

    def value(x: Any) -> Any:
        found = values[id(x)] if id(x) in values else typical(x, random)
        return found.item() if is_traced(x) and x.weak_type and not x.shape else found

    return functools.partial(source.call, args=jax.tree.map(value, in_order(args)))


def check_ahead(compiled: Compiled, args: tuple[Any, ...], given: Arguments) -> None:
    """A traced solve has no samples to show. So each recorded program is checked once, at points of our own choice."""
    source, (program, numbers, tracers), recorded = compiled
    if recorded is None or program.is_checked or not (has_doubles() and program.size):
        return
    require_xla()
    random = np.random.default_rng(0)
    values = {id(x): typical(x, random) for x in tracers}
    points, own = _probes(given, random), _own(compiled, args, values, random)

    def at_points(numbers: Any, arrays: Any, ts: Any, ys: Any) -> Any:
        return lax.map(lambda x: program.bound(numbers, arrays)(*x).ravel(), (ts, ys))

    with contextlib.ExitStack() as stack:
        for context in jax.enable_x64(True), jax.core.eval_context(), np.errstate(all="ignore"):
            stack.enter_context(context)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(jax.default_device(host_device()))
        found = jax.jit(at_points)(numbers, [values[id(x)] for x in tracers], *map(np.array, zip(*points, strict=True)))
        compare(source, own, points, np.asarray(found), may_raise=True)
    program.is_checked = True
