"""Ctrl-C. Each child's solve would run for days, so one that is not stopped ends in a timeout."""

import pytest

from tests.common import run_in_child
from tests.native.harness import needs_native

pytestmark = [needs_native, pytest.mark.slow]

START = """
import os, signal, threading, time
import jax, jax.numpy as jnp, numpy as np, odesolve as ode

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)
signal.signal(signal.SIGINT, signal.default_int_handler)
term = ode.ODETerm(lambda t, y, k: jnp.stack([y[1], -k * y[0]]))

def final(k, t1, **options):
    return ode.diffeqsolve(term, ode.Tsit5(), 0, t1, 0.01, jnp.array([1.0, 0]), k, max_steps=None, **options).ys[0, 0]

def quiet(k, t1):
    return final(k, t1, throw=False)

def press():
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
"""


def test_a_solve_a_gradient_and_a_batch_stop_and_the_next_is_right():
    """A notebook puts Python's handler back before each cell."""
    run_in_child(f"""{START}
batch = jax.jit(lambda k, t1: jax.vmap(jax.grad(quiet), (0, None))(k + jnp.zeros(64), t1)[0])
meter = lambda k, t1: final(k, t1, progress_meter=ode.TextProgressMeter())
many = jax.jit(lambda k, t1: jax.lax.fori_loop(0, 5000, lambda i, k: k + 0 * quiet(k, t1), k))
for fn in final, jax.jit(final), jax.jit(jax.grad(final)), batch, meter, many:
    short, long = jnp.array(1.0), jnp.array(1e12)
    before = float(fn(short, short))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    press()
    try:
        raise AssertionError(float(fn(short, long)))
    except KeyboardInterrupt:
        assert float(fn(short, short)) == before
""")


def test_a_stopped_batch_reports_no_failure():
    """JAX would turn an interrupt in the callback that reports one into an error of its own."""
    run_in_child(f"""{START}
batch = jax.jit(lambda t1: jax.vmap(final, (0, None))(jnp.ones(64), t1)[0]).lower(1e12).compile()
press()
try:
    raise AssertionError(float(batch(1e12)))
except KeyboardInterrupt:
    pass
""")


def test_an_endless_loop_of_solves_ends():
    run_in_child(f"""{START}
endless = jax.jit(lambda n: jax.lax.fori_loop(0, n, lambda i, k: k + 0 * quiet(k, 1e3), 1.0))
endless(1)
press()
try:
    try:
        raise AssertionError(float(endless(10**15)))
    except ValueError:
        time.sleep(1)
        raise
except KeyboardInterrupt:
    pass
""")


def test_the_process_can_end_and_a_solve_that_begins_in_the_handler_is_left_alone():
    run_in_child(f"""{START}
fn = jax.jit(quiet)
fn(1.0, 1.0)
press()
try:
    time.sleep(60)
except KeyboardInterrupt:
    np.testing.assert_allclose(fn(1.0, 3e5), np.cos(3e5), atol=1e-3)
press()
try:
    float(fn(1.0, 1e12))
except KeyboardInterrupt:
    pass
""")


def test_a_handler_of_the_users_lets_the_solve_finish():
    printed = run_in_child(f"""{START}
final(1.0, 1.0)
signal.signal(signal.SIGINT, lambda *_: print("noted"))
press()
np.testing.assert_allclose(final(1.0, 3e5), np.cos(3e5), atol=1e-3)
time.sleep(0.3)
""")
    assert printed == "noted\n"
