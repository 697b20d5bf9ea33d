import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from tests.common import close, decay, solve

COMPILATIONS = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: COMPILATIONS.append(event) if "backend_compile" in event else None
)


@contextlib.contextmanager
def no_compilation():
    before = len(COMPILATIONS)
    yield
    assert len(COMPILATIONS) == before


def final(x):
    controller = ode.PIDController(1e-9 * x, 1e-9 * x)
    return solve(decay, 0, 2 * x, x, x, controller=controller, saveat=ode.SaveAt(ts=x[None])).ys[0]


def is_small(x):
    return x < 20


def power(x):
    return ode.while_loop(is_small, jnp.square, x)


@pytest.mark.parametrize("fn", [final, power])
@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.grad, jax.jacfwd, lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x]))],
    ids=["bare", "grad", "jacfwd", "vmap"],
)
def test_a_repeated_call_does_not_recompile(transform, fn):
    before = len(COMPILATIONS)
    first = transform(fn)(jnp.array(1.5))
    assert len(COMPILATIONS) > before
    with no_compilation():
        second = transform(fn)(jnp.array(1.25))
    assert np.all(second != first)


class Model:
    def field(self, t, y, args):
        return -y


def test_new_python_times_and_states_do_not_recompile():
    model = Model()
    solve(model.field, 0, 1, 1, dt0=0.1)
    with no_compilation():
        sol = solve(model.field, 0.5, 3.5, 2.0, dt0=0.2)
    close(sol.ys, [2 * np.exp(-3)])


def test_new_python_values_in_args_are_never_stale():
    close([solve(decay, 0, 1, 1.0, rate).ys[0] for rate in (1, 2.0, True)], np.exp([-1, -2, -1]))


def test_the_field_is_traced_once():
    traces = []

    def field(t, y, k):
        traces.append(None)
        return -k * y

    jax.grad(lambda k: solve(field, 0, 1, 1.0, k, solver=ode.Vern7(), saveat=ode.SaveAt(ts=[0.5])).ys[0])(1.0)
    assert len(traces) == 1
