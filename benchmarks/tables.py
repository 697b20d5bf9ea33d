"""Solves with long tables and long lists of times, whose cost should grow only as those do."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import odesolve

from .compare import check
from .timing import Row, growth, race, versus

Case = tuple[Callable[[], Any], Any]  # A compiled call and its exact answer.


def _controls(n: int, lib: Any = odesolve) -> Case:
    def final(u: Any) -> Any:
        term = lib.ODETerm(lambda t, y, u: u[jnp.round(t).astype(int)] - y / n)
        return lib.diffeqsolve(term, lib.Euler(), 0, n, 1.0, 0.0, u, max_steps=n).ys[0]

    return functools.partial(jax.jit(jax.grad(final)), jnp.ones(n)), (1 - 1 / n) ** np.arange(n)[::-1]


def _adaptive(field: Callable[..., Any], n: int, jump_ts: Any = None, **options: Any) -> Any:
    options |= {"stepsize_controller": odesolve.PIDController(1e-8, 1e-8, jump_ts=jump_ts), "max_steps": 4 * n}
    return odesolve.diffeqsolve(odesolve.ODETerm(field), odesolve.Tsit5(), 0, n, None, 0.0, **options).ys[0]


def _jumps(n: int) -> Case:
    solve = jax.jit(lambda ts: _adaptive(lambda t, y, _: jnp.floor(t) % 2, n, ts))
    return functools.partial(solve, jnp.arange(1.0, n)), np.float64(n / 2)


def _doses(n: int) -> Case:
    def final(doses: Any, ts: Any) -> Any:
        return _adaptive(lambda t, y, _: -y / n, n, impulses=odesolve.Impulses(ts, lambda i, t, y, _: y + doses[i]))

    ts = np.arange(n) + 0.5
    return functools.partial(jax.jit(jax.grad(final)), jnp.ones(n), jnp.asarray(ts)), np.exp(ts / n - 1)


def scaling() -> Iterator[Row]:
    for name, case, size in [
        ("Steps and entries of a gradient in a table, from 40,000", _controls, 40_000),
        ("`jump_ts`, from 16,000", _jumps, 16_000),
        ("Impulses of a gradient in their doses, from 16,000", _doses, 16_000),
    ]:
        cases = {str(n): case(n) for n in (size, 10 * size)}
        for call, exact in cases.values():
            check({"odesolve": call}, exact)
        yield growth(name, *race({n: call for n, (call, _) in cases.items()}, burst=2).values())


def against_diffrax() -> Iterator[Row]:
    cases = {"odesolve": _controls(40_000), "diffrax": _controls(40_000, diffrax)}
    calls = {name: call for name, (call, _) in cases.items()}
    check(calls, cases["odesolve"][1])
    yield versus("Gradient in a table of 40,000 controls, one for each Euler step", *race(calls).values(), 1)
