"""Fields that jump, with their switches located and without."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import odesolve

from .timing import Row, costing, race, versus

_STARTS = 1 + 2.4 * np.arange(10)


class Dosing(NamedTuple):
    is_on: Callable[[Array], Array]
    times: np.ndarray  # At which it switches.


_DOSINGS = {
    "a list of times": Dosing(lambda t: jnp.any((t > _STARTS) & (t < _STARTS + 1.2)), np.r_[_STARTS, _STARTS + 1.2]),
    "`t % 2.4`": Dosing(lambda t: (t - 1) % 2.4 < 1.2, np.r_[_STARTS, _STARTS + 1.2]),
    "`sin(t) > 0`": Dosing(lambda t: jnp.sin((t - 1) * np.pi / 1.2) > 0, np.r_[_STARTS, _STARTS + 1.2]),
}


def dosed(lib: Any, dosing: Dosing, jump_ts: Any = None, **options: Any) -> Callable[[], Array]:
    """Absorption, two compartments and a saturable clearance, with ten doses."""

    def field(t: Array, y: Array, args: None) -> Array:
        exchange = 0.7 * y[1] - 0.3 * y[2]
        return jnp.stack([5 * dosing.is_on(t) - 2 * y[0], 2 * y[0] - exchange - 4 * y[1] / (1 + y[1]), exchange])

    return _call(lib, field, 24.5, np.zeros(3), jump_ts, options)


def rattling(lib: Any, **options: Any) -> Callable[[], Array]:
    """A mass on a spring that is pushed to the middle with a constant force too."""

    def field(t: Array, y: Array, args: None) -> Array:
        return jnp.stack([y[1], -y[0] - jnp.sign(y[0])])

    return _call(lib, field, 42, np.r_[1.0, 0], None, options)


def _call(lib: Any, field: Any, t1: float, y0: Any, jump_ts: Any, options: dict[str, Any]) -> Callable[[], Array]:
    def run(y0: Array) -> Array:
        steps = lib.PIDController(1e-8, 1e-8, jump_ts=jump_ts)
        return lib.diffeqsolve(
            lib.ODETerm(field), lib.Tsit5(), 0, t1, None, y0, stepsize_controller=steps, **options
        ).ys

    return functools.partial(jax.jit(run), jnp.asarray(y0))


def forced(period: float, **options: Any) -> Callable[[], Array]:
    """A store that follows ten years of hourly data, which are a sine of this period."""
    hours = np.arange(87_601.0)

    def run(table: Array) -> Array:
        term = odesolve.ODETerm(lambda t, y, table: (jnp.interp(t, hours, table) - y) / (period / 10))
        options["stepsize_controller"] = odesolve.PIDController(1e-5, 1e-5)
        return odesolve.diffeqsolve(term, odesolve.Tsit5(), 0, hours[-1], None, 0.0, table, **options).ys

    return functools.partial(jax.jit(run), jnp.sin(2 * np.pi / period * hours))


def switches() -> Iterator[Row]:
    for name, dosing in _DOSINGS.items():
        calls = {
            "located": dosed(odesolve, dosing),
            "crossed": dosed(odesolve, dosing, locate_switches=False),
            "told": dosed(odesolve, dosing, np.sort(dosing.times), locate_switches=False),
        }
        np.testing.assert_allclose(calls["located"](), calls["told"](), rtol=1e-5)
        located, crossed, told = race(calls).values()
        yield versus(f"20 switches from {name}, against stepping across them", located, crossed, 1)
        yield costing(f"20 switches from {name}, against `jump_ts`", located, told, 1.3)
    located, crossed = race(
        {"located": rattling(odesolve), "crossed": rattling(odesolve, locate_switches=False)}
    ).values()
    yield versus("10 switches in the state, against stepping across them", located, crossed)
    for name, period in ("month", 730), ("decade", 87_600):
        times = race({"searched": forced(period), "plain": forced(period, locate_switches=False)})
        yield costing(f"Searching ten years of hourly data for spikes, with a cycle a {name}", *times.values(), 1.1)
