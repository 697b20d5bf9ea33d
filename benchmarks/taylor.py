"""Smooth orbits against heyoka's Taylor methods, at matched correct digits, each with its best setting."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import odesolve

from .batches import varied
from .published import ARENSTORF, Problem, correct_digits
from .stiff import Solve, jitted, matched
from .timing import Row, one_core, race, versus
from .workloads import lorenz_field, published_solve

_METHODS = ("Tsit5", "Vern7", "DOP853", "Vern9")


def _exact(problem: Problem, starts: np.ndarray) -> np.ndarray:
    """In extended precision."""
    import heyoka

    from .native import taylor_system

    integrator = heyoka.taylor_adaptive(taylor_system(problem), np.longdouble(problem.y0), fp_type=np.longdouble)

    def final(y0: np.ndarray) -> np.ndarray:
        integrator.time, integrator.state[:] = np.longdouble(0), y0
        integrator.propagate_until(np.longdouble(problem.t1))
        return integrator.state.astype(float)

    return np.array(list(map(final, starts)))


def _in_batches(problem: Problem, starts: np.ndarray, size: int) -> Solve:
    import heyoka

    from .native import taylor_system

    chunks = np.ascontiguousarray(starts.reshape(-1, size, starts.shape[1]).transpose(0, 2, 1))

    @functools.cache
    def integrator(rtol: float) -> Any:
        return heyoka.taylor_adaptive_batch(taylor_system(problem), chunks[0], tol=rtol, fast_math=True)

    def run(rtol: float) -> np.ndarray:
        own, ends = integrator(rtol), np.empty_like(chunks)
        state = own.state
        for chunk, end in zip(chunks, ends, strict=True):
            own.set_time(0.0)
            state[:] = chunk
            own.propagate_until(problem.t1)
            end[:] = state
        return ends.transpose(0, 2, 1).reshape(starts.shape)

    return run


def _rows(
    work: str, ours: dict[str, Solve], theirs: dict[str, Solve], score: Callable[[Any], float], target: float
) -> Iterator[Row]:
    tolerances = 10.0 ** -np.arange(4, 16.1, 0.5)
    for digits in (6, 9):
        calls = {name: matched(x, score, digits, name in ours, tolerances, 2) for name, x in (ours | theirs).items()}
        with one_core():
            found = race({name: call for name, call in calls.items() if call is not None}, 2, 2)
        best, rival = (min(found.keys() & names, key=found.__getitem__, default=None) for names in (ours, theirs))
        if best and rival:
            yield versus(f"{work} at {digits} digits, against heyoka", found[best], found[rival], target)
        else:
            yield Row(f"{work} at {digits} digits, against heyoka", f"Beyond {'heyoka' if best else 'odesolve'}")


def against_heyoka() -> Iterator[Row]:
    from . import native

    if not native.HAS_HEYOKA:
        return
    lorenz = dataclasses.replace(ARENSTORF, name="lorenz", f=lorenz_field, y0=np.ones(3), t1=10.0, args=np.zeros(0))
    lorenz = dataclasses.replace(lorenz, reference=_exact(lorenz, lorenz.y0[None])[0])
    for work, problem in (("Lorenz to t = 10", lorenz), ("Arenstorf's orbit", ARENSTORF)):
        ours = {method: jitted(odesolve, method, problem) for method in _METHODS}
        yield from _rows(work, ours, {"heyoka": native.taylor(problem)}, functools.partial(correct_digits, problem), 1)

    starts = varied(np.ones(3), 4096, 1)
    exact = _exact(lorenz, np.asarray(starts[:64]))

    def score(ys: Any) -> float:
        """That of the median member."""
        return -np.log10(np.median(np.max(abs(ys[:64] - exact) / (1 + abs(exact)), axis=1)))

    def batch(method: str) -> Solve:
        member = functools.partial(published_solve, odesolve, method, lorenz)
        return functools.partial(jax.jit(jax.vmap(member, (0, None, None))), starts, None)

    theirs = {f"{size} lanes": _in_batches(lorenz, np.asarray(starts), size) for size in (8, 16)}
    yield from _rows("4,096 Lorenz", {method: batch(method) for method in _METHODS[1:]}, theirs, score, 1.3)
