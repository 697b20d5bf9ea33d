"""The memory of a batch's gradient is bounded, however the batch runs."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from odesolve._loop import lockstep, ops, tape
from tests.common import close, decay, mesh_of_two, solve
from tests.loop.lockstep import as_on_an_accelerator

slow = pytest.mark.slow
RATES = np.random.default_rng(0).uniform(0.1, 3, 131)


@slow
@pytest.mark.parametrize(
    ("form", "is_inside"),
    [
        pytest.param(contextlib.nullcontext, True, id="vmap(grad)"),
        pytest.param(contextlib.nullcontext, False, id="grad(vmap)"),
        pytest.param(as_on_an_accelerator, True, id="vmap(grad) in lockstep"),
        pytest.param(lambda: ode.backend("xla"), False, id="grad(vmap) under XLA"),
    ],
)
def test_long_gradients_recompute_and_memory_counts_the_batch(form, is_inside):
    def final(w):
        sol = solve(lambda t, y, w: w * jnp.stack([y[1], -y[0]]), 0, 300, np.array([0.0, 1]), w, max_steps=10**6)
        return sol.ys[0, 0]

    gradient = jax.jit(jax.vmap(jax.grad(final)) if is_inside else jax.grad(lambda w: jax.vmap(final)(w).sum()))
    with form():
        close(gradient(RATES) / 300, np.cos(300 * RATES), 1e-5)
        compiled = gradient.lower(np.ones(10**5)).compile()
        # An accelerator takes a share of its memory, as it is idle with few members.
        share = 0 if tape.default_platform() == "cpu" else tape.room_for_sweep()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**27 + share


@contextlib.contextmanager
def little_room():
    with (
        ode.backend("xla"),
        mock.patch.object(ops, "room_for_tape", lambda: 0),
        mock.patch.object(lockstep, "room_for_sweep", lambda: 2**20),
        mock.patch.object(lockstep, "_in_parts", wraps=lockstep._in_parts) as in_parts,
    ):
        yield
    assert in_parts.called


def decayed(y0, rate):
    return solve(decay, 0, 1, y0, rate).ys[0]


def test_a_sweep_in_parts_with_a_rest():
    with little_room():
        shared, own = jax.jit(jax.grad(lambda *x: jax.vmap(decayed, (None, 0))(*x).sum(), (0, 1)))(2.0, RATES)
    close(shared, np.exp(-RATES).sum())
    close(own, -2 * np.exp(-RATES))


@slow
def test_a_tape_of_counts_passes_through_cond_and_allows_members_that_take_no_step():
    def loss(rate, t1):
        return jax.lax.cond(rate < 2, lambda: solve(decay, 0, t1, 1.0, rate).ys[0], lambda: rate)

    ends = np.arange(len(RATES)) % 3.0
    with little_room():
        found = jax.jit(jax.vmap(jax.grad(loss)))(RATES, ends)
    close(found, np.where(RATES < 2, -ends * np.exp(-RATES * ends), 1))


@slow
@pytest.mark.parametrize("sizes", [(3, 40), (14, 12)])
def test_nested_batches_in_parts(sizes):
    def loss(member):
        grid = jax.vmap(jax.vmap(member, (0, None)), (None, 0))
        return lambda y0, rates: jnp.sum(grid(y0, rates) * np.arange(np.prod(sizes)).reshape(sizes))

    operands = RATES[: sizes[1]], RATES[: sizes[0]]
    with little_room():
        found = jax.jit(jax.grad(loss(decayed), (0, 1)))(*operands)
    jax.tree.map(close, found, jax.grad(loss(lambda y0, rate: y0 * jnp.exp(-rate)), (0, 1))(*operands))


@slow
def test_parts_inside_shard_map():
    gradients, split = jax.vmap(jax.grad(decayed, 1), (None, 0)), jax.P("members")
    with little_room():
        found = jax.jit(jax.shard_map(gradients, mesh=mesh_of_two(), in_specs=(jax.P(), split), out_specs=split))(
            2.0, RATES[1:]
        )
    close(found, -2 * np.exp(-RATES[1:]))
