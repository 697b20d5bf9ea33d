"""`"auto"` against the quicker of the native back end and XLA, over a grid of sizes."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import odesolve

from . import workloads as work
from .timing import Row, duration, race, times


def _lattice(size: int) -> work.Workload:
    def field(t: Any, y: Any, args: None) -> Any:
        return jnp.roll(y, 1) - 2 * y + jnp.roll(y, -1) + jnp.sin(y)

    y0 = jnp.cos(jnp.arange(size) / 3)
    return work.Workload(lambda lib, y0: work.solve(lib, field, 3, y0, None, 1e-6)[0], y0, lambda _: None)


def _network(width: int, batch: int, is_one_state: bool) -> work.Workload:
    """In float32, as networks are trained."""
    keys = jax.random.split(jax.random.key(0), 4)
    shapes = (8, width), (width, width), (width, 8), (batch, 8)
    *weights, y0 = (jax.random.normal(key, x, "float32") / x[0] ** 0.5 for key, x in zip(keys, shapes, strict=True))

    def run(lib: Any, weights: Any) -> Any:
        def member(y0: Any) -> Any:
            return work.solve(lib, lambda t, y, w: jnp.tanh(jnp.tanh(y @ w[0]) @ w[1]) @ w[2], 3, y0, weights, 1e-4)

        return (member if is_one_state else jax.vmap(member))(y0)

    return work.Workload(run, weights, lambda _: None)


def workloads() -> Iterator[tuple[str, work.Workload]]:
    for size in (300, 3000, 30_000, 300_000):
        yield f"{size:,} states of oscillators", work.oscillators(size // 2)
        yield f"{size:,} states of a lattice", _lattice(size)
    for width, batch in itertools.product((32, 128, 512), (1, 16, 128, 1024)):
        yield f"Width {width}, a batch of {batch:,} as one state", _network(width, batch, True)
        if batch in (16, 128):
            yield f"Width {width}, `vmap` of {batch}", _network(width, batch, False)


def measured(workload: work.Workload) -> dict[str, float]:
    """`"auto"` has the time of the back end whose program it has."""
    lowered = {}
    for backend in ("native", "xla", "auto"):
        with odesolve.backend(backend):  # type: ignore[arg-type]
            lowered[backend] = jax.jit(functools.partial(workload.run, odesolve)).lower(workload.x)
    is_native = "odesolve_kernel" in lowered.pop("auto").as_text()
    seconds = race({name: functools.partial(x.compile(), workload.x) for name, x in lowered.items()}, 0.7, 2)
    return seconds | {"auto": seconds["native" if is_native else "xla"]}


def backends() -> Iterator[Row]:
    ratios = []
    for (name, workload), is_gradient in itertools.product(workloads(), (False, True)):
        seconds = measured(work.gradient(workload) if is_gradient else workload)
        ratios.append(seconds["auto"] / min(seconds.values()))
        figure = f"{duration(seconds['native'])} native, {duration(seconds['xla'])} by XLA, {times(ratios[-1])} as long"
        yield Row(name + ": the gradient" * is_gradient, figure, "≤ 1.1×", ratios[-1] > 1.1)
        jax.clear_caches()
    yield Row("Within 10% of the quicker back end", f"{sum(x <= 1.1 for x in ratios)} of {len(ratios)}")
